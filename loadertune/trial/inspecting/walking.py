"""Visits the objects inside a dataset, so that checks can find its generators, files and transforms.

A dataset holds two sorts of thing. Its *parts* do something: inner datasets, transforms, generators, files
and locks. Every part must be found, wherever it is. The rest is *data*, such as ten million file names, and
visiting all of that one object at a time would take a minute. So the walk visits:

1. every part and its attributes;
2. the first few items of each container as examples of the data, until it has seen enough examples;
3. any other object through which a part can be reached.

To find the last sort, it sifts the skipped data in bulk, with built-in functions only. That takes about a
third of a second for ten million strings. The checks walk a dataset often, so a long container that proved to
be plain data is not sifted again until its length changes. This also keeps a forked worker from touching the
data, which would copy it.

There are limits on the number of objects and on repeated sifting. `Walk.gave_up_at` says if one was reached.
"""

import array
import datetime
import enum
import functools
import gc
import io
import itertools
import numbers
import operator
import random
import socket
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from loadertune.analysis import objects

GENERATOR_KINDS = {
    np.random.Generator: "Generator",
    np.random.RandomState: "RandomState",
    random.Random: "Random",
    torch.Generator: "torch",
}
PLAIN = (bool, int, float, str, bytes, type(None))
LEAVES = (*PLAIN, torch.Tensor, np.ndarray, types.ModuleType, type)

_OTHER_VALUES = (numbers.Number, np.generic, PurePath, enum.Enum, datetime.date, weakref.ref)
_CLOSED_MODULES = ("logging", "threading")  # Their objects lead to everything else in the process.
_HANDLES = (io.IOBase, socket.socket)
_HANDLE_MODULES = ("_thread", "multiprocessing", "sqlite3")
_PART_METHODS = {"__call__", "__getitem__", "__next__"}
_SEQUENCES = (list, tuple, deque, bytearray, memoryview, range, array.array)
_DATA_MODULES = ("pandas", "pyarrow", "scipy.sparse", "xml.")

_EXAMPLES_OF_EACH = 24  # This many of a container's first items are visited as examples of its data.
_MOST_EXAMPLES = 5000  # A whole walk visits about this many examples.
_OWN_STATE_DEPTH = 3  # `self.state.counter.value` is a part's own state, and is always visited.
_SIFTED_AT_ONCE = 4096
_SLOW_SIFTING = 200_000  # After sifting this many references, a walk starts to remember its results.
_LONG = 100  # A shorter container is more likely to hold settings than data, and is always sifted.
_LONG_ARRAY = 4096  # A longer NumPy array of objects is skipped if a sample of its items are all values.
_MOST_OBJECTS = 500_000
_MOST_SIFTED_FOR_PARTS = 100_000_000  # Data that lies beside a part is sifted again at each level.

# The path, identity and length of each long container that was found to lead to no part.
_plain_containers: set[tuple[str, int, int]] = set()


@functools.lru_cache(maxsize=4096)
def _role(kind: type) -> Literal["value", "part", "data"]:
    """Returns how the search through a dataset's objects treats this class: "value", "part" or "data".

    A part does something, as a dataset, a transform, a random generator or a file does, and must be found.
    Data, such as a list, may hold parts. A value, such as a number or a tensor, is not looked into.
    """
    if issubclass(kind, (Dataset, *GENERATOR_KINDS, *_HANDLES)) or hasattr(kind, "set_epoch"):
        return "part"
    module = str(kind.__module__)
    if issubclass(kind, LEAVES + _OTHER_VALUES) or module.startswith(_CLOSED_MODULES):
        return "value"
    if module.startswith(_HANDLE_MODULES):
        return "part"
    # A sample may have a part's methods too, as a graph of PyG's, a table or a sparse matrix does.
    if hasattr(kind, "keys") or issubclass(kind, _SEQUENCES) or module.startswith(_DATA_MODULES):
        return "data"
    for base in kind.__mro__:
        if not _PART_METHODS.isdisjoint(vars(base)):
            return "part"
    return "data"


def is_part(thing: object) -> bool:
    """Returns True for an object that does something, such as a dataset, a transform or an open file."""
    kind: type = type(thing)
    return _role(kind) == "part"


def _is_value(thing: object) -> bool:
    """Returns True for an object that the walk does not look into, such as a number, a tensor or a path."""
    kind: type = type(thing)
    return _role(kind) == "value"


def _may_hold_parts(values: Any) -> bool:
    """Returns True for a NumPy array of objects that may hold datasets, transforms, RNGs or open files.

    A long column of strings or the like does not count. The garbage collector does not see an array's items,
    so such an array has to be opened separately.
    """
    if values.dtype.kind != "O":
        return False
    if values.size <= _LONG_ARRAY:
        return True
    stride = values.size // _EXAMPLES_OF_EACH
    return not all(map(_is_value, values.flat[::stride]))


