"""The device that batches are copied to, if it is not the CPU."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.results import BatchShape, Settings
from loadertune.trial import internals


@dataclass
class Accelerator:
    device: torch.device

    @property
    def can_pin(self) -> bool:
        return self.device.type != "mps"  # torch ignores pin_memory there

    @property
    def _backend(self) -> Any:
        return getattr(torch, self.device.type)

    def claim(self) -> None:
        """Creates the device's context, which real training has done before it loads anything."""
        with self._naming_refusals():
            if self.device.index is not None and self.can_pin:
                self._backend.set_device(self.device.index)  # the pin thread uses the current one
        self.copy([torch.zeros(1, device="cpu")])

    def copy(self, tensors: Iterable[torch.Tensor]) -> None:
        """Returns once they have arrived."""
        with self._naming_refusals():
            for tensor in tensors:
                tensor.to(self.device, non_blocking=True)
            self._backend.synchronize()

    @contextlib.contextmanager
    def _naming_refusals(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            said = str(error).partition("\n")[0].partition(". ")[0]
            if "out of memory" in said:
                raise DeviceBusy(f"{self.device} is full ({said})") from None
            if "busy or unavailable" in said:
                raise DeviceBusy(f"{self.device} is held by another process alone ({said})") from None
            raise

    @contextlib.contextmanager
    def warm_pinned_memory(self, settings: Settings, batch: BatchShape) -> Iterator[None]:
        """Page-locking a queue's worth of batches is dear, and a run pays for it only once."""
        large = batch.tensors - batch.small_tensors
        if settings.pin_memory and large:
            blocks = large * (settings.num_workers * settings.prefetch_factor + 2)
            size = batch.shared_bytes // large
            [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(blocks)]
        try:
            yield
        finally:
            if settings.pin_memory:
                internals.free_pinned_memory()  # or it would count against later trials


def find_accelerator(name: str | None = None, local_rank: int | None = None) -> Accelerator | None:
    """The one of that name, or else the current one. Ranks take one each."""
    name = name or _usual_kind()
    if name in (None, "cpu"):
        return None
    kind, _, number = str(name).partition(":")
    backend: Any = getattr(torch, kind, None)
    count = backend.device_count() if hasattr(backend, "device_count") else int(kind == _usual_kind())
    if int(number or 0) >= count:
        has = {0: f"no {kind} device", 1: f"only {kind}:0"}.get(count, f"{kind}:0 to {kind}:{count - 1}")
        usable = " or ".join(filter(None, (_usual_kind(), "cpu")))
        raise LoadertuneError(f"--device {name}: torch finds {has} here. Name another, such as {usable}.")
    if not number and local_rank is not None:
        return Accelerator(torch.device(kind, local_rank % count))
    return Accelerator(torch.device(str(name)))


def _usual_kind() -> str | None:
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
