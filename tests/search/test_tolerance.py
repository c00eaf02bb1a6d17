"""The thresholds that say when two runs count as the same."""

import pytest
from simulated import on
from simulation import Load

from loadertune.search.tolerance import LEAST_GAIN, Tolerance

THRESHOLDS = ["visible_gain", "timed_tie", "predicted_tie"]


@pytest.mark.parametrize("name", THRESHOLDS)
def test_without_noise_no_threshold_is_below_the_least_gain(name):
    assert getattr(Tolerance(noise=0), name) >= LEAST_GAIN


@pytest.mark.parametrize("name", THRESHOLDS)
def test_noisy_repeats_widen_each_threshold(name):
    def threshold(noise):
        runner = on(Load(cpu=0.05, batches=100), 4, ("fork",), noise=noise).set_up().runner
        for _ in range(12):
            runner.measure(runner.log.workload.baseline, "confirm")
        return getattr(runner.forecast.tolerance, name)

    assert threshold(noise=0.25) > 1.1 * threshold(noise=0.01)
