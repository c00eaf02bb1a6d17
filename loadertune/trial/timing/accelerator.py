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
    """A GPU or a similar device, to which trials copy each batch as training would."""

    device: torch.device
    # True if pinning memory would make a context on a device that training does not use.
    would_pin_elsewhere: bool = False
    # The device has refused tensors of these kinds. They are not offered again, since a refusal is slow.
    _refused_kinds: set[tuple[object, ...]] = field(default_factory=set)

    @property
    def can_pin(self) -> bool:
        """True if trials may try `pin_memory` with this device."""
        return not self._is_mps and not self.would_pin_elsewhere

    @property
    def _is_mps(self) -> bool:
        """True for Apple's GPU. A machine has only one, and torch ignores `pin_memory` for it."""
        return self.device.type == "mps"

    @property
    def _backend(self) -> Any:
        """The torch module for this kind of device, such as `torch.cuda`."""
        return getattr(torch, self.device.type)

    def is_current(self) -> bool:
        """Returns True if this is the device that torch uses when code names no device number."""
        if self._is_mps or self.device.index is None:
            return True
        return bool(self._backend.current_device() == self.device.index)

    def make_current(self) -> None:
        """Makes this the current device, which the pin thread and code that says only "cuda" use."""
        if not self._is_mps and self.device.index is not None:
            with self._raising_device_busy():
                self._backend.set_device(self.device.index)

    def claim(self) -> None:
        """Creates the device's context, such as CUDA's, as real training does before it loads anything."""
        with self._raising_device_busy():
            self._send(torch.zeros(1, dtype=torch.float32, device="cpu"))
            self._await_copies()

    def copy(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Copies the CPU tensors to the device and waits for them. Returns those that the device refused."""
        refused = []
        with self._raising_device_busy():
            for tensor in tensors:
                if tensor.is_cpu and not self._try_to_send(tensor):
                    refused.append(tensor)
            self._await_copies()
        return refused

    def _try_to_send(self, tensor: torch.Tensor) -> bool:
        """Starts to copy a tensor. Returns False if the device cannot hold its dtype or its layout."""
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
        """Starts to copy a tensor to the device, as a training script would. The copy is thrown away."""
        if not self._is_mps:
            tensor.to(self.device, non_blocking=True)
            return
        if tensor.dtype == torch.float64:
            tensor = tensor.float()  # MPS has no float64, so a script must do the same.
        # A non-blocking copy would read the tensor after it has been freed, and would need a wait that
        # holds the GIL, which Metal's own thread may want.
        tensor.to(self.device)

    def _await_copies(self) -> None:
        """Waits until all copies have arrived. Copies to MPS block, so they need no wait."""
        if not self._is_mps:
            self._backend.synchronize(self.device)

    def _why_busy(self, error: Exception) -> str | None:
        """Returns a message if the error says that the device is full or taken, and otherwise None."""
        first_line, _, _ = str(error).partition("\n")
        first_sentence, _, _ = first_line.partition(". ")
        if "out of memory" in first_sentence:
            return f"{self.device} is full ({first_sentence})"
        if "busy or unavailable" in first_sentence:
            return f"{self.device} is held by another process alone ({first_sentence})"
        return None

    @contextlib.contextmanager
    def _raising_device_busy(self) -> Iterator[None]:
        """Turns torch's error for a device that is full or taken into `DeviceBusy`, within the block."""
        try:
            yield
        except RuntimeError as error:
            why = self._why_busy(error)
            if why:
                raise DeviceBusy(why) from None
            raise

    @contextlib.contextmanager
    def warm_pinned_memory(self, settings: Settings, batch: BatchShape) -> Iterator[None]:
        """Fills torch's cache of pinned memory before a trial, and empties it afterwards.

        Pinning the memory for a full queue of batches is slow. A real run pays for that only once, so a short
        trial must not be charged for it.
        """
        large_tensors = batch.tensors - batch.small_tensors
        if settings.pin_memory and large_tensors:
            # Besides the prefetched batches, one is being pinned and one is in use.
            batches = settings.num_workers * settings.prefetch_factor + 2
            _fill_pinned_cache(
                blocks=large_tensors * batches, block_bytes=batch.shared_bytes // large_tensors
            )
        try:
            yield
        finally:
            if settings.pin_memory:
                internals.free_pinned_memory()  # Otherwise it would count as memory of later trials.


def _fill_pinned_cache(blocks: int, block_bytes: int) -> None:
    """Allocates these blocks of pinned memory together and frees them, which leaves them in torch's cache."""
    held = []
    for _ in range(blocks):
        held.append(torch.empty(block_bytes, dtype=torch.uint8, device="cpu", pin_memory=True))


def find_accelerator(name: str | None = None, local_rank: int | None = None) -> Accelerator | None:
    """Returns the device of this name, or the machine's usual one. It returns None for the CPU.

    If the name has no number, as "cuda" has none, each rank on a node gets its own device.
    """
    name = name or _usual_kind()
    if name is None:
        return None
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return None
    count = device_count(kind)
    if int(number or 0) >= count:
        raise _no_such_device_error(name, kind, count)
    if not number and local_rank is not None:
        return Accelerator(torch.device(kind, local_rank % count))
    return Accelerator(torch.device(name))


def _no_such_device_error(name: str, kind: str, count: int) -> LoadertuneError:
    """Returns the error for a `--device` that does not exist. The machine has `count` of that kind."""
    if count == 0:
        present = f"no {kind} device"
    elif count == 1:
        present = f"only {kind}:0"
    else:
        present = f"{kind}:0 to {kind}:{count - 1}"
    usable = "cpu"
    usual_kind = _usual_kind()
    if usual_kind:
        usable = f"{usual_kind} or cpu"
    return LoadertuneError(f"--device {name}: torch finds {present} here. Name another, such as {usable}.")


def accelerator_among(names: Iterable[str]) -> Accelerator | None:
    """Returns the first of a model's devices that we can copy to and wait for, or None.

    An XLA device, for one, cannot be waited for.
    """
    for name in sorted(names):
        device = torch.device(name)
        backend = getattr(torch, device.type, None)
        if device.type != "cpu" and hasattr(backend, "synchronize"):
            return Accelerator(device)
    return None


def device_count(kind: str) -> int:
    """Returns how many devices of a kind, such as "cuda", this machine has."""
    backend: Any = getattr(torch, kind, None)
    if hasattr(backend, "device_count"):
        return int(backend.device_count())
    # torch.mps cannot count in torch 2.2.
    return 1 if kind == _usual_kind() else 0


def _usual_kind() -> str | None:
    """Returns the kind of accelerator that this machine has, such as "cuda", or None if it has none."""
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # Torch has this from 2.6.
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return None
