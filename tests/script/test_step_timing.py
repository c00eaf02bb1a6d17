"""Tests how a script's training step is timed, and how a trial imitates that step."""

import contextlib
import functools
import itertools
import time
from unittest import mock

import pytest
import torch

from loadertune.script.inside import devices, steps
from loadertune.script.inside.progress import Progress
from loadertune.script.inside.step_timer import StepTimer
from loadertune.trial.timing.step import SimulatedStep


def test_each_accelerator_is_synchronized_and_mps_without_an_argument(monkeypatch):
    awaited = []
    for kind in ("cuda", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "synchronize", lambda *device: awaited.append(device))
    devices.await_devices(["cpu", "cuda:3", "mps:0"])
    assert set(awaited) == {(), (torch.device("cuda:3"),)}


def test_an_optimizers_devices_are_those_of_its_parameters():
    optimizer = torch.optim.SGD([torch.ones(1, device="meta"), torch.ones(1)], lr=1)
    assert devices.devices_of(optimizer) == {"meta", "cpu"}


def test_a_cycle_ends_with_the_optimizer_that_steps_least():
    only_the_critic = steps.StepTiming(0.01, 0, frozenset({1}))
    both_optimizers = steps.StepTiming(0.11, 0, frozenset({1, 2}))
    cycle = [only_the_critic] * 4 + [both_optimizers]
    assert steps.step_of(cycle * 4).seconds == pytest.approx(0.03)


def test_whole_optimizer_cycles_are_averaged_after_a_warm_up():
    def cycle(seconds):
        """Return four timings, of which only the last takes time and steps the optimizer."""
        accumulating = steps.StepTiming(0, 0)
        stepping = steps.StepTiming(seconds, 2 * seconds, frozenset({1}))
        return [accumulating, accumulating, accumulating, stepping]

    saving = cycle(3.0)
    timings = [*cycle(5.0), *cycle(0.4), *cycle(0.4), *saving]
    assert not steps.is_enough(timings)
    timings += [*cycle(0.4), steps.StepTiming(0, 0)]
    assert steps.is_enough(timings)
    step = steps.step_of(timings)
    assert step.seconds == 0.1
    assert step.cores == 2.0
    assert step.batches == 16


def timed_until_enough(first_seconds, then, compiling=()):
    """Return the timings that are taken of steps which last `first_seconds`, and `then` over and over.

    `compiling` has the numbers of the steps that compile.
    """
    timings = []
    for number, seconds in enumerate(itertools.chain(first_seconds, itertools.cycle(then))):
        timings.append(
            steps.StepTiming(seconds, 0, frozenset({1}), waited=0.048, compiled=number in compiling)
        )
        if steps.is_enough(timings):
            break
    return timings


@pytest.mark.parametrize(
    ("first_seconds", "compiling"),
    [
        ([37, 13], {0, 1}),
        ([20, 20, 20, 20, 20], {0, 1, 2, 3, 4}),
        ([37, 0.002, 0.002, 13], {0, 3}),
        ([37, 13], ()),
        ([37, 13, 9], ()),
        ([30, 16, 6, 2, 0.7], ()),
    ],
    ids=["a new shape", "many shapes", "a late shape", "an unseen compiler", "twice", "a slow warm-up"],
)
def test_no_step_that_compiled_or_warmed_up_counts(first_seconds, compiling):
    step = steps.step_of(timed_until_enough(first_seconds, [0.002], compiling))
    assert step.seconds == 0.002
    assert step.batches >= 3
    assert step.warm_up_seconds == pytest.approx(sum(first_seconds), abs=0.1)


def test_a_script_that_only_compiled_has_no_step_time():
    step = steps.step_of([steps.StepTiming(37, 37, frozenset({1}), compiled=True)] * 2)
    assert step.seconds == 0
    assert step.batches == 0


@pytest.mark.parametrize(("seconds", "steps_taken"), [(0.01, 9), (3, 4), (30, 3)])
def test_a_slow_step_is_timed_only_a_few_times(seconds, steps_taken):
    assert len(timed_until_enough([], [seconds])) == steps_taken


def test_steps_that_never_agree_are_not_timed_for_ever():
    assert len(timed_until_enough([], [0.01, 0.1, 1, 10])) < 20


class FakeDevice:
    """A clock, and a device that works through its queue as that clock advances."""

    def __init__(self):
        self.now = 0.0
        self._done_at = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def launch(self, seconds):
        self._done_at = max(self.now, self._done_at) + seconds

    def synchronize(self, *_):
        self.now = max(self.now, self._done_at)


@pytest.fixture
def device(monkeypatch):
    """Replace the clock, `time.sleep` and CUDA's `synchronize` with those of a FakeDevice."""
    device = FakeDevice()
    monkeypatch.setattr(time, "perf_counter", lambda: device.now)
    monkeypatch.setattr(time, "sleep", device.sleep)
    monkeypatch.setattr(torch.cuda, "synchronize", device.synchronize)
    return device


def timing_of(step, device_name="cpu"):
    """Return the StepTimer's timing of one call of `step`, for a model on this device."""
    progress = Progress()
    progress.devices = {device_name}
    timer = StepTimer(progress)
    loader = mock.Mock(timings=[])
    timer.fetch(loader, lambda: None)
    step()
    timer.finish_timing(loader)
    return loader.timings[0]


@pytest.mark.parametrize(("reads_the_loss", "overlap_seconds"), [(False, 0.04), (True, 0.0)])
def test_the_timer_sees_what_the_device_has_left_to_do(reads_the_loss, overlap_seconds, device):
    def step():
        device.sleep(0.005)
        device.launch(0.04)
        if reads_the_loss:
            device.synchronize()

    timing = timing_of(step, "cuda:0")
    assert timing.seconds == pytest.approx(0.045)
    assert timing.overlap_seconds == pytest.approx(overlap_seconds)


@pytest.mark.long
def test_the_timer_sees_torch_compile_at_each_new_shape():
    doubled = torch.compile(lambda values: 2 * values, backend="eager")
    timings = [timing_of(functools.partial(doubled, torch.ones(size))) for size in (4, 4, 5, 6)]
    assert [timing.compiled for timing in timings] == [True, False, True, False]


@pytest.mark.parametrize(("loading", "batch_seconds"), [(0.034, 0.045), (0.1, 0.105)])
def test_the_stand_in_for_a_device_overlaps_the_next_fetch(loading, batch_seconds, device):
    step = SimulatedStep(0.045, 0.0, overlap_seconds=0.04)
    step.take()
    began = device.now
    for _ in range(10):
        device.sleep(loading)
        step.await_the_device()
        step.take()
    assert device.now - began == pytest.approx(10 * batch_seconds)


def test_a_step_on_one_thread_works_for_its_share_of_the_time_and_sleeps_the_rest(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    idle = SimulatedStep(0.08, 0.0)
    half = SimulatedStep(0.08, 0.5)
    idle.take()
    half.take()
    assert slept == [0.08, 0.04]
    assert idle.cpu_seconds == 0
    assert half.cpu_seconds > 0.02


def test_a_step_on_several_threads_is_a_fixed_number_of_parallel_operations(monkeypatch):
    assert SimulatedStep.products_for(0.05, 1.0) == 0
    assert SimulatedStep.products_for(0.05, 3.0) >= 1

    threads = []
    usual = torch.get_num_threads()
    monkeypatch.setattr(torch, "mm", lambda *_, out: threads.append(torch.get_num_threads()))
    with contextlib.closing(SimulatedStep(0.05, 3.0, products=5)) as step:
        step.take()
    assert threads == [3] * 5
    assert torch.get_num_threads() == usual
