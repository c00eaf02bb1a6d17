"""The race between the search's winner and the user's own settings, on seeded timings."""

import itertools
import random
import re
from dataclasses import replace

import pytest
from samplers import coverage
from simulated import answer, finding_codes, on, requests_of, timed
from simulation import LOADS, Load

from loadertune.protocol.found import FoundLoader, TrainingStep
from loadertune.protocol.messages import Feed
from loadertune.results import CallSite, Epoch, Failure, Settings, Trial
from loadertune.search.racing.gain import wins
from loadertune.search.racing.race import Race
from loadertune.search.racing.schedule import schedule

FORK = ("fork",)
LOAD = Load(cpu=0.012, step=0.008, batches=100)
BATCH_SECONDS = 0.02  # This is without workers, and includes the step.


def script(true_gain, seed=0, ends_after=None):
    """Returns a machine whose script gains this much from workers, whatever the stand-in step promises."""
    machine = on(LOAD, 16, FORK, seed=seed, noise=0.05, epochs=60)

    def real_batch_seconds(settings):
        if ends_after and len(requests_of(machine, Feed)) > ends_after:
            return "it raised IndexError"
        if settings.num_workers:
            return BATCH_SECONDS / true_gain
        return BATCH_SECONDS

    machine.loaders[0].real_batch_seconds = real_batch_seconds
    return machine


def test_the_two_sides_take_turns_and_swap_places():
    result = on("decode", 2, FORK).tune()
    assert timed(result, "race")[:4] == [answer(result), Settings(), Settings(), answer(result)]
    assert result.gain.interleaved


@pytest.mark.parametrize(("workers", "fewest", "most"), [(2, 20, 20), (1, 0, 2)])
def test_the_race_finds_a_real_gain_and_seldom_one_in_a_tie(workers, fewest, most):
    load = replace(LOADS["decode"], batches=200)
    results = [on(load, 2, FORK, seed=seed, noise=0.04).tune(max_workers=workers) for seed in range(20)]
    won = sum(answer(result) != Settings() for result in results)
    assert fewest <= won <= most


@pytest.mark.parametrize("noise", [0.04, pytest.param(0.15, marks=pytest.mark.long)])
def test_the_interval_holds_the_true_gain_about_nine_times_in_ten(noise):
    held = coverage(replace(LOADS["decode"], batches=400), 4, noise, seeds=80)
    assert len(held) > 70
    assert 0.83 <= sum(held) / len(held) <= 0.98


def test_a_scripts_figure_comes_from_its_own_steps():
    result = script(true_gain=1.3).run()
    assert result.gain.real_steps
    assert result.gain.ratio == pytest.approx(1.3, rel=0.12)
    ratio = result.baseline.projected_seconds / result.recommendation.projected_seconds
    assert ratio == pytest.approx(result.gain.ratio)


def test_a_winner_that_loses_on_the_scripts_own_steps_is_dropped():
    result = script(true_gain=0.9).run()
    assert answer(result) == Settings()
    assert "lost-on-real-steps" in finding_codes(result)


def test_the_sides_take_turns_on_unread_batches_and_within_the_scripts_steps():
    machine = script(true_gain=1.02)
    machine.run(real_steps=300)
    _warm_up, *turns = requests_of(machine, Feed)
    assert [bool(turn.settings.num_workers) for turn in turns[:4]] == [True, False, False, True]
    assert sum(turn.batches for turn in turns) < 300
    for one, next_one in itertools.pairwise(turns):
        assert one.offset + one.batches <= next_one.offset


def test_a_script_that_ends_early_proves_no_gain():
    result = script(true_gain=1.3, ends_after=5).run()
    assert not result.gain.real_steps
    (note,) = [finding for finding in result.findings if finding.code == "gain-projected"]
    assert "it raised IndexError" in note.message


def test_a_script_that_ends_early_may_prove_a_loss():
    result = script(true_gain=0.7, ends_after=7).run()
    assert answer(result) == Settings()
    assert "lost-on-real-steps" in finding_codes(result)


@pytest.mark.parametrize(
    ("failure", "is_dropped"),
    [(Failure("worker-died", "a worker was killed"), True), (Failure("hang", "no batch came"), False)],
    ids=["a worker dies", "a step is silent"],
)
def test_a_winner_whose_loader_fails_in_the_scripts_own_loop_is_dropped(failure, is_dropped):
    machine = script(true_gain=2)
    loader = machine.loaders[0]
    feed = loader.feed

    def fail_with_workers(request):
        if request.settings.num_workers:
            return failure
        return feed(request)

    loader.feed = fail_with_workers
    result = machine.run()
    assert (answer(result) == Settings()) is is_dropped
    assert ("lost-on-real-steps" in finding_codes(result)) is is_dropped


def test_a_script_with_too_few_steps_is_raced_on_the_stand_in():
    machine = script(true_gain=2)
    result = machine.run(real_steps=10)
    assert requests_of(machine, Feed) == []
    assert result.gain.interleaved
    assert "gain-projected" in finding_codes(result)


def test_the_number_of_steps_that_a_short_script_is_told_is_enough():
    result = script(true_gain=2).run(real_steps=10)
    (note,) = [finding for finding in result.findings if finding.code == "gain-projected"]
    needed = int(re.search(r"needs at least (\d+)", note.message)[1])
    assert script(true_gain=2).run(real_steps=needed - 1).gain.real_steps


def test_a_schedule_times_whole_cycles_or_says_what_it_lacks():
    tuning = on(replace(LOAD, batches=2000), 16, FORK).search()

    def planned(steps, seconds):
        site = CallSite("train.py:1", "DataLoader", ())
        loader = FoundLoader(1, site, (1, 1), TrainingStep(), most_real_steps=steps, cycle=4)
        return schedule([tuning.winner], tuning.runner.forecast, loader, seconds)

    for turn in planned(5000, 60).turns.values():
        assert (turn.batches - turn.settling) % 4 == 0
    assert "too few steps" in planned(20, 60)
    assert "no time" in planned(5000, 0.1)


@pytest.fixture(scope="module")
def searched():
    """A finished search, whose winner can be raced."""
    return on(LOAD, 16, FORK, epochs=60).search()


class SeededSteps:
    """A track on which workers gain this much, with 5% noise in each turn."""

    def __init__(self, true_gain, seed):
        self._true_gain = true_gain
        self._noise = random.Random(seed)

    def take_turn(self, settings):
        each = BATCH_SECONDS * self._noise.lognormvariate(0, 0.05)
        if settings.num_workers:
            each /= self._true_gain
        epoch = Epoch(0.0, each, ((10, 10 * each), (60, 60 * each)), 60, 60 * each, 0.0, False)
        return Trial(settings, "race", (epoch,), kept_workers=True, real_steps=True)

    def may_continue(self, sides, is_extra):
        return True


@pytest.mark.parametrize(
    ("true_gain", "fewest", "most"), [(0.9, 0, 3), (1, 0, 3), (1.3, 40, 40), (2.5, 40, 40)]
)
def test_the_figure_is_the_real_steps_own_whatever_the_stand_in_promised(true_gain, fewest, most, searched):
    gains = []
    for seed in range(40):
        race = Race(searched.runner, [searched.winner])
        race.run(SeededSteps(true_gain, seed), planned_rounds=4)
        gains.append(race.gain())
    assert all(gain.ratio == pytest.approx(true_gain, rel=0.12) for gain in gains)
    assert sum(gain.low <= true_gain <= gain.high for gain in gains) >= 34
    assert fewest <= sum(wins(gain, baseline_seconds=120) for gain in gains) <= most
