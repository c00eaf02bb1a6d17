"""The devices that a script's model is on. Their work is asynchronous, so a step ends only once awaited."""

import time
from collections.abc import Iterable
from typing import Any

import torch

from loadertune.trial.timing.accelerator import find_accelerator
from loadertune.trial.timing.consumer import consume


def devices_of(learner: Any) -> set[str]:
    """Of an optimizer's parameters, or of the tensors that a backward pass starts from."""
    if hasattr(learner, "param_groups"):
        learner = [tensor for group in learner.param_groups for tensor in group["params"]]
    tensors = learner if isinstance(learner, list | tuple) else [learner]
    return set(map(str, {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}))


def await_devices(devices: Iterable[str]) -> None:
    for device in map(torch.device, set(devices) - {"cpu"}):
        if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
            synchronize(*(() if device.type == "mps" else (device,)))


def copy_seconds(batch: Any, devices: set[str]) -> float:
    """A real step holds this copy, which trials make themselves."""
    accelerator = find_accelerator(min(devices - {"cpu"}, default="cpu"))
    if accelerator is None:
        return 0.0
    await_devices(devices)
    began = time.perf_counter()
    consume(batch, accelerator)
    return time.perf_counter() - began
