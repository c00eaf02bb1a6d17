"""How a script's training step is timed, and how much of it is work."""

import contextlib
import time

import pytest
import torch

from loadertune.script.inside import devices, steps
from loadertune.trial.timing.step import SimulatedStep


def test_the_models_own_device_is_awaited_mps_too(monkeypatch):
    awaited = []
    for kind in ("cuda", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "synchronize", lambda *device: awaited.append(device))
    optimizer = torch.optim.SGD([torch.ones(1, device="meta"), torch.ones(1)], lr=1)
    devices.await_devices(["cpu", "cuda:3", "mps:0"])
    assert (devices.devices_of(optimizer), set(awaited)) == ({"meta", "cpu"}, {(), (torch.device("cuda:3"),)})


def test_a_cycle_ends_with_the_optimizer_that_steps_least():
    critic, both = steps.Gap(0.01, 0, frozenset({1})), steps.Gap(0.11, 0, frozenset({1, 2}))
    assert steps.step_of([*[critic] * 4, both] * 4)[0] == pytest.approx(0.03)


def test_whole_optimizer_cycles_are_averaged_after_a_warm_up():
    def cycle(seconds):
        return [*[steps.Gap(0, 0)] * 3, steps.Gap(seconds, 2 * seconds, frozenset({1}))]

    gaps = [*cycle(5.0), *cycle(0.4), *cycle(0.4)]
    assert not steps.is_enough(gaps)
    gaps += [*cycle(3.0), steps.Gap(0, 0)]  # this one saved a checkpoint
    assert (steps.is_enough(gaps), steps.step_of(gaps)) == (True, (0.1, 2.0, 12))


def test_a_step_on_one_thread_works_for_its_share_of_the_time_and_sleeps_the_rest(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    idle, half = SimulatedStep(0.08, 0.0), SimulatedStep(0.08, 0.5)
    idle.take(), half.take()
    assert (slept, idle.cpu_seconds, half.cpu_seconds > 0.02) == ([0.08, 0.04], 0, True)


def test_a_step_on_several_threads_is_a_fixed_number_of_parallel_operations(monkeypatch):
    threads, usual = [], torch.get_num_threads()
    assert (SimulatedStep.products_for(0.05, 1.0), SimulatedStep.products_for(0.05, 3.0) >= 1) == (0, True)
    monkeypatch.setattr(torch, "mm", lambda *_, out: threads.append(torch.get_num_threads()))
    with contextlib.closing(SimulatedStep(0.05, 3.0, products=5)) as step:
        step.take()
    assert (threads, torch.get_num_threads()) == ([3] * 5, usual)
