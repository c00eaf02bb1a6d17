"""Projecting a whole run from the part that a trial timed, on made-up timings."""

from dataclasses import replace

import pytest
from helpers import workload_with

from loadertune.protocol.messages import TrialLength
from loadertune.remedies.costs import BatchCost, Costs, StartCost
from loadertune.results import Epoch, Settings, Trial
from loadertune.search.costs import projection
from loadertune.search.costs.cost_model import CostModel
from loadertune.trial.timing.window import Window

WORKLOAD = workload_with(epochs=10, batches=1000, shuffled=True)
FOUR = Settings(4, "fork", True)


def project(trial, workload, warm=0.1, starts=None, **costs):
    """Projects the trial with a cost model in which a batch takes its worker 0.1 s, all of it waiting."""
    costs = Costs(BatchCost(0.1, 0.0), BatchCost(warm, 0.0), **costs)
    return projection.project(trial, CostModel(workload, 2, costs, starts or {}))


def waves(count, seconds, start=0.0, shutdown=0.0, wave=4, complete=False, **more):
    """Returns an epoch in which `count` waves of `wave` batches arrive, one every `seconds`."""
    marks = tuple((wave * number, start + seconds * number) for number in range(1, count + 1))
    _, first_batch = marks[0]
    batches, total_seconds = marks[-1]
    return Epoch(start, first_batch, marks, batches, total_seconds, shutdown, complete=complete, **more)


def test_a_start_is_paid_once_by_persistent_workers_and_each_epoch_by_others():
    persistent = Trial(FOUR, epochs=(waves(6, 0.1, start=2), waves(6, 0.1, shutdown=1)))
    restarting = Trial(FOUR.but(persistent_workers=False), epochs=(waves(6, 0.1, start=2, shutdown=1),))
    assert project(persistent, WORKLOAD).projected_seconds == pytest.approx(2 + 250 + 1)
    assert project(restarting, WORKLOAD).projected_seconds == pytest.approx(20 + 250 + 10)


def test_batches_prefetched_during_the_start_do_not_look_free():
    marks = ((4, 3.0), (8, 3.001), *((4 * n, 3 + 0.1 * (n - 2)) for n in range(3, 9)))
    trial = Trial(FOUR, epochs=(Epoch(0.1, 1.0, marks, *marks[-1], 0.0, False),))
    assert project(trial, WORKLOAD).batch_seconds == pytest.approx(0.025, rel=0.01)


@pytest.mark.parametrize(
    ("first_batch", "marks"), [(14.636, ((12, 15.916), (64, 16.871))), (13.357, ((12, 14.781), (64, 15.729)))]
)
def test_workers_that_start_after_the_first_delay_only_the_first_epoch(first_batch, marks):
    """Recorded turns of four spawned workers, whose later epochs took 1.21 s."""
    trial = Trial(FOUR, epochs=(Epoch(0.28, first_batch, marks, *marks[-1], 0.0, True),))
    estimate = project(trial, WORKLOAD.but(epochs=100, batches=64))
    assert estimate.epoch_seconds == pytest.approx(1.21, rel=0.07)
    assert estimate.projected_seconds == pytest.approx(marks[-1][1] + 99 * 1.21, rel=0.07)


@pytest.mark.parametrize(
    ("settings", "start", "epoch"),
    [(FOUR, 0.02, 3.6), (FOUR.but(num_workers=1), 5, 3.6), (FOUR.but(persistent_workers=False), 5, 8.6)],
    ids=["workers-start-quickly", "there-is-no-other-worker", "workers-restart"],
)
def test_any_other_early_wait_is_paid_every_epoch(settings, start, epoch):
    marks = ((4, start + 2.1), (64, start + 3.6))
    trial = Trial(settings, epochs=(Epoch(start, start + 0.1, marks, *marks[-1], 0.0, True),))
    assert project(trial, WORKLOAD.but(batches=64)).epoch_seconds == pytest.approx(epoch, rel=0.01)


def test_a_whole_run_is_not_projected():
    epoch = waves(3, 0.1, complete=True)
    estimate = project(Trial(FOUR, epochs=(epoch, epoch)), WORKLOAD.but(epochs=2, batches=12))
    assert estimate.projected_seconds == pytest.approx(0.6)
    assert estimate.timed_whole is True


def test_each_worker_fills_its_own_cache():
    cached = WORKLOAD.but(cache="cache", epochs=3)
    cold = waves(6, 0.1)
    warm = waves(6, 1e-9, replayed=True)
    alone = project(Trial(Settings(), epochs=(cold, warm)), cached)
    shared_out = project(Trial(FOUR, epochs=(cold, warm)), cached)
    assert alone.projected_seconds == pytest.approx(25)
    assert shared_out.projected_seconds == pytest.approx(25 * (1 + 0.75 + 0.75**2))


