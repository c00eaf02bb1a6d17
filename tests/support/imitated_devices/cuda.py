"""Imitates CUDA, with these rules from torch/cuda/__init__.py and torch/csrc/cuda/Module.cpp.

- Each thread has a current device, which is 0 until it is set.
- Any use of a device, even `set_device` or `synchronize`, makes a context there, which can be refused.
- Once a process has used CUDA, or only asked `is_available()`, its forked children cannot.
- A copy from pageable memory is staged before the call returns. One from pinned memory is read late, and
  torch's allocator keeps that memory until then.
"""

import contextlib
import os
import threading
import types

import torch

from imitated_devices.device import Device

BAD_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the"
    " 'spawn' start method"
)
_ADVICE = "\nCUDA kernel errors might be asynchronously reported at some other API call."


def _error(text):
    """Returns the exception that this version of torch raises for a CUDA error with this text."""
    kind = getattr(torch, "AcceleratorError", RuntimeError)
    return kind(f"CUDA error: {text}{_ADVICE}")


class Cuda(Device):
    """Imitated CUDA devices. Most methods replace the function of the same name in `torch.cuda`."""

    kind = "cuda"

    def __init__(self, variables):
        super().__init__(variables)
        self._thread = threading.local()
        self._first_user = None  # This is the id of the process that first touched CUDA.
        self._is_initialized = False
        self._lock = None

    def patch_torch(self):
        """Replaces the functions of `torch.cuda` and `torch.accelerator` with imitations."""
        stream = types.SimpleNamespace(is_capturing=lambda: False, synchronize=self.synchronize)
        self.patch_existing(torch.backends.cuda, is_built=lambda: True)
        self.patch_existing(
            torch.cuda,
            is_available=self.is_available,
            is_initialized=self.is_initialized,
            _is_in_bad_fork=self.is_in_bad_fork,
            init=self.initialize,
            device_count=self.device_count,
            current_device=self.current_device,
            set_device=self.set_device,
            device=self.device_context_class(),
            synchronize=self.synchronize,
            is_current_stream_capturing=lambda: False,
            get_device_name=lambda device=None: "Imitated GPU",
            manual_seed=lambda seed: None,
            manual_seed_all=lambda seed: None,
            get_rng_state=lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
            set_rng_state=lambda state, device="cuda": None,
            empty_cache=lambda: None,
        )
        self.patch_existing(torch._C, _host_emptyCache=lambda: None)
        self.patch_accelerator(
            is_available=self.is_available,
            device_count=self.device_count,
            current_device_index=self.current_device,
            set_device_index=self.set_device,
            synchronize=self.synchronize,
            current_stream=lambda device=None: stream,
        )

    def device_count(self):
        return int(self.number("DEVICE_COUNT", 4))

    def is_available(self):
        """Returns True. As with real CUDA, merely asking keeps forked children from using the device."""
        if self._first_user is None:
            self._first_user = os.getpid()
        return True

    def is_in_bad_fork(self):
        """Returns True if this process was forked from one that had already touched CUDA."""
        return self._first_user not in (None, os.getpid())

    def is_initialized(self):
        return self._is_initialized and not self.is_in_bad_fork()

    def initialize(self):
        """Marks CUDA as in use in this process, or raises if a parent used it before the fork."""
        if self.is_in_bad_fork():
            raise RuntimeError(BAD_FORK)
        self._first_user = os.getpid()
        self._is_initialized = True

    def current_device(self):
        self.initialize()
        return getattr(self._thread, "index", 0)

    def place_of(self, device):
        """Returns the torch.device, with an index, for a number, a name such as "cuda", or None."""
        if isinstance(device, int):
            return torch.device("cuda", device)
        device = torch.device(device or "cuda")
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        if device.index is None:
            return torch.device("cuda", self.current_device())
        return device

    def use(self, place):
        """Makes a context on the device, or raises CUDA's error if the device is missing, full or taken."""
        self.initialize()
        if place.index >= self.device_count():
            raise _error("invalid device ordinal")
        full_devices = self.variables.get("DEVICE_FULL", "").split(",")
        if str(place.index) in full_devices:
            raise _error("out of memory")
        self._take_the_lock()
        self.make_context(place)

    def _take_the_lock(self):
        """Imitates exclusive-process mode. Locks the DEVICE_LOCK file, or raises if another process has."""
        if "DEVICE_LOCK" not in self.variables or self._lock is not None:
            return
        import fcntl

        lock = os.open(self.variables["DEVICE_LOCK"], os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            raise _error("CUDA-capable device(s) is/are busy or unavailable") from None
        self._lock = lock

    def set_device(self, device):
        """Makes this the thread's current device, which also makes a context on it."""
        if not isinstance(device, int) and torch.device(device).index is None:
            raise ValueError(
                f"Expected a torch.device with a specified index or an integer, but got:{device}"
            )
        place = self.place_of(device)
        self.use(place)
        self._thread.index = place.index

    def device_context_class(self):
        """Returns the replacement for the context manager `torch.cuda.device`.

        It must be a class, because torch's own code passes it to isinstance.
        """
        cuda = self

        class Selection(contextlib.AbstractContextManager):
            def __init__(self, device):
                self.idx = cuda.place_of(device).index

            def __enter__(self):
                self._before = cuda.current_device()
                cuda.set_device(self.idx)

            def __exit__(self, *error):
                cuda._thread.index = self._before

        return Selection

    def synchronize(self, device=None):
        """Logs the call, and waits for the work that is queued on the device."""
        place = self.place_of(device)
        self.use(place)
        self.log(f"synchronize {place}")
        self.wait(place)

    def admit(self, tensor, size):
        """Raises CUDA's out-of-memory error if a tensor of `size` bytes does not fit on the device."""
        if not self.has_room_for(size):
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")

    def pin(self, tensor):
        """Marks the tensor as pinned and returns it.

        As in torch, this makes a context on the current device.
        """
        self.use(self.place_of(None))
        self.log(f"pin {tensor.nbytes}")
        tensor.imitates_pinned = True
        return tensor

    def late_reader(self, source):
        """Returns a function that reads the source of a non-blocking copy later, if the source is pinned.

        Returns None for pageable memory, which CUDA copies before the call returns.
        """
        if getattr(source, "imitates_pinned", False):
            return lambda: source
        return None
