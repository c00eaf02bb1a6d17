"""Imitates MPS, with these rules from aten/src/ATen/mps/EmptyTensor.cpp and native/mps/operations/Copy.mm.

- It has no float64, complex128, float8 or quantized tensors, and no layout but the strided one.
- A non-blocking copy wraps the host's pages and reads them later, as they are by then. It does not keep the
  tensor alive. Here "later" is the next synchronisation, or the next use of a tensor on the device.
- There is one device, and `synchronize()` takes no argument.
- The DataLoader ignores `pin_memory`, with its own warning.
"""

import ctypes
import mmap
import sys

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from imitated_devices.device import Device

NO_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. Please use"
    " float32 instead."
)
_REFUSED_TYPES = {
    torch.complex128: "ComplexDouble",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
}
_PLACE = torch.device("mps", 0)
_MREMAP_MAYMOVE = 1


class Mps(Device):
    """An imitation of Apple's GPU, as torch's MPS backend presents it."""

    kind = "mps"

    def patch_torch(self):
        """Replaces the functions of `torch.mps` and `torch.accelerator` with imitations."""
        self.patch_existing(torch.backends.mps, is_available=lambda: True, is_built=lambda: True)
        self.patch_existing(
            torch.mps,
            is_available=lambda: True,
            device_count=lambda: 1,
            synchronize=self.synchronize,
            get_rng_state=lambda device="mps": torch.zeros(16, dtype=torch.uint8),
            set_rng_state=lambda state, device="mps": None,
            empty_cache=lambda: None,
        )
        self.patch_accelerator(
            is_available=lambda: True,
            device_count=lambda: 1,
            current_device_index=lambda: 0,
            synchronize=lambda device=None: self.synchronize(),
        )

    def place_of(self, device):
        """Returns mps:0, which is the only MPS device."""
        return _PLACE

    def use(self, place):
        self.make_context(place)

    def synchronize(self):
        self.log(f"synchronize {_PLACE}")
        self.wait(_PLACE)

    def admit(self, tensor, size):
        """Raises torch's error if MPS cannot hold this kind of tensor, or has no room for `size` bytes."""
        if tensor.is_quantized:
            raise _no_kernel("aten::empty_quantized", "QuantizedMPS")
        if tensor.is_nested and tensor.layout == torch.strided:
            raise _no_kernel("aten::_to_copy", "NestedTensorMPS")
        if tensor.layout != torch.strided and not tensor.is_nested:
            raise _no_kernel("aten::empty.memory_format", "SparseMPS")
        if tensor.dtype == torch.float64:
            raise TypeError(NO_FLOAT64)
        if tensor.dtype in _REFUSED_TYPES:
            name = _REFUSED_TYPES[tensor.dtype]
            raise TypeError(
                f"Trying to convert {name} to the MPS backend but it does not have support for that dtype."
            )
        if not self.has_room_for(size):
            raise RuntimeError(
                "MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes, max allowed:"
                f" 0 bytes). Tried to allocate {size} bytes on private pool."
            )

    def pin(self, tensor):
        """Raises the error that torch gives for an attempt to pin memory for MPS."""
        raise RuntimeError(
            'Attempted to set the storage of a tensor on device "cpu" to a storage on different device'
            ' "mps:0".  This is no longer allowed; the devices must match.'
        )

    def late_reader(self, source):
        """Returns a function that gives the values which the source's memory holds when it is called.

        The function does not keep the source alive, just as a non-blocking copy to MPS does not. Shared
        memory stays readable through a second mapping. Freed heap memory gives its old values, or garbage.
        """
        address = source.data_ptr()
        size = source.nbytes
        dtype = source.dtype
        shape = source.shape

        def values_at(address):
            content = bytearray(ctypes.string_at(address, size))
            return torch.frombuffer(content, dtype=dtype).view(shape)

        second_mapping = SecondMapping.of(address, size)
        if second_mapping:
            return lambda: values_at(second_mapping.address)

        storage = StorageWeakRef(source.untyped_storage())
        once_freed = values_at(address)
        if self.variables.get("DEVICE_FREED_HEAP") == "garbage":
            once_freed.view(-1).view(torch.uint8).fill_(0x55)

        def read_the_heap():
            if storage.expired():
                return once_freed
            return values_at(address)

        return read_the_heap


def _no_kernel(operator, backend):
    """Returns the error that torch raises when a backend does not implement an operator."""
    return NotImplementedError(f"Could not run '{operator}' with arguments from the '{backend}' backend.")


class SecondMapping:
    """Keeps shared pages readable after their owner has unmapped them, as Metal is assumed to."""

    def __init__(self, libc, start, length, offset):
        self._unmap = lambda: libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(length))
        self.address = start + offset

    @classmethod
    def of(cls, address, size):
        """Maps the shared memory at this address a second time. Returns None for private memory or off Linux.

        Linux's `mremap` makes such a mapping when it is given an old size of 0.
        """
        if sys.platform != "linux":
            return None
        libc = ctypes.CDLL(None)
        libc.mremap.restype = ctypes.c_ssize_t
        libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
        offset = address % mmap.PAGESIZE
        start = libc.mremap(address - offset, 0, offset + size, _MREMAP_MAYMOVE)
        if start == -1:
            return None
        return cls(libc, start, offset + size, offset)

    def __del__(self):
        self._unmap()