def test_a_streams_warm_up_is_paid_each_epoch_even_by_persistent_workers():
    trial = Trial(FOUR, epochs=(waves(6, 0.1, start=8),))
    trial = replace(trial, epochs=(replace(trial.epochs[0], start=0.0),))
    stream = WORKLOAD.but(stream=True)
    assert project(trial, stream, warm_up=8).projected_seconds == pytest.approx(10 * 33)
    assert project(trial, WORKLOAD, warm_up=8).projected_seconds == pytest.approx(8 + 10 * 25)


def test_a_samplers_cost_is_counted_once_an_epoch():
    trial = Trial(FOUR, epochs=(waves(6, 0.1),))
    assert project(trial, WORKLOAD.but(shuffle_seconds=3)).projected_seconds == pytest.approx(280)


def test_shards_that_do_not_divide_evenly_end_slowly():
    trial = Trial(FOUR, epochs=(waves(6, 0.1),))
    even = project(trial, WORKLOAD.but(stream=True, shards=4))
    uneven = project(trial, WORKLOAD.but(stream=True, shards=5))
    assert even.epoch_seconds == pytest.approx(25)
    assert uneven.epoch_seconds == pytest.approx(40)  # One worker reads two shards, of 20 s each.


def test_reused_workers_are_charged_their_start_and_shutdown():
    spawned = Settings(4, "spawn", True)
    trial = Trial(spawned, epochs=(waves(6, 0.1),), reused_workers=True, kept_workers=True)
    starts = {("spawn", ()): StartCost(serial=8, stall=5)}
    assert project(trial, WORKLOAD, starts=starts).projected_seconds == pytest.approx(32 + 250 + 20)
    restarting = replace(trial, settings=spawned.but(persistent_workers=False))
    assert project(restarting, WORKLOAD, starts=starts).projected_seconds == pytest.approx(320 + 250 + 200)


@pytest.mark.parametrize(
    ("settings", "wave", "wave_seconds", "batch"), [(FOUR, 4, 0.2, 3.0), (Settings(), 1, 0.15, 3.1)]
)
def test_the_part_of_a_step_that_a_trial_skipped_is_counted(settings, wave, wave_seconds, batch):
    epoch = waves(6, wave_seconds, wave=wave)
    trial = Trial(settings, epochs=(epoch,), skipped_step_seconds=2.95)
    assert project(trial, WORKLOAD.but(step_seconds=3)).batch_seconds == pytest.approx(batch)


@pytest.mark.parametrize(("fit", "seconds"), [("fits", 25 + 9 * 2.5), ("too-large", 250)])
@pytest.mark.parametrize("was_cold", [True, False])
def test_the_first_epoch_is_cold_and_later_ones_warm_only_if_the_data_fits(fit, seconds, was_cold):
    epoch = waves(6, 0.01, replayed=True)
    if was_cold:
        epoch = waves(6, 0.1)
    estimate = project(Trial(FOUR, epochs=(epoch,)), WORKLOAD.but(shared_cache=fit), warm=0.01)
    assert estimate.projected_seconds == pytest.approx(seconds, rel=0.01)
    assert estimate.predicted is not was_cold


def sampled(gaps, wave=1, hopeless=None):
    """Feeds batches with these gaps to a window of 1 to 4 s. Returns it, and the time at which it closed."""
    window = Window(TrialLength(1.0, 4.0, 1, hopeless), wave, 10**6)
    now = 0.0
    for gap in gaps:
        now += gap
        window.count(now)
        if window.enough:
            return window, now
    raise AssertionError("the window never closed")


def test_a_steady_rate_is_sampled_briefly_and_stragglers_for_longer():
    _, steady_seconds = sampled([0.01] * 1000)
    assert steady_seconds < 1.1
    _, uneven_seconds = sampled(([0.01] * 40 + [0.6]) * 20)
    assert uneven_seconds > 4


def test_marks_fall_on_whole_waves_and_stay_few():
    window, _ = sampled([0.0, 0.0, 0.0001] * 50_000, wave=3)
    assert all(batches % 3 == 0 for batches, _ in window.marks)
    assert len(window.marks) <= 65


def test_a_hopeless_trial_is_pruned_early():
    window, seconds = sampled([0.01] * 1000, hopeless=0.002)
    assert window.pruned
    assert seconds < 0.5


@pytest.mark.parametrize("workers", range(1, 12))
def test_one_epoch_is_projected_whatever_the_rounding_of_the_workers_caches(workers):
    workload = WORKLOAD.but(epochs=1, batches=12, cache="cache", shuffled=True)
    epoch = Epoch(0.0, 0.1, (), 12, 1.2, 0.0, True)
    trial = Trial(Settings(workers, "fork", True), epochs=(epoch,))
    assert project(trial, workload).projected_seconds == pytest.approx(1.2)
