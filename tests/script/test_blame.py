"""A script's failure is blamed on loadertune only if it recurs with our instrumentation, and not without."""

import sys
import types

import pytest

from loadertune.protocol.messages import Crash, FindLoaders, UserError
from loadertune.results import Failure
from loadertune.script.blame import run_and_explain
from loadertune.script.inside.suspects import our_part_in
from loadertune.target import Script

CRASH = Crash("KeyError at line 3", seconds=4.0, steps=0, batches=0, read_several_loaders=False)
FAILED = UserError("train.py failed", crash=CRASH)
ELSEWHERE = UserError("train.py failed elsewhere", crash=Crash("OSError at line 9", 4.0, 0, 0, False))
GOT_FURTHER = UserError("left alone", got_further=True)
FOUND = object()


def outcome_of(*answers):
    """Call `run_and_explain` on a script whose runs give these answers, in order.

    Return its outcome, and the request that each run was given.
    """
    requests = []

    def run(request):
        requests.append(request)
        return answers[len(requests) - 1]

    listener = types.SimpleNamespace(doing=lambda what: None)
    return run_and_explain(FindLoaders(Script("train.py")), run, listener), requests


def test_a_failure_that_comes_only_with_instrumentation_is_blamed_on_loadertune():
    outcome, _ = outcome_of(FAILED, GOT_FURTHER, FAILED)
    assert outcome.message.startswith("train.py failed\nThe cause is loadertune")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([FOUND], FOUND),
        ([UserError("was stopped")], UserError("was stopped")),
        ([FAILED, UserError("failed again")], FAILED),
        ([FAILED, Failure("crash", "killed")], FAILED),
        ([FAILED, GOT_FURTHER, ELSEWHERE], ELSEWHERE),
        ([FAILED, GOT_FURTHER, FOUND], FOUND),
    ],
)
def test_no_other_outcome_is_blamed_on_loadertune(answers, expected):
    outcome, _ = outcome_of(*answers)
    assert outcome == expected


def test_a_script_is_left_alone_only_for_about_as_long_as_it_took_to_fail():
    _, (_, alone) = outcome_of(FAILED, UserError("failed again"))
    assert alone.script.deadline_seconds == 18.0


def test_a_failure_at_a_tracker_says_that_we_switched_it_off(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", types.ModuleType("wandb"))
    assert "switches wandb off" in our_part_in("    folder = wandb.use_artifact(name).download()")
    assert our_part_in("    folder = config['data']") is None
