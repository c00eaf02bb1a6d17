"""Takes samples and batches apart into fields, whatever their types, and hashes or measures those.

A *field* is one value inside a sample, such as a tensor or a string, with a path such as `['image']`. Hashing
each field apart lets a check say which one differs, and ignore those that are random by design.
"""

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

OPAQUE = 0  # This is the hash of a value whose content cannot be read.
_DEEPEST = 8  # A sample is taken apart down to this depth.
_LONGEST_RECORD = 64  # A longer list is one field, and not a field for each item.
_LONGEST_MEASURED_LIST = 2048  # The items of a longer list are not measured one by one.
_OTHER_VALUE_BYTES = 8  # A number, or any value of unknown size, counts as this large.
_MOST_ROWS = 4096
RUN_LENGTH = 6  # A *run* is this many neighbouring numbers in a row of tokens.
_MOST_RUNS = 256
_LONGEST_ROW = 1 << 16
_TALLY_BITS = 5  # A histogram of a row's numbers has two to the power of this many bins.
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by this spreads numbers evenly over 64 bits.
_SCALARS = (numbers.Number, str, bytes, bytearray, type(None), np.generic, enum.Enum, PurePath)
_VALUES = (str, int, float, torch.Tensor, np.ndarray, *_SCALARS)  # The commonest are tested first.


def _is_image(thing: object) -> bool:
    """Returns True for a PIL image."""
    kind: type = type(thing)
    return _is_an_image_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_an_image_class(kind: type) -> bool:
    """Returns True for a class of PIL images. It goes by module names, so that PIL need not be installed."""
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
    without_dunders = [(name, part) for name, part in parts if not name.startswith(".__")]
    return without_dunders or None


def fields_of(
    thing: Any, path: str = "", depth: int = 0, longest: float = _LONGEST_RECORD
) -> Iterator[tuple[str, Any]]:
    """Yields each field of a sample or a batch: a path such as `['image']`, and the value at that path.

    A list or tuple with more than `longest` items is one field. `path` and `depth` serve the recursion.
    """
    is_a_column = isinstance(thing, list | tuple) and len(thing) > longest
    parts = None
    if not is_a_column and depth < _DEEPEST:
        parts = _parts(thing)
    if not parts:
        yield path, thing
        return
    for name, part in parts:
        yield from fields_of(part, path + name, depth + 1, longest)


def _content(value: Any, depth: int = 0) -> bytes | None:
    """Returns bytes that are the same for equal values in any process, or None if it cannot make any."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return _content(list(value.unbind()), depth + 1)
        return _tensor_content(value)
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
        contents = [_content(item, depth + 1) or b"" for item in value]
        return b",".join(sorted(contents))  # A set's own order differs between processes.
    parts = _parts(value)
    if parts is not None:
        contents = []
        for name, part in parts:
            part_content = _content(part, depth + 1) or b""
            contents.append(name.encode() + part_content)
        return b",".join(contents)
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _tensor_content(tensor: torch.Tensor) -> bytes:
    """Returns a tensor's dtype, shape and numbers as bytes, whatever its layout or strides."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu")
    flat.copy_(dense.detach().reshape(-1))
    header = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    # NumPy lacks some dtypes, such as bfloat16, so the numbers are viewed as bytes first.
    return header + flat.view(torch.uint8).numpy().tobytes()


def hash_of(value: Any) -> int:
    """Returns a 64-bit hash of a value's content, the same in every process, or `OPAQUE` if it has none."""
    content = _content(value)
    if content is None:
        return OPAQUE
    digest = hashlib.blake2b(content, digest_size=8).digest()
    return int.from_bytes(digest, "big")


def hashes_of(thing: Any) -> dict[str, int]:
    """Returns the hash of each value inside a sample or a batch, by its path, such as `['image']`."""
    return {path: hash_of(value) for path, value in fields_of(thing)}


def _sketch(value: Any) -> tuple[float, ...] | None:
    """Returns the norm and a few sums of a float value, or None for any other value.

    Another thread count changes the last bits of floats, and so their hash. These sums then stay close, which
    tells a difference in rounding from a real one.
    """
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided:
        if value.is_nested:
            return None
        value = value.detach().cpu().double().numpy()
    if not isinstance(value, float | np.floating | np.ndarray) or np.asarray(value).dtype.kind != "f":
        return None
    flat = np.asarray(value, dtype=np.float64).reshape(-1)
    flat = np.nan_to_num(flat, posinf=0, neginf=0)
    norm = float(np.square(flat).sum() ** 0.5)
    # Unlike the norm, these sums over every third and every seventh number change if the order does.
    sums = [float(flat[start::3].sum() - flat[start::7].sum()) for start in range(3)]
    return norm, *sums


def _row_hashes(value: Any) -> list[int] | None:
    """Returns the hash of each row of a list, a tensor or an array, or None for other or very long values."""
    is_an_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    has_rows = isinstance(value, list) or is_an_array
    if not has_rows or len(value) > _MOST_ROWS:
        return None
    return [hash_of(row) for row in value]


