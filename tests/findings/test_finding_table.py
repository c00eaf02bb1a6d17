"""Each finding code is declared once, and the manual is written from those declarations."""

import ast
import json
from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
from helpers import FIXTURES, ROOT

from loadertune.findings import manual, table
from loadertune.findings.budget import BUDGET_ENDED, BUDGET_TOO_SMALL
from loadertune.report import files, layout, terminal
from loadertune.results import Ban, Finding, Result
from loadertune.results.trial import FailureCode

PAGE = ROOT / "docs" / "findings.md"


def test_the_manual_is_up_to_date():
    page = PAGE.read_text(encoding="utf-8")
    assert page == manual.with_fresh_tables(page), f"docs/findings.md is stale. Run: {manual.COMMAND}"


def test_a_stale_row_of_the_manual_is_written_again():
    fresh = manual.with_fresh_tables(PAGE.read_text(encoding="utf-8"))
    stale = fresh.replace(BUDGET_ENDED.meaning, "something else")
    assert stale != fresh
    assert manual.with_fresh_tables(stale) == fresh


def test_a_finding_takes_its_code_and_level_from_its_row():
    finding = BUDGET_TOO_SMALL.finding("Too small.", bans=[Ban()])
    assert finding == Finding("budget-too-small", "Too small.", "problem", bans=(Ban(),))


def test_a_finding_may_have_another_level_than_its_row():
    assert BUDGET_TOO_SMALL.finding("Too small.", level="note").level == "note"


def test_two_rows_may_not_share_a_code():
    with pytest.raises(ValueError, match="'budget-ended' is declared twice"):
        table.join([BUDGET_ENDED, replace(BUDGET_ENDED, meaning="another")])


def test_two_features_may_list_the_same_row():
    assert table.join([BUDGET_ENDED, BUDGET_ENDED]) == {"budget-ended": BUDGET_ENDED}


def test_an_unknown_code_cannot_be_allowed():
    assert not table.kind_of(Finding("from-another-version", "Hello.")).may_be_allowed


def test_every_failure_that_is_reported_has_a_row():
    assert set(get_args(FailureCode)) - set(table.all_kinds()) == {"out-of-time"}


def test_a_saved_result_with_an_unknown_code_opens_and_is_shown(tmp_path):
    document = json.loads((FIXTURES / "result-1.json").read_text(encoding="utf-8"))
    document["findings"] = [{"code": "from-another-version", "message": "A forgotten note."}]
    path = tmp_path / "result.json"
    path.write_text(json.dumps(document), encoding="utf-8")
    screen = terminal.render(layout.short_screen(files.load(path), saved=None))
    assert "A forgotten note." in screen


def source_nodes():
    """Yields the place and the node for all of the product's source, except calls of `FindingKind`."""
    for path in sorted((ROOT / "loadertune").rglob("*.py")):
        name = path.relative_to(ROOT).as_posix()
        pending = [ast.parse(path.read_text(encoding="utf-8"))]
        while pending:
            node = pending.pop()
            if not is_call_of(node, "FindingKind"):
                line = getattr(node, "lineno", 0)
                yield f"{name}:{line}", node
                pending.extend(ast.iter_child_nodes(node))


def is_call_of(node, name):
    """Returns True if the node calls something with this name, with or without a module prefix."""
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    return called.rpartition(".")[2] == name


def test_a_code_is_spelled_out_only_in_its_row():
    # A trial's failure and a result's data check are saved as Literals, which mypy checks.
    literals = {*get_args(FailureCode), *get_args(get_type_hints(Result)["data_check"])}
    codes = set(table.all_kinds()) - literals
    spelled_out = []
    for place, node in source_nodes():
        if isinstance(node, ast.Constant) and node.value in codes:
            spelled_out.append((place, node.value))
    assert spelled_out == []


def test_findings_are_made_only_from_rows():
    places = [place for place, node in source_nodes() if is_call_of(node, "Finding")]
    assert [place for place in places if not place.startswith("loadertune/results/finding.py")] == []
