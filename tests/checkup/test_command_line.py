"""Tests how `loadertune check` parses its arguments, what it prints, and the files that it saves."""

import json
from dataclasses import replace

import pytest
from helpers import FIXTURES
from typer.testing import CliRunner

import loadertune
from loadertune import LoadertuneError
from loadertune.cli import app, checking
from loadertune.report import checkup, files, terminal
from loadertune.results import Ban, Finding, Settings
from loadertune.results.checkup import CHECK_SCHEMA, CheckedLoader, CheckResult
from loadertune.results.codec import encode

SAVED = FIXTURES / "check-1.json"
PASSED = CheckedLoader("data:Rows", "passed", Settings(2, "fork"))


def result_with(loader):
    """Returns the result of a check that had only this loader."""
    return CheckResult(CHECK_SCHEMA, "check", "1", "data:Rows", loader.outcome, (loader,))


def screen_of(loader, details=False):
    """Returns what the terminal shows for this loader, with all whitespace reduced to single spaces."""
    text = terminal.render(checkup.screen(result_with(loader), details))
    return " ".join(text.split())


def invoke(*arguments):
    """Runs the `loadertune` command in this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def options_of(monkeypatch, tmp_path):
    """Returns a function that gives the options that `check` makes of its arguments."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    seen = []

    def note(options, *_):
        seen.append(options)
        return result_with(PASSED)

    def parse(*arguments):
        done = invoke("check", *arguments)
        if done.exception:
            raise done.exception
        return seen[-1]

    monkeypatch.setattr(checking, "_check", note)
    return parse


@pytest.mark.parametrize(
    "arguments",
    [
        ("data:Rows", "--workers", "3"),
        ("--workers", "3", "data:Rows"),
        ("--like", "macos", "train.py:rows", "--workers=3"),
    ],
)
def test_options_go_on_either_side_of_a_target(options_of, arguments):
    assert options_of(*arguments).workers == 3


@pytest.mark.parametrize("script", [("train.py",), ("-m", "my.train")])
def test_arguments_after_a_script_belong_to_the_script(options_of, script):
    options = options_of("--workers", "0", *script, "--workers", "8", "--lr", "a:b", "-h")
    assert options.workers == 0
    assert options.target.arguments == ("--workers", "8", "--lr", "a:b", "-h")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("data",), "neither a TARGET nor a file"),
        (("missing.py",), "There is no file missing.py"),
        (("data:Rows", "extra"), "takes one TARGET"),
        (("data:Rows", "--workers", "-1"), "--workers needs a whole number"),
        (("data:Rows", "--loader", "2"), "Only a script takes --loader"),
        (("data:Rows", "--allow", "hang"), "--allow takes"),
        (("--batch-size", "4", "train.py"), "Only a TARGET takes --batch-size"),
        (("--output", "train.py", "train.py"), "would overwrite"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(options_of, arguments, complaint):
    with pytest.raises(LoadertuneError, match=complaint) as raised:
        options_of(*arguments)
    assert raised.value.exit_code == 2


@pytest.mark.parametrize(("outcome", "status"), [("passed", 0), ("problem", 3), ("unverified", 4)])
def test_the_outcome_is_the_exit_status_and_is_saved(monkeypatch, tmp_path, outcome, status):
    monkeypatch.setattr(checking, "_check", lambda *_: result_with(replace(PASSED, outcome=outcome)))
    saved = tmp_path / "check.json"
    done = invoke("check", "data:Rows", "--output", saved)
    assert done.exit_code == status
    assert invoke("show", saved).stdout == done.stdout


@pytest.mark.parametrize(
    "loader", [replace(PASSED, settings=Settings()), replace(PASSED, settings_from="example")]
)
def test_a_pass_without_the_users_own_workers_suggests_the_workers_option(loader):
    assert "--workers N" in screen_of(loader)


def test_a_finding_about_other_settings_is_only_named():
    note = Finding("stale-epoch", "They stay in the first epoch.", "problem", bans=(Ban(persistent=True),))
    loader = replace(PASSED, notes=(note,))
    assert "stale-epoch" in screen_of(loader)
    assert note.message not in screen_of(loader)
    assert note.message in screen_of(loader, details=True)


def test_markup_and_escape_codes_in_the_users_text_are_shown_as_text():
    finding = Finding("error", "[red]\x1b[2J.jpg is missing.", "problem", fix="\x1b]0;title\x07")
    text = screen_of(CheckedLoader("[bold]\x1b[31mdata", "problem", Settings(), findings=(finding,)))
    assert "\x1b" not in text
    assert "[red]\\x1b[2J.jpg" in text


def test_a_failed_assertion_spells_its_advice_as_a_keyword():
    doubt = Finding("unverified", "Data unverified: it is too long.")
    unverified = replace(PASSED, outcome="unverified", findings=(doubt,))
    error = loadertune.DataCheckError(result_with(unverified))
    assert error.findings == (doubt,)
    assert 'allow="unverified"' in str(error)


def test_a_released_file_opens_whole():
    document = files.read_json(SAVED)
    result = files.decoded(CheckResult, CHECK_SCHEMA, document, SAVED)
    assert [loader.outcome for loader in result.loaders] == ["passed", "problem"]
    assert encode(result)["target"] == document["target"]
    assert "Data check failed: duplicated-samples." in invoke("show", SAVED).stdout


@pytest.mark.parametrize(
    "arguments",
    [("compare", SAVED, SAVED), ("apply", SAVED), ("exec", SAVED, "train.py")],
    ids=lambda arguments: arguments[0],
)
def test_other_commands_refuse_a_saved_check(arguments):
    assert "is from `loadertune check`" in str(invoke(*arguments).exception)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"schema": 2}, "newer loadertune"), ({"loaders": []}, "damaged"), ({"outcome": "fine"}, "damaged")],
)
def test_a_file_that_cannot_be_shown_says_why(tmp_path, change, complaint):
    path = tmp_path / "check.json"
    document = json.loads(SAVED.read_text())
    path.write_text(json.dumps(document | change))
    assert complaint in str(invoke("show", path).exception)
