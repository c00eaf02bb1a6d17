"""Tests that --help shows no Python types, and none of typer's own notation."""

import re

import pytest
import typer
from typer.testing import CliRunner

from loadertune.cli import app

COMMANDS = list(typer.main.get_command(app).commands)


def help_of(*command):
    text = CliRunner().invoke(app, [*command, "--help"]).output
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_no_type_or_brace_is_shown(command):
    text = help_of(*command.split())
    assert "Usage:" in text
    assert re.findall(r"<bool>|<str>|<list|[{}]", text) == []


def test_the_usage_line_is_written_as_in_the_manual():
    assert re.search(r"watch \[OPTIONS\] SCRIPT \[ARGS\]\s", help_of("watch"))