def _numbers_in_a_row(value: Any) -> Any:
    """Returns a 64-bit hash of each number in a 1-D value, such as a block of tokens, or else None."""
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        if value.ndim != 1 or value.is_complex():
            return None
        value = value.detach().double().numpy()
    elif isinstance(value, list) and value and type(value[0]) is int:
        if set(map(type, value)) != {int}:
            return None
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iuf":
        return None
    if not RUN_LENGTH < len(value) <= _LONGEST_ROW:
        return None
    bits = value.astype(np.float64).view(np.uint64)
    # The float of a small integer has only zeros in its lower half, so the upper half is mixed into it.
    mixed = bits ^ (bits >> np.uint64(32))
    return mixed * _SCRAMBLER


def runs_in(value: Any) -> set[int]:
    """Returns hashes of some short runs of neighbouring numbers in a row, such as a block of tokens.

    Two rows that hold the same text share such runs, even if the text was cut into rows at other places.
    """
    numbers = _numbers_in_a_row(value)
    if numbers is None:
        return set()
    runs = np.zeros(len(numbers) - RUN_LENGTH + 1, np.uint64)
    for shift in range(RUN_LENGTH):
        runs = runs * _SCRAMBLER + numbers[shift : shift + len(runs)]
    smallest = np.unique(runs)[:_MOST_RUNS]
    return set(smallest.tolist())


def _tally_of(value: Any) -> tuple[int, ...] | None:
    """Returns a histogram of the hashed numbers in a 1-D value, such as a block of tokens, or else None.

    Summed over an epoch, it stays the same wherever the text was cut into blocks.
    """
    numbers = _numbers_in_a_row(value)
    if numbers is None:
        return None
    bins = (numbers >> np.uint64(64 - _TALLY_BITS)).astype(np.int64)
    counts = np.bincount(bins, minlength=1 << _TALLY_BITS)
    return tuple(counts.tolist())


def indexed_sample(thing: Any, worker: int, key: tuple[int, int], reseeded: bool, prefix: str) -> Sample:
    """Hashes each value in one sample of a map-style dataset, under `prefix` and the value's path.

    `key` says which of the fixed indices it was read at. `reseeded` means that the random generators were
    reset for the read, so that it can be compared with a read without workers. Such a sample also gets a few
    sums of its floats, which tell a difference in rounding from a real one.
    """
    fields = {prefix + path: value for path, value in fields_of(thing)}
    sketches = {}
    if reseeded:
        for name, value in fields.items():
            sketch = _sketch(value)
            if sketch:
                sketches[name] = sketch
    hashes = {name: hash_of(value) for name, value in fields.items()}
    return Sample(worker, hashes, key, reseeded, sketches)


def streamed_sample(thing: Any, worker: int, may_be_a_batch: bool) -> Sample:
    """Hashes each value in one sample of an iterable dataset, to compare what different settings deliver.

    Each 1-D value, such as a block of tokens, also gets a histogram. If the dataset may yield whole batches,
    each row of each value is hashed too.
    """
    rows = {}
    if may_be_a_batch:
        columns = list(fields_of(thing))
        if isinstance(thing, list):
            columns.append(("", thing))
        for path, value in columns:
            hashes = _row_hashes(value)
            if hashes:
                rows[f"sample{path}"] = hashes
    values = {f"sample{path}": value for path, value in hashes_of(thing).items()}
    tallies = {}
    for path, value in fields_of(thing, longest=RUN_LENGTH):
        tally = _tally_of(value)
        if tally is not None:
            tallies[f"sample{path}"] = tally
    return Sample(worker, values, rows=rows, tallies=tallies)


def size_of(thing: Any, whole_storages: bool = True) -> BatchShape:
    """Returns how many bytes and tensors a worker would send for this batch or these samples.

    A view sends its whole storage. Pass `whole_storages=False` for samples that collating will copy first.
    """
    tensor_sizes: dict[int, int] = {}  # Each storage or tensor counts once, however often it appears.
    other_bytes = 0
    for _, value in fields_of(thing, longest=_LONGEST_MEASURED_LIST):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            storage = value.untyped_storage()
            if whole_storages:
                tensor_sizes[storage.data_ptr()] = storage.nbytes()
            else:
                tensor_sizes[id(value)] = value.numel() * value.element_size()
        elif isinstance(value, np.ndarray):
            other_bytes += value.nbytes
        elif _is_image(value):
            other_bytes += value.width * value.height * len(value.getbands())
        elif isinstance(value, str | bytes | list):
            other_bytes += len(value)
        else:
            other_bytes += _OTHER_VALUE_BYTES
    shared_bytes = sum(tensor_sizes.values())
    small_tensors = sum(size <= SMALL_TENSOR_BYTES for size in tensor_sizes.values())
    return BatchShape(shared_bytes + other_bytes, shared_bytes, len(tensor_sizes), small_tensors)
