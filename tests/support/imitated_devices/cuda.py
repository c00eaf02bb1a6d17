"""CUDA's rules, from torch/cuda/__init__.py and torch/csrc/cuda/Module.cpp.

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
    kind = getattr(torch, "AcceleratorError", RuntimeError)
    return kind(f"CUDA error: {text}{_ADVICE}")


class Cuda(Device):
    kind = "cuda"

    def __init__(self, variables):
        super().__init__(variables)
        self._thread = threading.local()
        self._first_user = None
        self._is_initialized = False
        self._lock = None

    def patch_torch(self):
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
            device=self.selecting(),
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
        self._first_user = self._first_user or os.getpid()
        return True

    def is_in_bad_fork(self):
        return self._first_user not in (None, os.getpid())

    def is_initialized(self):
        return self._is_initialized and not self.is_in_bad_fork()

    def initialize(self):
        if self.is_in_bad_fork():
            raise RuntimeError(BAD_FORK)
        self._first_user = os.getpid()
        self._is_initialized = True

    def current_device(self):
        self.initialize()
        return getattr(self._thread, "index", 0)

    def place_of(self, device):
        if isinstance(device, int):
            return torch.device("cuda", device)
        device = torch.device(device or "cuda")
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        if device.index is None:
            return torch.device("cuda", self.current_device())
        return device

    def use(self, place):
        self.initialize()
        if place.index >= self.device_count():
            raise _error("invalid device ordinal")
        if str(place.index) in self.variables.get("DEVICE_FULL", "").split(","):
            raise _error("out of memory")
        self._take_the_lock()
        self.make_context(place)

    def _take_the_lock(self):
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
        if not isinstance(device, int) and torch.device(device).index is None:
            raise ValueError(
                f"Expected a torch.device with a specified index or an integer, but got:{device}"
            )
        place = self.place_of(device)
        self.use(place)
        self._thread.index = place.index

    def selecting(self):
        """Returns a class, since torch's own code passes `torch.cuda.device` to isinstance."""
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
        place = self.place_of(device)
        self.use(place)
        self.log(f"synchronize {place}")
        self.wait(place)

    def admit(self, tensor, size):
        if not self.has_room_for(size):
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")

    def pin(self, tensor):
        self.use(self.place_of(None))
        self.log(f"pin {tensor.nbytes}")
        tensor.imitates_pinned = True
        return tensor

    def late_reader(self, source):
        if getattr(source, "imitates_pinned", False):
            return lambda: source
        return None
