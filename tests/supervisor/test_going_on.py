"""The default budget goes on until there is an answer, and a budget that the user gave is kept."""

import io

import pytest
from rich.console import Console
from simulated import answer, on, timed
from simulation import Load

from loadertune.report.progress import Progress
from loadertune.report.verdict import verdict_of
from loadertune.results import Settings
from loadertune.search.racing.race import Race
from loadertune.search.racing.stand_in_track import race_on_the_stand_in

SPAWN = ("spawn",)
SLOW_TO_START = Load(cpu=0.7, batches=100, imports=25.0)


@pytest.mark.parametrize("sampler", ["structured", "tpe", "grid"])
def test_the_default_goes_on_until_workers_are_checked_and_timed(sampler):
    result = on(SLOW_TO_START, 2, SPAWN).tune(sampler=sampler)
    assert verdict_of(result).kind == "Faster"
    assert answer(result) in timed(result)
    assert result.data_check == "passed"
    assert 60 < result.tuning_seconds <= 600


def test_a_gain_that_only_a_race_can_settle_gets_one():
    machine = on(Load(cpu=0.05, receive=0.0425, batches=100), 4, ("fork",), noise=0)
    runner = machine.set_up().runner
    workers = Settings(2, "fork")
    runner.measure(Settings(), "search")
    runner.measure(workers, "search")
    machine.now += runner.budget.left_at_most
    race = Race(runner, [workers])
    assert race.expected_gain().low < 1
    race_on_the_stand_in(race)
    assert race.gain().low > 1


def test_the_default_budget_stops_at_ten_minutes():
    result = on(Load(cpu=3.0, batches=1000, imports=130.0), 2, SPAWN).tune()
    assert result.tuning_seconds <= 600


def test_a_given_budget_is_kept():
    result = on(SLOW_TO_START, 2, SPAWN).tune(budget=60)
    assert result.tuning_seconds <= 60
    assert verdict_of(result).kind == "Not settled"


def test_the_progress_bar_says_why_it_goes_on():
    console = Console(file=io.StringIO(), force_terminal=True, width=200, _environ={"TERM": "xterm"})
    with Progress(console) as progress:
        progress.budget_began(60)
        progress.budget_extended(120, "check the data")
    drawn = console.file.getvalue()
    assert "to check the data. It goes on for as long as an answer needs, up to 10 minutes." in drawn
    assert " s of 120" in drawn
    assert "━" in drawn
