"""Weighs a dataset's large collections of Python objects, and its arrays, which workers copy."""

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

_LARGE = 2000  # A collection with more items than this is weighed.
_WEIGHED = 64  # This many of its items stand for the rest.
_DEEPEST = 4
_ALIGNMENT = 16  # Python's allocator rounds every size up to a multiple of this.


@dataclass(frozen=True)
class Container:
    path: str
    bytes: int
    objects_per_item: int
    holds_text: bool


def large_containers(dataset: object) -> list[Container]:
    """Finds them among the dataset's attributes and the globals of its module."""
    candidates = list(attributes.walk(dataset))
    module = sys.modules.get(type(dataset).__module__)
    if not is_library(getattr(module, "__file__", None) or "<built-in>"):
        candidates += vars(module).items()
    found = []
    found_paths: set[str] = set()
    seen: set[int] = set()
    for path, thing in candidates:
        length, items = _some_items(thing)
        if not items or id(thing) in seen:
            continue
        if any(outer in found_paths for outer in objects.paths_above(path) if path[len(outer)] == "["):
            continue  # It was weighed as an item of another container.
        seen.add(id(thing))
        sizes: list[int] = []
        for item in items:
            sizes += _sizes(item, seen, _DEEPEST)
        total_bytes = sum(sizes) * length // len(items)
        objects_per_item = max(1, round(len(sizes) / len(items)))
        holds_text = not isinstance(thing, dict) and all(type(item) is str for item in items)
        found.append(Container(path or "the dataset", total_bytes, objects_per_item, holds_text))
        if path:
            found_paths.add(path)
    return found


def array_bytes(dataset: object) -> int:
    """Returns the bytes of the NumPy arrays in a dataset, all of which pickling would copy."""
    return sum(thing.nbytes for _, thing in attributes.walk(dataset) if isinstance(thing, np.ndarray))


def _some_items(thing: Any) -> tuple[int, list[Any]]:
    """Returns the number of objects in a large collection and a few of them, or else 0 and nothing."""
    if type(thing).__module__.startswith("pandas.") and hasattr(thing, "to_numpy") and len(thing) > _LARGE:
        rows = thing.take(range(0, len(thing), len(thing) // _WEIGHED))
        holds_objects = [str(kind) == "object" for kind in np.atleast_1d(getattr(rows, "dtypes", ()))]
        cells = rows.to_numpy(object).reshape(len(rows), -1)[:, holds_objects]
        return cells.size * len(thing) // len(rows), list(cells.flat)
    if isinstance(thing, np.ndarray) and thing.dtype == object and thing.size > _LARGE:
        return thing.size, list(thing.flat[:: thing.size // _WEIGHED])
    length = objects.stored_length(thing)
    if length > _LARGE and isinstance(thing, dict):
        middle = length // 2
        return length, list(itertools.islice(objects.stored_values(thing), middle, middle + _WEIGHED))
    if length > _LARGE and isinstance(thing, list | tuple):
        return length, list(objects.stored_slice(thing, slice(None, None, length // _WEIGHED)))
    return 0, []


def _sizes(thing: Any, seen: set[int], depth: int) -> Iterator[int]:
    """Yields the bytes of an object and of each object inside it, unless that has been counted already."""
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