def _items_of_arrays(arrays: list[Any]) -> list[Any]:
    """Returns the items of those NumPy arrays that may hold datasets, transforms, RNGs or open files."""
    items: list[Any] = []
    for one in arrays:
        if _may_hold_parts(one):
            items += one.ravel().tolist()
    return items


class _Visit(NamedTuple):
    """An object that waits in a walk's queue."""

    path: str
    thing: Any
    depth: int  # The number of attributes between it and the nearest part. An item counts as far away.


class Walk:
    """Iterates over the objects inside some roots, breadth first. It can be iterated only once.

    Each item is a path such as `datasets[0].transform.rng`, and the value there.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.gave_up_at: str | None = None  # The path of the first object that was not searched in full.
        self._queue: deque[_Visit] = deque()
        self._queued: set[int] = set()
        # These objects are queued already, or lead only to parts that are, so sifting stops at them.
        self._settled: set[int] = set()
        self._objects_left = _MOST_OBJECTS
        self._examples_left = _MOST_EXAMPLES
        self._sifted = 0
        self._sifted_for_parts = 0
        for path, root in roots.items():
            self._add(path, root, depth=0)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yields the attribute path and the value of each object inside the roots, breadth first.

        Of a long container, it yields the first few items, and those that lead to a dataset, a transform, a
        random generator or an open file.
        """
        while self._queue:
            visit = self._queue.popleft()
            yield visit.path, visit.thing
            self._add_children(visit)

    def children_of_roots(self) -> list[tuple[str, Any]]:
        """Returns the paths and values of the roots' own attributes and items, without going deeper."""
        for _ in range(len(self._queue)):
            self._add_children(self._queue.popleft())
        return [(visit.path, visit.thing) for visit in self._queue]

    def _add(self, path: str, thing: Any, depth: int) -> None:
        """Queues an object to be visited, unless it has been queued before by another path.

        `depth` counts the attributes between it and the nearest dataset, transform or other active object.
        Attributes near such an object are always visited.
        """
        if not isinstance(thing, PLAIN):
            if id(thing) in self._queued:
                return
            self._queued.add(id(thing))
            self._settled.add(id(thing))
        self._objects_left -= 1
        if is_part(thing):
            depth = 0
        self._queue.append(_Visit(path, thing, depth))

    def _add_children(self, visit: _Visit) -> None:
        """Queues an object's attributes and first few items, and any other child that leads to a part.

        A part is an object that does something, such as a dataset, a transform, a random generator or a file.
        """
        if type(visit.thing) is np.ndarray and _may_hold_parts(visit.thing):
            self._add_later_items(visit, visit.thing.flat, visit.thing.size)
        if _is_value(visit.thing):
            return
        # A set has no order that another process would share, and a deque is usually a queue in use.
        has_examples = self._examples_left > 0 and isinstance(visit.thing, list | tuple | dict)
        examples = _EXAMPLES_OF_EACH if has_examples else 0
        skipped_attributes = []
        for key, child in objects.children(visit.thing, as_stored=True, most_items=examples):
            is_an_attribute = isinstance(key, objects.Attribute)
            if is_an_attribute and visit.depth < _OWN_STATE_DEPTH:
                self._add_child(visit, key, child, visit.depth + 1)
            elif not is_an_attribute or self._examples_left > 0:
                self._examples_left -= 1
                self._add_child(visit, key, child, _OWN_STATE_DEPTH)
            else:
                skipped_attributes.append((key, child))
        if skipped_attributes:
            values = [child for _, child in skipped_attributes]
            keys = [key for key, _ in skipped_attributes]
            self._add_ways_to_parts(visit, values, keys)
        length = objects.stored_length(visit.thing)
        if length > examples:
            self._add_later_items(visit, objects.stored_values(visit.thing), length)

    def _add_child(self, parent: _Visit, key: Any, child: Any, depth: int) -> None:
        """Queues one child of an object, or gives up on that object if the walk has reached its limit."""
        if self._objects_left > 0:
            self._add(objects.path_to(parent.path, key), child, depth)
        else:
            self._give_up(parent)

    def _add_later_items(self, visit: _Visit, values: Iterable[Any], length: int) -> None:
        """Searches all of a container's items in bulk, and queues those that lead to a part.

        A part is a dataset, a transform, a random generator, a file or the like. A long container that leads
        to none is remembered, so that later walks skip it.
        """
        container = visit.thing
        memo = (visit.path, id(container), length)
        if memo in _plain_containers:
            return
        # Each copy is made in one step, so another thread cannot change the container during the search.
        container_type = objects.container_type(container)
        keys: Sequence[Any] = range(length)
        if container_type is dict:
            keys = list(dict.keys(container))
        if container_type not in (list, tuple):
            values = list(values)
        search = self._add_ways_to_parts(visit, values, keys)
        is_worth_remembering = length > _LONG and self._sifted > _SLOW_SIFTING
        if is_worth_remembering and search.is_plain and not search.has_gaps:
            _plain_containers.add(memo)

    def _add_ways_to_parts(self, parent: _Visit, values: Iterable[Any], keys: Any) -> "_Search":
        """Queues each of the values that leads to a dataset, transform, RNG or file that has not been met.

        `keys` has each value's key or attribute name in `parent`. The returned search says whether any did.
        """
        search = _Search(self._settled)
        if self._sifted_for_parts > _MOST_SIFTED_FOR_PARTS:
            self._give_up(parent)
            search.is_plain = False
            return search
        for place, value in search.ways_to_parts(values):
            if place < len(keys):
                self._add_child(parent, keys[place], value, _OWN_STATE_DEPTH)
            if self._objects_left <= 0:
                self._give_up(parent)
                break
        self._sifted += search.references
        if search.is_plain:
            self._settled |= search.met
        else:
            self._sifted_for_parts += search.references
        return search

    def _give_up(self, visit: _Visit) -> None:
        """Records that this object was not searched in full, unless an earlier one has been recorded."""
        if self.gave_up_at is None:
            self.gave_up_at = visit.path or "dataset"


