"""Takes samples and batches apart into fields, whatever their types, and hashes or weighs those."""

import enum
import functools
import hashlib
import io
import numbers
import operator
import pickle
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.protocol.reading import Sample
from loadertune.results import BatchShape
from loadertune.results.workload import SMALL_TENSOR_BYTES

OPAQUE = 0
_DEEPEST = 8
_LONGEST_RECORD = 64  # a longer list is one field, not many
_MOST_ROWS = 4096
RUN_LENGTH = 6
_MOST_RUNS = 256
_LONGEST_ROW = 1 << 16
_TALLY_BITS = 5
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by this spreads numbers evenly over 64 bits.
_SCALARS = (numbers.Number, str, bytes, bytearray, type(None), np.generic, enum.Enum, PurePath)
_VALUES = (str, int, float, torch.Tensor, np.ndarray, *_SCALARS)  # The commonest are tested first.


def _is_image(thing: object) -> bool:
    kind: type = type(thing)
    return _is_an_image_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_an_image_class(kind: type) -> bool:
    return any(base.__module__ == "PIL.Image" for base in kind.__mro__)


def _parts(thing: Any) -> list[tuple[str, Any]] | None:
    """Returns the named parts of a container or an object, or None for a single value."""
    is_function = callable(thing) and not hasattr(thing, "keys")
    if isinstance(thing, _VALUES) or _is_image(thing) or is_function:
        return None
    parts = [(objects.label(key), child) for key, child in objects.children(thing)]
    if isinstance(thing, list | tuple):
        return parts
    parts.sort(key=operator.itemgetter(0))
    if isinstance(thing, Mapping):
        return parts
    return [(name, part) for name, part in parts if not name.startswith(".__")] or None


def fields_of(
    thing: Any, path: str = "", depth: int = 0, longest: float = _LONGEST_RECORD
) -> Iterator[tuple[str, Any]]:
    is_a_column = isinstance(thing, list | tuple) and len(thing) > longest
    parts = None if is_a_column or depth >= _DEEPEST else _parts(thing)
    if not parts:
        yield path, thing
        return
    for name, part in parts:
        yield from fields_of(part, path + name, depth + 1, longest)


def _content(value: Any, depth: int = 0) -> bytes | None:
    """Bytes that are equal for equal values in any process, or None where there are none."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return _content(list(value.unbind()), depth + 1)
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.detach().reshape(-1))
        return f"{value.dtype}{tuple(value.shape)}".encode() + flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return _content(value.tolist(), depth + 1)
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if isinstance(value, _SCALARS):
        return repr(value).encode(errors="backslashreplace")
    if _is_image(value):
        return f"{value.mode}{value.size}".encode() + bytes(value.tobytes())
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if depth > _DEEPEST:
        return None
    if isinstance(value, set | frozenset):
        return b",".join(sorted(_content(item, depth + 1) or b"" for item in value))
    parts = _parts(value)
    if parts is not None:
        return b",".join(name.encode() + (_content(part, depth + 1) or b"") for name, part in parts)
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def hash_of(value: Any) -> int:
    content = _content(value)
    if content is None:
        return OPAQUE
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big")


def hashes_of(thing: Any) -> dict[str, int]:
    return {path: hash_of(value) for path, value in fields_of(thing)}


def _sketch(value: Any) -> tuple[float, ...] | None:
    """A few sums to compare floats by. Another thread count changes their last bits, and so the hash."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided:
        value = None if value.is_nested else value.detach().cpu().double().numpy()
    if not isinstance(value, float | np.floating | np.ndarray) or np.asarray(value).dtype.kind != "f":
        return None
    flat = np.nan_to_num(np.asarray(value, dtype=np.float64).reshape(-1), posinf=0, neginf=0)
    projections = (float(flat[i::3].sum() - flat[i::7].sum()) for i in range(3))
    return float(np.square(flat).sum() ** 0.5), *projections


def _rows(value: Any) -> list[int] | None:
    sized = isinstance(value, list) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)
    if not sized or len(value) > _MOST_ROWS:
        return None
    return [hash_of(row) for row in value]


def _numbers_in_a_row(value: Any) -> Any:
    """Returns the bits of each number in a sequence such as a block of tokens, or None for anything else."""
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        value = value.detach().double().numpy() if value.ndim == 1 and not value.is_complex() else None
    elif isinstance(value, list) and value and type(value[0]) is int:
        value = np.array(value) if set(map(type, value)) == {int} else None
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iuf":
        return None
    if not RUN_LENGTH < len(value) <= _LONGEST_ROW:
        return None
    bits = value.astype(np.float64).view(np.uint64)
    return (bits ^ (bits >> np.uint64(32))) * _SCRAMBLER


def runs_in(value: Any) -> set[int]:
    """Returns the hashes of some short runs in a row of numbers. They do not depend on where it was cut."""
    numbers = _numbers_in_a_row(value)
    if numbers is None:
        return set()
    runs = np.zeros(len(numbers) - RUN_LENGTH + 1, np.uint64)
    for shift in range(RUN_LENGTH):
        runs = runs * _SCRAMBLER + numbers[shift : shift + len(runs)]
    return set(np.unique(runs)[:_MOST_RUNS].tolist())


def _tally_of(value: Any) -> tuple[int, ...] | None:
    numbers = _numbers_in_a_row(value)
    if numbers is None:
        return None
    bins = (numbers >> np.uint64(64 - _TALLY_BITS)).astype(np.int64)
    return tuple(np.bincount(bins, minlength=1 << _TALLY_BITS).tolist())


def indexed_sample(thing: Any, worker: int, key: tuple[int, int], reseeded: bool, prefix: str) -> Sample:
    fields = {prefix + path: value for path, value in fields_of(thing)}
    sketches = {}
    for path, value in fields.items():
        sketch = _sketch(value) if reseeded else None
        if sketch:
            sketches[path] = sketch
    return Sample(worker, {path: hash_of(value) for path, value in fields.items()}, key, reseeded, sketches)


def streamed_sample(thing: Any, worker: int, may_be_a_batch: bool) -> Sample:
    rows = {}
    if may_be_a_batch:
        columns = list(fields_of(thing))
        if isinstance(thing, list):
            columns.append(("", thing))
        for path, value in columns:
            hashes = _rows(value)
            if hashes:
                rows[f"sample{path}"] = hashes
    values = {f"sample{path}": value for path, value in hashes_of(thing).items()}
    tallies = {}
    for path, value in fields_of(thing, longest=RUN_LENGTH):
        tally = _tally_of(value)
        if tally is not None:
            tallies[f"sample{path}"] = tally
    return Sample(worker, values, rows=rows, tallies=tallies)


def shape_of(thing: Any, whole_storages: bool = True) -> BatchShape:
    """A view sends its whole storage, unless collating copies it first."""
    tensors: dict[int, int] = {}
    other = 0
    for _, value in fields_of(thing, longest=2048):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            storage = value.untyped_storage()
            if whole_storages:
                tensors[storage.data_ptr()] = storage.nbytes()
            else:
                tensors[id(value)] = value.numel() * value.element_size()
        elif isinstance(value, np.ndarray):
            other += value.nbytes
        elif _is_image(value):
            other += value.width * value.height * len(value.getbands())
        else:
            other += len(value) if isinstance(value, str | bytes | list) else 8
    shared = sum(tensors.values())
    small = sum(size <= SMALL_TENSOR_BYTES for size in tensors.values())
    return BatchShape(shared + other, shared, len(tensors), small)
