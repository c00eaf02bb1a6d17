"""pin_memory: the logic at the seam everywhere, and the real thing where there is a GPU."""

import time

import pytest
import torch
from helpers import live

from loadertune.execution.trial_process.accelerator import Accelerator
from loadertune.execution.trial_process.building import build_target
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.execution.trial_process.timing import KeptWorkers, TrialRun
from loadertune.model.messages import Build, Measure, TrialLength
from loadertune.model.options import Options
from loadertune.model.target import parse_target
from loadertune.results import Settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class SlowDevice(Accelerator):
    def __init__(self):
        self.calls = []

    def warm_up(self):
        self.calls.append("warm up")

    def copy(self, batch):
        self.calls.append("copy")

    def synchronize(self):
        self.calls.append("synchronize")
        time.sleep(0.02)


def test_every_batch_is_copied_and_awaited_inside_the_clock():
    built = build_target(Build(Options(parse_target("workloads:Tiny(64)")), can_pin=False), 0.0)
    built.accelerator = SlowDevice()
    request = Measure(Settings(), "", TrialLength(1, 1, 1), None, 2, 0, replay=False, stall_known=False)
    trial = TrialRun(built, request, lambda heartbeat: None, KeptWorkers()).run(LoaderFactory(built.loader))
    assert built.accelerator.calls == ["warm up", *["copy", "synchronize"] * 2]
    assert trial.epochs[0].seconds >= 0.04


def test_tensors_are_found_wherever_a_batch_holds_them(monkeypatch):
    class Custom:
        def __init__(self):
            self.parts = {"a": [torch.ones(1)] * 100, "b": (torch.ones(2), "text")}

    copied = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: copied.append(device))
    Accelerator("cuda").copy(Custom())
    assert copied == ["cuda"] * 101


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_and_pageable_trials_run_on_a_real_gpu(workers):
    with live("workloads:Frames(16)", batch_size=4) as run:
        assert run.runner.space.can_pin
        for pinned in (False, True):
            assert run.measure(
                Settings(workers, run.runner.space.contexts[0], pin_memory=pinned), "search"
            ).ok


@needs_gpu
def test_a_tuning_on_a_real_gpu_searches_pinning():
    from loadertune import tune

    result = tune("workloads:Frames(64)", batch_size=4, epochs=3)
    assert {trial.settings.pin_memory for trial in result.trials if trial.ok} == {False, True}
