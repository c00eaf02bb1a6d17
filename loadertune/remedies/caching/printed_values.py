import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# `pack` turns a value into bytes for the cache, and `unpack` turns them back.
# Unlike plain pickle, they keep the strides of arrays and tensors.
ALIGNMENT = 64
WIDEST_VIEW = 1 << 28  # A view may be spread over this many bytes.


def aligned_bytes(size: int) -> Any:
    """Returns an uninitialised uint8 array that starts on a cache line."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


class Placeholder:
    """Marks a gap in a packed value, which `unpack` fills from `_recipe`."""

    _recipe: Any = ()


def axes_by_stride(strides: tuple[int, ...]) -> list[int]:
    """Returns an array's axes in memory order, the outermost one first."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def describe_array(array: Any) -> Any:
    """Returns the arguments from which `restore_array` rebuilds the array."""
    in_order = array.transpose(axes_by_stride(array.strides))
    is_dense = in_order.flags.c_contiguous
    before, after = extent_of(array.shape, array.strides)
    if not is_dense and before + after > WIDEST_VIEW:
        raise ValueError("It is a view of a very large array.")
    flat = np.ascontiguousarray(in_order).reshape(-1)
    values: Any = flat.view(np.uint8)
    layout = array.dtype, array.shape, array.strides
    return pickle.PickleBuffer(values), layout, is_dense, array.flags.writeable


def extent_of(shape: Any, strides: Any) -> tuple[int, int]:
    """Returns how many bytes a view reaches before and after its start."""
    before = 0
    after = 0
    for length, stride in zip(shape, strides, strict=True):
        before += max(0, -stride * (length - 1))
        after += max(0, stride * (length - 1))
    return before, after


def restore_array(
    values: Any,
    layout: Any,
    is_dense: bool,
    is_writeable: bool,
) -> Any:
    """Rebuilds an array from its bytes, with the strides that it had."""
    dtype, shape, strides = layout
    array: Any
    if is_dense:
        array = np.ndarray(shape, dtype, values, 0, strides)
    else:
        before, after = extent_of(shape, strides)
        memory = aligned_bytes(before + after + dtype.itemsize)
        array = np.ndarray(shape, dtype, memory, before, strides)
        in_order = array.transpose(axes_by_stride(strides))
        in_order[...] = np.frombuffer(values, dtype).reshape(in_order.shape)
    array.flags.writeable = is_writeable
    return array


class ExactPickler(pickle.Pickler):
    """Keeps the class, bytes, dtype and strides of arrays and tensors."""

    may_load_images = False

    def __init__(self, stream: Any, buffers: list[Any]) -> None:
        super().__init__(stream, 5, buffer_callback=buffers.append)
        self.described: dict[int, tuple[Any, Any]] = {}

    def persistent_id(self, thing: Any) -> Any:
        """Describes an array, tensor or placeholder. Pickle does the rest."""
        kind = type(thing)
        if issubclass(kind, Placeholder):
            return "placeholder", thing._recipe
        if kind is np.ndarray or issubclass(kind, torch.Tensor):
            if id(thing) not in self.described:
                self.described[id(thing)] = thing, self._describe(thing)
            return self.described[id(thing)][1]
        if kind.__module__.startswith("PIL."):
            self._check_image(thing)
        return None

    def _check_image(self, image: Any) -> None:
        """Raises ValueError for a PIL image that pickling would alter."""
        palette = getattr(image, "palette", None)
        if getattr(palette, "mode", "RGB") != "RGB":
            raise ValueError("Pickle would change this palette.")
        if getattr(image, "tile", None) and not self.may_load_images:
            raise ValueError("Once loaded, it would give another thumbnail.")

    def _describe(self, thing: Any) -> Any:
        """Describes an array or tensor. None leaves it to plain pickle."""
        kind = type(thing)
        if kind is np.ndarray:
            if thing.dtype.hasobject or thing.nbytes == 0:
                return None
            return "array", describe_array(thing)
        is_known = kind.__module__.startswith(("monai.", "torchvision."))
        if (kind is torch.Tensor or is_known) and thing.numel() > 0:
            # NumPy refuses some tensors, such as those of bfloat16.
            with contextlib.suppress(TypeError, RuntimeError):
                array = thing.as_subclass(torch.Tensor).numpy()
                return "tensor", describe_array(array), kind, vars(thing)
        return None


class ExactUnpickler(pickle.Unpickler):
    """Reads what ExactPickler wrote. `fill` makes each placeholder's value."""

    fill: Any = None

    def persistent_load(self, description: Any) -> Any:
        """Rebuilds the array, tensor or placeholder that was described."""
        form, content, *rest = description
        if form == "placeholder":
            return self.fill(content)
        array = restore_array(*content)
        if form == "array":
            return array
        kind, attributes = rest
        tensor = torch.from_numpy(array)
        if kind is not torch.Tensor:
            tensor = tensor.as_subclass(kind)
        vars(tensor).update(attributes)
        return tensor


def rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def offsets_of(sizes: list[int]) -> tuple[list[int], int]:
    """Returns where each part of a payload starts, and the payload's size."""
    starts = []
    end = 8 * (1 + len(sizes))  # The count and the sizes take 8 bytes each.
    for size in sizes:
        start = rounded_up(end, ALIGNMENT)
        starts.append(start)
        end = start + size
    return starts, rounded_up(end, 8)


def pack(value: Any, may_load_images: bool = False) -> Any:
    """Serialises a value into a uint8 array, which is called a payload.

    It holds the number of parts, their sizes, and then the parts themselves: a
    pickle, followed by the bytes of each array.
    """
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = ExactPickler(stream, buffers)
    pickler.may_load_images = may_load_images
    pickler.dump(value)
    parts = [stream.getbuffer()]
    for buffer in buffers:
        parts.append(buffer.raw())
    sizes = [len(part) for part in parts]
    starts, end = offsets_of(sizes)
    payload = aligned_bytes(end)
    payload.view("u8")[: 1 + len(sizes)] = len(sizes), *sizes
    filled = 8 * (1 + len(sizes))
    for start, part in zip(starts, parts, strict=True):
        payload[filled:start] = 0  # A gap must not leak what it held before.
        filled = start + len(part)
        payload.data[start:filled] = part
    payload[filled:] = 0
    return payload


def unpack(payload: Any, fill: Callable[[Any], Any] | None = None) -> Any:
    """Rebuilds a value from `pack`. Its arrays use the payload's memory."""
    numbers = payload.view("u8")
    count = int(numbers[0])
    sizes = numbers[1 : 1 + count].tolist()
    starts, _ = offsets_of(sizes)
    parts = []
    for start, size in zip(starts, sizes, strict=True):
        parts.append(payload[start : start + size])
    unpickler = ExactUnpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    unpickler.fill = fill
    return unpickler.load()
