"""Estimates the memory of a dataset's large collections of Python objects, and of its NumPy arrays.

A forked worker shares memory with its parent until it writes to a page. Reading a Python object writes to its
reference count, so each worker ends up with its own copy of a list of a million file names. Measuring every
item would be slow, so a few items are measured and the result is scaled up.
"""

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadertune.analysis import objects
from loadertune.analysis.source import is_library
from loadertune.trial.inspecting import attributes

_LARGE = 2000  # Only a collection with more items than this is measured.
_MEASURED_ITEMS = 64  # About this many of a collection's items are measured, and stand for the rest.
_DEEPEST = 4  # Objects inside an item are counted down to this depth.
_ALIGNMENT = 16  # Python's allocator rounds every size up to a multiple of this.


@dataclass(frozen=True)
class Container:
    """A large collection of Python objects in a dataset."""

    path: str
    bytes: int  # This is an estimate for all the items together.
    objects_per_item: int
    holds_text: bool  # True if it is not a dict, and every measured item is a string.


def large_containers(dataset: object) -> list[Container]:
    """Returns the large collections among the dataset's attributes and the globals of its module."""
    candidates = list(attributes.walk(dataset))
    module = sys.modules.get(type(dataset).__module__)
    module_file = getattr(module, "__file__", None) or "<built-in>"
    if not is_library(module_file):
        candidates += vars(module).items()

    containers = []
    measured_paths: set[str] = set()
    counted_ids: set[int] = set()
    for path, thing in candidates:
        length, items = _some_items(thing)
        if not items or id(thing) in counted_ids:
            continue
        if _is_inside_an_item(path, measured_paths):
            continue  # Its memory was counted with the container that holds it.
        counted_ids.add(id(thing))
        sizes: list[int] = []
        for item in items:
            sizes += _sizes(item, counted_ids, _DEEPEST)
        total_bytes = sum(sizes) * length // len(items)
        objects_per_item = max(1, round(len(sizes) / len(items)))
        holds_text = not isinstance(thing, dict) and all(type(item) is str for item in items)
        containers.append(Container(path or "the dataset", total_bytes, objects_per_item, holds_text))
        if path:
            measured_paths.add(path)
    return containers


def _is_inside_an_item(path: str, container_paths: set[str]) -> bool:
    """Returns True if a path such as `rows[0].words` goes through an item of one of these containers."""
    for outer in objects.paths_above(path):
        next_step_is_an_index = path[len(outer)] == "["
        if next_step_is_an_index and outer in container_paths:
            return True
    return False


def array_bytes(dataset: object) -> int:
    """Returns the bytes of the NumPy arrays in a dataset, all of which pickling would copy."""
    total = 0
    for _, thing in attributes.walk(dataset):
        if isinstance(thing, np.ndarray):
            total += thing.nbytes
    return total


def _some_items(thing: Any) -> tuple[int, list[Any]]:
    """Returns the number of objects in a large collection, and a few of those objects to measure.

    For anything but a large collection, it returns 0 and an empty list.
    """
    is_from_pandas = type(thing).__module__.startswith("pandas.")
    if is_from_pandas and hasattr(thing, "to_numpy") and len(thing) > _LARGE:
        return _some_cells(thing)
    if isinstance(thing, np.ndarray) and thing.dtype == object and thing.size > _LARGE:
        stride = thing.size // _MEASURED_ITEMS
        return thing.size, list(thing.flat[::stride])
    length = objects.stored_length(thing)
    if length > _LARGE and isinstance(thing, dict):
        middle = length // 2
        values = itertools.islice(objects.stored_values(thing), middle, middle + _MEASURED_ITEMS)
        return length, list(values)
    if length > _LARGE and isinstance(thing, list | tuple):
        stride = length // _MEASURED_ITEMS
        return length, list(objects.stored_slice(thing, slice(None, None, stride)))
    return 0, []


def _some_cells(table: Any) -> tuple[int, list[Any]]:
    """Returns how many cells of a pandas table or column hold Python objects, and a few of those objects."""
    stride = len(table) // _MEASURED_ITEMS
    rows = table.take(range(0, len(table), stride))
    column_types = np.atleast_1d(getattr(rows, "dtypes", ()))
    holds_objects = [str(column_type) == "object" for column_type in column_types]
    all_cells = rows.to_numpy(object).reshape(len(rows), -1)
    object_cells = all_cells[:, holds_objects]
    count_in_table = object_cells.size * len(table) // len(rows)
    return count_in_table, list(object_cells.flat)


def _sizes(thing: Any, seen: set[int], depth: int) -> Iterator[int]:
    """Yields the bytes of an object and of each object inside it, unless that has been counted already."""
    # Python keeps a single object for each of these small integers.
    is_a_shared_number = type(thing) is int and -5 <= thing <= 256
    if id(thing) in seen or isinstance(thing, type) or is_a_shared_number:
        return
    seen.add(id(thing))
    # Reading an array copies only its header, and not the numbers.
    size = object.__sizeof__(thing) if isinstance(thing, np.ndarray) else sys.getsizeof(thing)
    yield math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    if depth == 0:
        return
    own_dict = getattr(thing, "__dict__", None)
    if isinstance(own_dict, dict):
        yield from _sizes(own_dict, seen, depth - 1)  # The dict takes memory too, besides its values.
    for _, child in objects.children(thing, as_stored=True, most_items=_LARGE):
        yield from _sizes(child, seen, depth - 1)
