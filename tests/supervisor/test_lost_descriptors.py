"""Tuning on a simulated machine where each spawned worker leaves a file open."""

from dataclasses import replace

import pytest
import simulated_machine
from simulated import answer, finding_codes, loader_of, on

from loadertune.protocol.messages import Measure
from loadertune.results import Ban, Failure, Settings

LOAD = "decode"
SPAWNING = {"contexts": ("spawn",), "shares_by_file_system": True}


@pytest.fixture(autouse=True)
def a_macs_limit(monkeypatch):
    """Makes the simulated machine a Mac, with its limit of 256 open files."""
    mac = replace(simulated_machine.MACHINE, platform="darwin", descriptor_limit=256)
    monkeypatch.setattr(simulated_machine, "MACHINE", mac)


def test_workers_persist_even_where_epochs_are_too_long_for_that_to_pay():
    result = on(LOAD, 8, batches=1_000_000, **SPAWNING).tune()
    assert answer(result).persistent_workers


def test_workers_that_may_not_persist_are_few_enough_to_last():
    result = on(LOAD, 8, epochs=60, batches=100_000, bans=[Ban(persistent=True)], **SPAWNING).tune()
    assert answer(result).num_workers == 3
    assert "descriptor-limit" in finding_codes(result)


def test_a_validation_loader_gets_only_the_files_that_training_leaves():
    facts = {"epochs": 60, "batches": 100_000, "bans": [Ban(persistent=True)], "shares_by_file_system": True}
    training = loader_of(LOAD, 8, **facts)
    validation = loader_of(LOAD, 8, **facts)
    result = simulated_machine.SimulatedMachine(training, validation, contexts=("spawn",)).run()
    assert [answer(loader).num_workers for loader in (result, *result.other_loaders)] == [3, 0]


def measure_where_a_process_lasts_for(trials, monkeypatch):
    """Runs two trials where a trial process runs out of open files after `trials`. Returns the second."""
    ask = simulated_machine.SimulatedProcess.ask

    def ask_until_worn_out(process, request, *limits):
        if isinstance(request, Measure):
            process.trials = getattr(process, "trials", 0) + 1
            if process.trials > trials:
                return Failure("descriptor-limit", "Too many open files")
        return ask(process, request, *limits)

    monkeypatch.setattr(simulated_machine.SimulatedProcess, "ask", ask_until_worn_out)
    runner = on(LOAD, 8, **SPAWNING).set_up(budget=600).runner
    runner.measure(Settings(2, "spawn"), "search")
    return runner.measure(Settings(3, "spawn"), "search")


def test_a_setting_is_not_blamed_for_what_earlier_trials_lost(monkeypatch):
    assert measure_where_a_process_lasts_for(1, monkeypatch).ok


def test_a_setting_that_runs_out_in_a_fresh_process_is_blamed(monkeypatch):
    assert measure_where_a_process_lasts_for(0, monkeypatch).failure.code == "descriptor-limit"
