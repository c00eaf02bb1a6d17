"""Copies batches to a GPU or another device that pinned memory can speed up."""

from dataclasses import dataclass
from typing import Any

import torch

from loadertune.execution.trial_process.fields import fields_of


@dataclass
class Accelerator:
    kind: str

    def warm_up(self) -> None:
        """Creates the device's context, which real training has done before it loads anything."""
        self.copy(torch.zeros(1))
        self.synchronize()

    def copy(self, batch: Any) -> None:
        for _, value in fields_of(batch, longest=float("inf")):
            if isinstance(value, torch.Tensor):
                value.to(self.kind, non_blocking=True)

    def synchronize(self) -> None:
        getattr(torch, self.kind).synchronize()


def find_accelerator() -> Accelerator | None:
    """MPS is left out: torch ignores pin_memory there."""
    if torch.cuda.is_available():
        return Accelerator("cuda")
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
        if device is not None and device.type != "mps":
            return Accelerator(device.type)
    return None
