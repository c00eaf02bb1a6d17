"""Findings with one code become one finding, which says each thing once and leaves no ban unexplained."""

import pytest

from loadertune.checks.judging.merging import merged
from loadertune.results import Ban, Finding


def joined_text(*messages):
    """Merges findings that have one code and these messages, and returns the merged message."""
    (finding,) = merged([Finding("code", message) for message in messages])
    return finding.message


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("2 workers gave 400 samples. Split them.", "4 workers gave over 1,800 samples. Split them."),
        ("With 2 workers, fork: KeyError: 3.", "With 1 worker, fork: KeyError: 17."),
    ],
)
def test_the_same_fault_with_other_figures_is_said_once(first, later):
    assert joined_text(first, later) == first


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("A buffer is reused.", "A global is lost."),
        ("`parts[0].file` is open.", "`parts[1].file` is open."),
        ("With threads-2, the data changed.", "With threads-4, the data changed."),
    ],
)
def test_different_faults_each_keep_their_text(first, later):
    assert joined_text(first, later) == f"{first} {later}"


def test_a_cure_that_two_faults_share_is_said_once():
    text = joined_text("It repeats in every worker. Reseed it.", "It repeats in every epoch. Reseed it.")
    assert text == "It repeats in every worker. Reseed it. It repeats in every epoch."


def test_different_faults_each_keep_their_bans_and_their_traceback():
    first = Finding("error", "KeyError.", fix="one traceback", bans=(Ban(2),))
    later = Finding("error", "OSError.", fix="another", bans=(Ban(persistent=True),))
    (finding,) = merged([first, later])
    assert finding.bans == (Ban(2), Ban(persistent=True))
    assert finding.fix == "one traceback\nanother"


def test_merging_again_changes_nothing():
    findings = [Finding("code", "A buffer is reused."), Finding("code", "A global is lost.")]
    once = merged(findings)
    assert merged([*once, *findings]) == once
