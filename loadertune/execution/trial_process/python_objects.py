"""Weighs a dataset's large collections of Python objects, which a forked worker copies by reading them."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadertune.execution.trial_process import attributes
from loadertune.execution.trial_process.tracebacks import is_library

_LARGE = 2000  # items
_WEIGHED = 64  # items of each collection
_DEEPEST = 4
_ALIGNMENT = 16  # of Python's allocator


@dataclass(frozen=True)
class Container:
    path: str
    bytes: int
    objects_per_item: int
    holds_text: bool


def large_containers(dataset: object) -> list[Container]:
    """Among its attributes and the globals of its module."""
    module = sys.modules.get(type(dataset).__module__)
    own_globals = {} if is_library(getattr(module, "__file__", None) or "<built-in>") else vars(module)
    found, seen = list[Container](), set[int]()
    for path, thing in (*attributes.walk(dataset), *own_globals.items()):
        length, items = _some_items(thing)
        if items and id(thing) not in seen and not any(path.startswith(f"{c.path}[") for c in found):
            seen.add(id(thing))
            sizes = [size for item in items for size in _sizes(item, seen, _DEEPEST)]
            total, each = sum(sizes) * length // len(items), max(1, round(len(sizes) / len(items)))
            is_text = not isinstance(thing, dict) and all(type(item) is str for item in items)
            found.append(Container(path or "the dataset", total, each, is_text))
    return found


def _some_items(thing: Any) -> tuple[int, list[Any]]:
    if type(thing).__module__.startswith("pandas.") and hasattr(thing, "to_numpy") and len(thing) > _LARGE:
        every = thing.take(range(0, len(thing), len(thing) // _WEIGHED))
        kinds = np.atleast_1d(getattr(every, "dtypes", ()))
        rows = every.to_numpy(object).reshape(len(every), -1)[:, [str(kind) == "object" for kind in kinds]]
        return rows.size * len(thing) // len(every), list(rows.flat)
    if isinstance(thing, np.ndarray) and thing.dtype == object and thing.size > _LARGE:
        return thing.size, list(thing.flat[:: thing.size // _WEIGHED])
    if isinstance(thing, dict) and (length := dict.__len__(thing)) > _LARGE:
        return length, list(itertools.islice(dict.values(thing), length // 2, length // 2 + _WEIGHED))
    base: Any = list if isinstance(thing, list) else tuple  # a subclass's own indexing may load a sample
    if isinstance(thing, base) and (length := base.__len__(thing)) > _LARGE:
        return length, list(attributes.stored(thing, slice(None, None, length // _WEIGHED)))
    return 0, []


def _sizes(thing: Any, seen: set[int], depth: int) -> Iterator[int]:
    if id(thing) in seen or isinstance(thing, type) or (type(thing) is int and -5 <= thing <= 256):
        return
    seen.add(id(thing))
    size = object.__sizeof__(thing) if isinstance(thing, np.ndarray) else sys.getsizeof(thing)
    yield -(-size // _ALIGNMENT) * _ALIGNMENT
    parts: Any = thing.values() if type(thing) is dict else thing
    if type(thing) not in (dict, list, tuple):
        parts = [vars(thing)] if isinstance(getattr(thing, "__dict__", None), dict) else []
    for part in itertools.islice(parts, _LARGE if depth else 0):
        yield from _sizes(part, seen, depth - 1)
