"""Finds the devices that hold a script's model, and waits for them.

A GPU works asynchronously, so a step's time is only complete once we have synchronized with the device.
"""

import gc
import time
from collections.abc import Iterable
from typing import Any

import torch

from loadertune.errors import DeviceBusy
from loadertune.trial.timing.accelerator import accelerator_among
from loadertune.trial.timing.consumer import consume


def devices_of(optimizer_or_loss: Any) -> set[str]:
    """Return the devices of an optimizer's parameters, of a tensor, or of a list of tensors."""
    if hasattr(optimizer_or_loss, "param_groups"):
        tensors = []
        for group in optimizer_or_loss.param_groups:
            tensors.extend(group["params"])
    elif isinstance(optimizer_or_loss, list | tuple):
        tensors = list(optimizer_or_loss)
    else:
        tensors = [optimizer_or_loss]
    devices = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    return {str(device) for device in devices}


def devices_in_use() -> set[str]:
    """Return the devices of all live tensors. This finds the model of a script that has no optimizer."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return ({"cpu"} | devices_of(tensors)) - {"meta"}


def await_devices(devices: Iterable[str]) -> float:
    """Wait until these devices have finished their queued work, and return the seconds spent waiting."""
    seconds = 0.0
    for name in set(devices) - {"cpu"}:
        device = torch.device(name)
        backend = getattr(torch, device.type, None)
        synchronize = getattr(backend, "synchronize", None)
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
    """Return the seconds that copying a batch to the accelerator takes, or 0 if there is no accelerator.

    The script's measured step includes this copy. Our timed trials make the copy themselves, so the caller
    subtracts it from the step that they simulate.
    """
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
