"""A script's verdict is for its whole run: every loader, and the time between epochs."""

import re
import time
from dataclasses import replace

import pytest
from simulated import answer, loader_of
from simulated_machine import SimulatedMachine
from simulation import Load

from loadertune.report import limit, verdict, wording
from loadertune.results import Ban, Finding, Settings
from loadertune.script.inside.epoch_ends import EpochEnds

EPOCHS = 20
STARVED = Load(cpu=0.01, step=0.01, batches=100)  # Loading takes as long as the step.
HIDDEN = Load(cpu=0.0001, step=0.01, batches=100)  # Loading takes a hundredth of the step.


def machine_with(*loads):
    """Return a simulated machine whose script has a loader for each load. The first one trains."""
    loaders = [loader_of(load, 16, epochs=EPOCHS, noise=0.01) for load in loads]
    return SimulatedMachine(*loaders, contexts=("fork",))


def claimed_gain(result):
    """Return the speed-up that the result's verdict states, such as 1.7 for "1.7×"."""
    return float(re.search(r"([\d.]+)×", verdict.verdict_of(result).text)[1])


def true_gain(machine, result, outside_seconds=0.0):
    """Return the speed-up that the answer really gives the whole run, from the simulator's exact times."""
    before = outside_seconds
    after = outside_seconds
    for loader, its_result in zip(machine.loaders, [result, *result.other_loaders], strict=True):
        before += loader.bench.true_seconds(loader.workload.baseline)
        after += loader.bench.true_seconds(answer(its_result))
    return before / after


@pytest.mark.parametrize(
    "loads",
    [(STARVED, HIDDEN), (HIDDEN, STARVED), (STARVED, replace(STARVED, cpu=0.05))],
    ids=["only training gains", "only validation gains", "both gain"],
)
def test_the_claim_counts_every_loader(loads):
    machine = machine_with(*loads)
    result = machine.run()
    assert claimed_gain(result) == pytest.approx(true_gain(machine, result), rel=0.06)
    assert f"for {EPOCHS} epochs" in verdict.verdict_of(result).text


@pytest.mark.parametrize(
    "outside",
    [{"epoch_ends": (1.0,)}, {"epoch_ends": (9.0, 1.0)}, {"epoch_ends": (0.4,), "untuned_seconds": 0.6}],
    ids=["an epoch's end", "a first end with imports", "a loader that is not tuned"],
)
def test_the_claim_counts_the_time_outside_the_loaders(outside):
    machine = machine_with(STARVED)
    result = machine.run(outside=outside)
    expected = true_gain(machine, result, outside_seconds=EPOCHS)
    assert claimed_gain(result) == pytest.approx(expected, rel=0.06)
    assert result.whole_run.gain.low < result.whole_run.gain.ratio < result.whole_run.gain.high
    assert "33% of the training time now" in limit.limit_of(result)
    assert "no tuned loader feeds takes 20 s" in wording.parts_of_the_whole_run(result)


def test_an_epochs_end_that_only_the_race_saw_counts_too():
    machine = machine_with(STARVED)
    loader = machine.loaders[0]
    feed = loader.feed
    loader.feed = lambda request: replace(feed(request), epoch_ends=(1.0,))
    assert machine.run().whole_run.outside_seconds == EPOCHS


def test_hidden_loading_is_called_so_however_long_the_rest_takes():
    result = machine_with(HIDDEN).run(outside={"epoch_ends": (1.0,)})
    assert verdict.verdict_of(result).kind == "Already as good as it gets"
    assert "40 s for 20 epochs." in verdict.verdict_of(result).text
    assert "The step is the limit, and loading is not." in limit.limit_of(result)


def test_a_run_that_another_loader_must_slow_down_is_not_called_faster():
    machine = machine_with(STARVED, replace(STARVED, cpu=0.1))
    validation = machine.loaders[1]
    validation.workload = validation.workload.but(own_settings=Settings(8, "fork"))
    validation.findings = (Finding("duplicated-samples", "They repeat.", bans=(Ban(),)),)
    assert verdict.verdict_of(machine.run()).kind == "Slower but correct"


def test_a_second_training_loader_adds_no_steps_of_its_own():
    machine = machine_with(STARVED, HIDDEN)
    second = machine.loaders[1]
    second.workload = second.workload.but(also_trains=True)
    result = machine.run()
    assert result.whole_run.baseline_seconds == pytest.approx(result.baseline.projected_seconds)


class Script:
    """Imitates a script that an `EpochEnds` listens to, on a made-up clock."""

    def __init__(self):
        self.now = 0.0
        self.ends = EpochEnds()
        self.ends.training = "training"

    def read(self, loader, asks_past_the_end=True):
        """Make a pass of three batches, in which each fetch takes 100 s and each step takes 10 s.

        With `asks_past_the_end`, a last fetch finds the loader empty, as in a `for` loop that has no `break`.
        """
        self.ends.pass_starting(loader, None)
        for _ in range(3):
            self.now += 100
            self.ends.fetch_ended(loader)
            self.ends.batch_made(loader)
            self.now += 10
        if asks_past_the_end:
            self.now += 100
            self.ends.fetch_ended(loader)


@pytest.fixture
def script(monkeypatch):
    """Return an imitated script, whose made-up clock replaces `time.perf_counter`."""
    script = Script()
    monkeypatch.setattr(time, "perf_counter", lambda: script.now)
    return script


@pytest.mark.parametrize("asks_past_the_end", [True, False])
def test_an_epochs_end_is_the_scripts_own_work_around_its_validation(asks_past_the_end, script):
    script.read("training", asks_past_the_end)
    script.now += 2
    script.read("validation")
    script.now += 3
    script.read("training")
    assert script.ends.take(step_seconds=10) == (5,)


def test_an_end_that_the_script_was_stopped_in_counts_as_far_as_it_came(script):
    script.read("training")
    script.now += 2
    script.ends.close()
    assert script.ends.take(step_seconds=10) == (2,)


def test_a_stop_in_a_step_is_no_end_of_an_epoch(script):
    script.read("training", asks_past_the_end=False)
    script.ends.close()
    assert script.ends.take(step_seconds=10) == ()
