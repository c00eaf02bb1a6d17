"""The one function that decides the answer, and the reasons that --debug gives for the search's choices."""

import logging

import pytest
from simulated import answer, on, timed
from simulation import Load

from loadertune.results import Ban, Settings
from loadertune.supervisor.decide import Reason, decide

FORK = ("fork",)
DECODING = Load(cpu=0.05, batches=200)


@pytest.mark.parametrize(
    ("load", "about_the_loader", "reason", "workers"),
    [
        (DECODING, {}, Reason.FASTER, 4),
        ("in memory", {}, Reason.NOTHING_FASTER, 0),
        (DECODING, {"own_settings": Settings(4, "fork"), "bans": [Ban()]}, Reason.OWN_SETTINGS_RULED_OUT, 0),
    ],
)
def test_each_answer_has_its_reason(load, about_the_loader, reason, workers):
    tuning = on(load, 4, FORK, noise=0, **about_the_loader).search()
    decision = decide([tuning])
    assert decision.reason is reason
    assert decision.settings_for(tuning).num_workers == workers


def test_deciding_measures_nothing():
    machine = on(DECODING, 4, FORK)
    tuning = machine.search()
    requests = len(machine.requests)
    assert decide([tuning]) == decide([tuning])
    assert len(machine.requests) == requests


def test_settings_whose_data_was_not_checked_are_never_the_answer():
    tuning = on(DECODING, 4, FORK).set_up()
    tuning.search.run()
    assert tuning.runner.best_timed().settings.num_workers > 0
    assert decide([tuning]).settings_for(tuning) == Settings()


@pytest.mark.parametrize(("step_cores", "gets_workers"), [(0.0, True), (2.0, False)])
def test_without_real_steps_a_small_gain_beside_a_cpu_step_is_not_trusted(step_cores, gets_workers):
    machine = on(Load(cpu=0.004, step=0.01, batches=500), 2, FORK, noise=0, step_cores=step_cores)
    result = machine.run(real_steps=0)
    assert (answer(result).num_workers > 0) is gets_workers


@pytest.fixture
def debug_lines(caplog):
    """A function that returns the lines that `--debug` would have shown so far."""
    caplog.set_level(logging.DEBUG, logger="loadertune")
    return lambda: caplog.messages


@pytest.mark.parametrize("sampler", ["structured", "tpe", "grid"])
def test_debug_says_why_each_setting_was_tried(sampler, debug_lines):
    result = on(DECODING, 4, FORK).tune(sampler=sampler, budget=30)
    for settings in timed(result, "search"):
        assert any(line.startswith(f"Trying {settings}, because ") for line in debug_lines())


def test_debug_says_why_other_settings_were_skipped_and_why_the_answer_won(debug_lines):
    result = on(DECODING, 4, bans=[Ban(contexts=("spawn",))], noise=0).tune()
    said = "\n".join(debug_lines())
    assert "Skipping 4 workers, spawn, because the finding error rules it out." in said
    assert "Skipping 4 workers, forkserver, because its run is predicted to take" in said
    assert f"The answer is {answer(result)}, because it is surely faster" in said


def test_debug_says_what_the_budget_could_not_pay_for(debug_lines):
    on("ten seconds a batch", 8, FORK).tune(budget=15)
    assert any("because the budget cannot spare" in line for line in debug_lines())
