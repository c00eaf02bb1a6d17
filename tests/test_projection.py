from dataclasses import replace

import pytest

from loadertune.host.window import Window
from loadertune.model.messages import Effort
from loadertune.model.settings import Settings
from loadertune.model.trial import Epoch, Trial
from loadertune.model.workload import Workload
from loadertune.search.projection import project

WORKLOAD = Workload("a:b", epochs=10, batches=1000, shuffled=True)
FOUR = Settings(4, "fork", True)


def waves(count, seconds, start=0.0, shutdown=0.0, wave=4, **more):
    marks = tuple((wave * n, start + seconds * n) for n in range(1, count + 1))
    return Epoch(start, marks[0][1], marks, *marks[-1], shutdown, **{"complete": False, **more})


def test_a_start_is_paid_once_by_persistent_workers_and_each_epoch_by_others():
    persistent = Trial(FOUR, epochs=(waves(6, 0.1, start=2), waves(6, 0.1, shutdown=1)))
    restarting = Trial(FOUR.but(persistent_workers=False), epochs=(waves(6, 0.1, start=2, shutdown=1),))
    assert project(persistent, WORKLOAD).projected_seconds == pytest.approx(2 + 250 + 1)
    assert project(restarting, WORKLOAD).projected_seconds == pytest.approx(20 + 250 + 10)


def test_batches_prefetched_during_the_start_do_not_look_free():
    marks = ((4, 3.0), (8, 3.001), *((4 * n, 3 + 0.1 * (n - 2)) for n in range(3, 9)))
    trial = Trial(FOUR, epochs=(Epoch(0.1, 1.0, marks, *marks[-1], 0.0, False),))
    assert project(trial, WORKLOAD).batch_seconds == pytest.approx(0.025, rel=0.01)


def test_a_whole_run_is_not_projected():
    epoch = waves(3, 0.1, complete=True)
    estimate = project(Trial(FOUR, epochs=(epoch, epoch)), replace(WORKLOAD, epochs=2, batches=12))
    assert (estimate.projected_seconds, estimate.timed_whole) == (pytest.approx(0.6), True)


def test_each_worker_fills_its_own_cache():
    cached = replace(WORKLOAD, cache="cache", epochs=3)
    cold, warm = waves(6, 0.1), waves(6, 1e-9, replayed=True)
    alone = project(Trial(Settings(), epochs=(cold, warm)), cached)
    shared_out = project(Trial(FOUR, epochs=(cold, warm)), cached)
    assert alone.projected_seconds == pytest.approx(25)
    assert shared_out.projected_seconds == pytest.approx(25 * (1 + 0.75 + 0.75**2))


def sampled(gaps, wave=1, hopeless=None):
    window, now = Window(Effort(1.0, 4.0, 1, hopeless), wave, 10**6), 0.0
    for gap in gaps:
        now += gap
        window.count(now)
        if window.enough:
            return window, now
    raise AssertionError("the window never closed")


def test_a_steady_rate_is_sampled_briefly_and_stragglers_for_longer():
    assert sampled([0.01] * 1000)[1] < 1.1
    assert sampled(([0.01] * 40 + [0.6]) * 20)[1] > 4


def test_marks_fall_on_whole_waves_and_stay_few():
    window, _ = sampled([0.0, 0.0, 0.0001] * 50_000, wave=3)
    assert all(batches % 3 == 0 for batches, _ in window.marks)
    assert len(window.marks) <= 65


def test_a_hopeless_trial_is_pruned_early():
    window, seconds = sampled([0.01] * 1000, hopeless=0.002)
    assert window.pruned
    assert seconds < 0.5
