"""The devices that a script's model is on. Their work is asynchronous, so a step ends only once awaited."""

import gc
import time
from collections.abc import Iterable
from typing import Any

import torch

from loadertune.errors import DeviceBusy
from loadertune.trial.timing.accelerator import accelerator_among
from loadertune.trial.timing.consumer import consume


def devices_of(learner: Any) -> set[str]:
    """Of an optimizer's parameters, or of the tensors that a backward pass starts from."""
    if hasattr(learner, "param_groups"):
        learner = [tensor for group in learner.param_groups for tensor in group["params"]]
    tensors = learner if isinstance(learner, list | tuple) else [learner]
    return set(map(str, {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}))


def devices_in_use() -> set[str]:
    """Returns the devices of all live tensors, for a script that shows its model to no optimizer."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return ({"cpu"} | devices_of(tensors)) - {"meta"}


def await_devices(devices: Iterable[str]) -> float:
    """Returns the seconds of work that the devices had left."""
    seconds = 0.0
    for device in map(torch.device, set(devices) - {"cpu"}):
        synchronize = getattr(getattr(torch, device.type, None), "synchronize", None)
        if synchronize is None:
            continue
        began = time.perf_counter()
        if device.type == "mps":
            synchronize()
        else:
            synchronize(device)
        seconds += time.perf_counter() - began
    return seconds


def copy_seconds(batch: Any, devices: set[str]) -> float:
    """A real step holds this copy, which trials make themselves."""
    accelerator = accelerator_among(devices)
    if accelerator is None:
        return 0.0
    await_devices(devices)
    try:
        # The first copy also pays for the device's context and buffers, which a step does not.
        consume(batch, accelerator)
        began = time.perf_counter()
        consume(batch, accelerator)
    except DeviceBusy:
        # The model has left no room for another batch. The first trial finds that too, and says so.
        return 0.0
    return time.perf_counter() - began
