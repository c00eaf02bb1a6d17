"""From raw fetches to costs, on made-up timings."""

import random

import pytest
from helpers import workload_with

from loadertune.results import Calibration, Fetch, Settings
from loadertune.search.costs import fitting
from loadertune.search.costs.scaling import Point, slowdown_at
from loadertune.search.log import TrialLog

SIZES = (2, 2, 8, 8, 24, 24)


def fetches(fixed, each, spread=0.0, seed=0, **more):
    """Returns a fetch of each size. It takes `fixed` seconds, and `each` for a sample, within `spread`."""
    draw = random.Random(seed)
    made = []
    for size in SIZES:
        sample_seconds = [each * draw.uniform(1 - spread, 1 + spread) for _ in range(size)]
        made.append(Fetch(size, fixed + sum(sample_seconds), **more))
    return tuple(made)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("fixed", "each"), [(0, 0.08), (0.5, 0.001), (0.05, 0.005)])
def test_small_batches_tell_what_a_full_one_costs(fixed, each, seed):
    line = fitting.line_of(fetches(fixed, each, spread=0.5, seed=seed))
    assert line.at(128) == pytest.approx(fixed + 128 * each, rel=0.2)


def test_a_first_fetch_is_warm_up_and_a_rare_slow_one_a_pause():
    steady = (*[Fetch(32, 0.01)] * 9, Fetch(32, 1.01))
    calibration = Calibration(Settings(), Fetch(1, 8.0), steady)
    log = TrialLog(workload_with(1, 100))
    log.add_calibration(calibration)
    costs = fitting.costs_of(log)
    assert costs.cold.seconds == pytest.approx(0.11, rel=0.01)
    assert costs.warm_up == pytest.approx(8, rel=0.01)
    assert costs.pause == pytest.approx(1, rel=0.01)
    assert costs.pause_every == pytest.approx(10, rel=0.01)


def test_a_cache_is_told_from_a_missed_straggler_and_from_a_busy_core():
    cold = fetches(0, 0.01)
    assert fitting.is_faster(fetches(0, 0.0001), cold)
    with_a_straggler = (*cold[:5], Fetch(24, 9.0))
    assert not fitting.is_faster(cold, with_a_straggler)
    waiting_for_a_core = [Fetch(fetch.samples, 3 * fetch.seconds, 0, 2 * fetch.seconds) for fetch in cold]
    assert not fitting.is_faster(cold, waiting_for_a_core)


@pytest.mark.parametrize(("free", "fit"), [(4 << 30, "fits"), (2 << 30, "too-large")])
def test_an_epoch_stays_cached_only_if_its_files_fit(free, fit):
    cold = Calibration(Settings(), fetches=tuple(Fetch(n, 0.1, bytes_read=n << 20) for n in SIZES))
    assert fitting.cache_fit(cold, workload_with(2, 100), free) == fit


def test_throughput_grows_up_to_the_best_that_was_seen():
    saturated = [Point(1, 1), Point(64, 8)]
    assert [n / slowdown_at(saturated, n) for n in (4, 8, 32, 128)] == [4, 8, 8, 8]
    assert slowdown_at([Point(1, 1), Point(16, 1.1)], 64) == 1.1
