"""In a terminal, the user is asked before a script runs without a fence.

A fence is the operating system's means of denying the script any write to the user's files.
"""

import sys

import pytest
import typer

from loadertune import LoadertuneError
from loadertune.cli import scripts
from loadertune.script.files import protection


@pytest.fixture
def script_for(tmp_path, monkeypatch):
    """Return a function that parses `run train.py` in a terminal, where the user gives a set answer."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def parse(has_a_fence, answer):
        for stream in (sys.stdin, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        monkeypatch.setattr(protection, "has_a_fence", lambda script: has_a_fence)
        monkeypatch.setattr(typer, "confirm", lambda question, err: answer)
        return scripts.script_of("run", ["train.py"], False, None, None, False, {})

    return parse


def test_a_yes_counts_as_no_isolation(script_for):
    assert not script_for(has_a_fence=False, answer=True).isolates


def test_a_no_ends_the_command(script_for):
    with pytest.raises(LoadertuneError, match=r"train\.py was not run"):
        script_for(has_a_fence=False, answer=False)


def test_nobody_is_asked_where_there_is_a_fence(script_for):
    assert script_for(has_a_fence=True, answer=False).isolates
