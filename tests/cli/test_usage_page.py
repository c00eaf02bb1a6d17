"""docs/usage.md lists the commands and the verdicts that the code has."""

import re
from typing import get_args

import typer.main
from helpers import ROOT

from loadertune.cli import app
from loadertune.report import verdict

PAGE = (ROOT / "docs" / "usage.md").read_text(encoding="utf-8")


def table_under(first_heading):
    """Return the rows of the page's table whose first column has this heading."""
    match = re.search(rf"^\| {first_heading} \|.*\n\| ---.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return match[1].splitlines()


def test_the_table_of_verdicts_has_every_kind_and_no_other():
    listed = {row.split("|")[1].strip() for row in table_under("verdict")}
    assert listed == set(get_args(verdict.Kind))


def test_the_table_of_commands_has_every_command_and_no_other():
    table = "\n".join(table_under("command"))
    listed = set(re.findall(r"`loadertune ([a-z]+)", table))
    assert listed == set(typer.main.get_command(app).commands)
