"""A step whose end runs on a device while the next batch is fetched, on simulated machines."""

import pytest
from simulated import answer, on
from simulation import Load

from loadertune.report import wording
from loadertune.results import Settings

FORK = ("fork",)


def on_a_device(loading_seconds, step_batches=8):
    """Returns a machine with a 40 ms step, whose last 38 ms run on a device during the next fetch."""
    load = Load(cpu=loading_seconds, step=0.04, queued=0.038, batches=200)
    return on(load, 8, FORK, step_batches=step_batches)


def test_loading_that_the_device_hides_needs_no_workers():
    assert answer(on_a_device(0.03).tune()) == Settings()


@pytest.mark.parametrize("loading_seconds", [0.02, 0.05, 0.2])
def test_the_prediction_without_workers_counts_the_overlap(loading_seconds):
    machine = on_a_device(loading_seconds)
    predicted = machine.search().runner.forecast.predict(Settings()).projected_seconds
    assert predicted == pytest.approx(machine.loaders[0].bench.true_seconds(Settings()), rel=0.1)


@pytest.mark.parametrize("loading_seconds", [0.06, 0.2])
def test_the_gain_counts_the_overlap(loading_seconds):
    machine = on_a_device(loading_seconds)
    result = machine.tune()
    true_seconds = machine.loaders[0].bench.true_seconds
    true_gain = true_seconds(Settings()) / true_seconds(answer(result))
    assert result.gain.ratio == pytest.approx(true_gain, rel=0.08)


@pytest.mark.parametrize(("step_batches", "is_said"), [(0, True), (8, False)])
def test_with_a_given_step_time_the_baseline_is_called_an_upper_bound(step_batches, is_said):
    result = on(Load(cpu=0.034, step=0.04, batches=200), 8, FORK, step_batches=step_batches).tune()
    assert ("loading can overlap it even without workers" in wording.assumptions_in_brief(result)) is is_said


def test_a_step_that_rests_on_one_batch_is_named_as_an_assumption():
    result = on_a_device(0.03, step_batches=1).tune()
    assert "timed over only 1 batch" in wording.assumptions_in_brief(result)