class _Search:
    """Sifts the values of one container for parts, a few thousand values at a time."""

    def __init__(self, settled: set[int]) -> None:
        self.is_plain = True  # True while the search has found no new part.
        self.has_gaps = False  # True if a value is None, where a file or a generator may be put later.
        self.references = 0  # This counts the references looked at, as a measure of the work done.
        self.met: set[int] = set()  # The objects behind the values that have been sifted so far.
        self._settled = settled

    def ways_to_parts(self, values: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yields the position and value of each item that leads to a new dataset, transform, RNG or file.

        If several items lead to the same part, only the first is yielded.
        """
        remaining = iter(values)
        start = 0
        size = _EXAMPLES_OF_EACH
        while True:
            chunk = list(itertools.islice(remaining, size))
            if not chunk:
                return
            references_before = self.references
            has_a_part, met = self._sift(chunk)
            # Large values are sifted a few at a time, since all their children are listed at once.
            if self.references - references_before < _SLOW_SIFTING:
                size = min(2 * size, _SIFTED_AT_ONCE)
            if has_a_part:
                self.is_plain = False
                yield from self._one_by_one(chunk, start)
            else:
                self.met |= met
            start += len(chunk)

    def _one_by_one(self, chunk: list[Any], start: int) -> Iterator[tuple[int, Any]]:
        """Yields the position and value of each item that leads to a new dataset, transform, RNG or file.

        It is for a chunk that is known to have such an item. `start` is the position of the chunk's first.
        """
        for place, value in enumerate(chunk, start):
            has_a_part, met = self._sift([value])
            self.met |= met
            if has_a_part:
                yield place, value

    def _sift(self, values: list[Any]) -> tuple[bool, set[int]]:
        """Returns whether the values lead to a new part, and the ids of the new objects met on the way.

        A part is a dataset, a transform, a random generator, a file or the like. The search goes one level
        deeper in each round. `gc.get_referents` gives the children of a whole level at once, and the loops
        over a level all run in C.
        """
        has_a_part = False
        met: set[int] = set()
        level = values
        while level:
            self.references += len(level)
            kinds = set(map(type, level))
            if level is values and type(None) in kinds:
                self.has_gaps = True
            part_kinds = {kind for kind in kinds if _role(kind) == "part"}
            data_kinds = {kind for kind in kinds if _role(kind) == "data"}
            parts = self._new_among(_of_kinds(level, part_kinds, kinds), met)
            data = _of_kinds(level, data_kinds, kinds)
            # A full chunk has small values, and recording those would cost as much memory as they do.
            if level is not values or len(values) < _SIFTED_AT_ONCE:
                data = self._new_among(data, met)
            if parts:
                has_a_part = True
            arrays = _of_kinds(level, kinds & {np.ndarray}, kinds)
            level = gc.get_referents(*data)
            if any(map(operator.attrgetter("dtype.hasobject"), arrays)):
                level += _items_of_arrays(self._new_among(arrays, met))
        return has_a_part, met

    def _new_among(self, things: list[Any], met: set[int]) -> list[Any]:
        """Returns the things that have not been met before, and adds them to `met`."""
        if not things:
            return []
        by_id = dict(zip(map(id, things), things, strict=True))
        new = set(by_id) - met - self.met - self._settled
        met |= new
        return list(map(by_id.__getitem__, new))


def _of_kinds(things: list[Any], wanted: set[type], present: set[type]) -> list[Any]:
    """Returns the objects whose classes are in `wanted`. `present` holds the classes of all the objects.

    It uses built-in functions in place of a loop, since it may be given millions of objects.
    """
    if not wanted:
        return []
    if wanted == present:
        return things
    is_wanted = map(wanted.__contains__, map(type, things))
    return list(itertools.compress(things, is_wanted))
