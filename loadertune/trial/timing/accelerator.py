"""The device that batches are copied to, if it is not the CPU.

A trial copies every tensor of a batch, though a script moves only those that it needs, and may convert them
first. So nothing that a batch holds may make the copy fail: a tensor that the device refuses stays on the
host. Every call names its device, since one that does not would make a context on the current device, which
may be someone else's.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.results import BatchShape, Settings
from loadertune.trial import internals


@dataclass
class Accelerator:
    device: torch.device
    # True if pinning memory would make a context on a device that training does not use.
    would_pin_elsewhere: bool = False
    # A refusal is slow and is on the trial's clock, so each kind of tensor is offered only until it gets one.
    _refused_kinds: set[tuple[object, ...]] = field(default_factory=set)

    @property
    def can_pin(self) -> bool:
        return not self._is_mps and not self.would_pin_elsewhere

    @property
    def _is_mps(self) -> bool:
        """Apple's GPU is the only one of its kind in a machine, and torch ignores `pin_memory` there."""
        return self.device.type == "mps"

    @property
    def _backend(self) -> Any:
        return getattr(torch, self.device.type)

    def is_current(self) -> bool:
        if self._is_mps or self.device.index is None:
            return True
        return bool(self._backend.current_device() == self.device.index)

    def make_current(self) -> None:
        """The pin thread uses the current device, and so does code that says only "cuda"."""
        if not self._is_mps and self.device.index is not None:
            with self._naming_refusals():
                self._backend.set_device(self.device.index)

    def claim(self) -> None:
        """Creates the device's context, which real training has done before it loads anything."""
        with self._naming_refusals():
            self._send(torch.zeros(1, dtype=torch.float32, device="cpu"))
            self._await_copies()

    def copy(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns once they have arrived, with those that the device refused."""
        refused = []
        with self._naming_refusals():
            for tensor in tensors:
                if tensor.is_cpu and not self._try_to_send(tensor):
                    refused.append(tensor)
            self._await_copies()
        return refused

    def _try_to_send(self, tensor: torch.Tensor) -> bool:
        kind = (type(tensor), tensor.dtype, tensor.layout, tensor.is_nested)
        if kind in self._refused_kinds:
            return False
        try:
            self._send(tensor)
        except (TypeError, RuntimeError) as error:
            if self._why_busy(error):
                raise
            self._refused_kinds.add(kind)
            return False
        return True

    def _send(self, tensor: torch.Tensor) -> None:
        if not self._is_mps:
            tensor.to(self.device, non_blocking=True)
            return
        if tensor.dtype == torch.float64:
            tensor = tensor.float()  # MPS has no float64, so a script must do the same.
        # A non-blocking copy would read the tensor after it has been freed, and would need a wait that
        # holds the GIL, which Metal's own thread may want.
        tensor.to(self.device)

    def _await_copies(self) -> None:
        if not self._is_mps:
            self._backend.synchronize(self.device)

    def _why_busy(self, error: Exception) -> str | None:
        first_line = str(error).partition("\n")[0]
        said = first_line.partition(". ")[0]
        if "out of memory" in said:
            return f"{self.device} is full ({said})"
        if "busy or unavailable" in said:
            return f"{self.device} is held by another process alone ({said})"
        return None

    @contextlib.contextmanager
    def _naming_refusals(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            why = self._why_busy(error)
            if why:
                raise DeviceBusy(why) from None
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
    if name is None:
        return None
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return None
    count = device_count(kind)
    if int(number or 0) >= count:
        has = {0: f"no {kind} device", 1: f"only {kind}:0"}.get(count, f"{kind}:0 to {kind}:{count - 1}")
        usable = " or ".join(filter(None, (_usual_kind(), "cpu")))
        raise LoadertuneError(f"--device {name}: torch finds {has} here. Name another, such as {usable}.")
    if not number and local_rank is not None:
        return Accelerator(torch.device(kind, local_rank % count))
    return Accelerator(torch.device(name))


def accelerator_among(names: Iterable[str]) -> Accelerator | None:
    """Returns the first of a model's devices that we can copy to and wait for, which XLA's is not."""
    for name in sorted(names):
        device = torch.device(name)
        backend = getattr(torch, device.type, None)
        if device.type != "cpu" and hasattr(backend, "synchronize"):
            return Accelerator(device)
    return None


def device_count(kind: str) -> int:
    backend: Any = getattr(torch, kind, None)
    if hasattr(backend, "device_count"):
        return int(backend.device_count())
    # torch.mps cannot count in torch 2.2.
    return int(kind == _usual_kind())


def _usual_kind() -> str | None:
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return None
