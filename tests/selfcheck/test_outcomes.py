"""Tests how the self-check judges what it sees, and what its report may say."""

from types import SimpleNamespace

import pytest
from remedy_examples import LARGE

from loadertune.remedies import REMEDIES
from loadertune.selfcheck import remedies
from loadertune.selfcheck.folder import public_account_of
from loadertune.selfcheck.limits import judge_open_files
from loadertune.selfcheck.outcomes import Check, Failed, Outcome
from loadertune.selfcheck.report import report_of, run_checks

TRACEBACK = """Traceback (most recent call last):
  File "/Users/ada/venv/lib/loadertune/trial/server.py", line 12, in serve
  File "/Users/ada/venv/lib/loadertune/trial/timing/accelerator.py", line 38, in copy
  File "/Users/ada/venv/lib/torch/_tensor.py", line 9, in to
TypeError: Cannot read /Users/ada/secret
"""


def test_a_failure_is_placed_in_our_code_and_names_nothing_private():
    assert public_account_of(1, TRACEBACK) == "exit status 1, TypeError, at trial.timing.accelerator:38"


def test_a_failure_without_a_traceback_has_only_its_status():
    assert public_account_of(-9, "/Users/ada was killed") == "exit status -9"


def raising(error):
    """Returns a function that raises this error."""

    def run():
        raise error

    return run


def test_checks_go_on_after_a_failure_and_stop_at_ctrl_c():
    checks = [
        Check("first", raising(Failed("exit status 1"))),
        Check("second", lambda: Outcome("passed", "fine")),
        Check("third", raising(KeyboardInterrupt())),
        Check("fourth", lambda: Outcome("passed", "fine")),
    ]
    outcomes = run_checks(checks, announce=lambda text: None)
    assert [outcome.status for outcome in outcomes.values()] == ["FAILED", "passed", "FAILED"]
    assert "| first | FAILED | exit status 1 |" in report_of(outcomes, None)


@pytest.mark.parametrize(
    ("live", "lost", "platform", "status"),
    [
        (36, 4, "darwin", "passed"),
        (36, 8, "darwin", "FAILED"),
        (90, 4, "darwin", "FAILED"),
        (16, 1, "linux", "FAILED"),
    ],
)
def test_more_open_files_than_predicted_fail(live, lost, platform, status):
    assert judge_open_files(live, lost, platform).status == status


class RecordedFolder:
    """Stands in for the temporary project, and keeps the snippet that would have been run."""

    def __init__(self, path, stdout="True\n", stderr=""):
        self.path = path
        self.snippet = None
        self._done = SimpleNamespace(stdout=stdout, stderr=stderr)

    def python(self, *arguments):
        self.snippet = (self.path / "loader_settings.py").read_text()
        return self._done


def outcome_of(name, folder):
    """Runs the self-check's check of the named remedy in this folder, and returns its outcome."""
    tunings = {"samples:Mixed": SimpleNamespace(workload=LARGE)}
    checks = {check.name: check for check in remedies.remedy_checks(folder, tunings)}
    return checks[f"{name} keeps the data"].run()


def test_every_kind_of_remedy_has_a_check():
    kinds = {type(remedy) for remedy in REMEDIES.values()}
    assert len(remedies.remedy_checks(None, {})) == len(kinds)


@pytest.mark.parametrize(
    ("stdout", "stderr", "status"),
    [
        ("True\n", "", "passed"),
        ("False\n", "", "FAILED"),
        ("True\n", "UserWarning: Remove this code, or tune again.", "FAILED"),
        ("True\n", "UserWarning: The cache is off: no room.", "FAILED"),
    ],
)
def test_a_remedy_must_keep_the_data_and_not_fall_back(stdout, stderr, status, tmp_path):
    assert outcome_of("reseed", RecordedFolder(tmp_path, stdout, stderr)).status == status


@pytest.mark.parametrize("stdout", ["True\n", "False\n"])
def test_a_remedy_that_is_off_here_is_forced_on_and_only_noted(stdout, tmp_path, monkeypatch):
    monkeypatch.setattr(remedies, "sys", SimpleNamespace(platform="darwin"))
    folder = RecordedFolder(tmp_path, stdout)
    outcome = outcome_of("reused-buffers", folder)
    assert outcome.status == "noted"
    assert ("other data" in outcome.seen) == (stdout == "False\n")
    assert folder.snippet.endswith("TESTED_PLATFORMS = ('darwin',)\n")
