"""Records the value of everything that a worker has a copy of, and says whose attribute each value is."""

import argparse
import contextlib
import io
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from loadertune.analysis import objects
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, fingerprint, is_memoized
from loadertune.trial.inspecting.variables import Variable, is_the_users_class
from loadertune.trial.inspecting.walking import PLAIN
from loadertune.trial.reading import fields

_MOST_ITEMS = 20_000  # At most this many items of a container are compared.
_GENERATOR = "a random generator"  # This is recorded in place of a generator's state.


@dataclass(frozen=True)
class Holder:
    """The attribute or the variable in which a value is kept, directly or inside containers."""

    path: str
    name: str
    value: Any
    owner: Any = None  # For an attribute, this is the object that has it.
    variable: Variable | None = None

    @property
    def is_the_users(self) -> bool:
        """True if the user's own code defines this value: a variable, or an attribute of their object."""
        if self.variable is not None or isinstance(self.owner, _NAMESPACES):
            return True
        return is_the_users_class(type(self.owner))

    @property
    def belongs_to_a_part(self) -> bool:
        """True if the owner is a dataset, a transform or a collate function, even one from a library."""
        return isinstance(self.owner, Dataset) or callable(self.owner)

    def assign(self, value: Any) -> None:
        """Gives the attribute or the variable a new value."""
        if self.variable is not None:
            self.variable.assign(value)
        else:
            setattr(self.owner, self.name, value)


_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, types.FunctionType)


@dataclass(frozen=True)
class _Mapping:
    """The recorded content of a dict: its length, and an outline of its first items."""

    length: int
    values: dict[Any, object]


class Snapshot:
    """The values, at one moment, of everything in the dataset and the variables that its code uses.

    Each value is known by its *path*, such as `transform.calls`. `indices` are the indices being read, and
    `length` is the dataset's. A container of that length probably stores the samples, so its items at those
    indices are hashed in full.
    """

    def __init__(self, state: SampleState, indices: list[int], length: int | None) -> None:
        self._variables = state.variables
        self.things = dict(state.with_class_defaults())
        self._values: dict[str, object] = {}
        self._lengths: dict[str, int] = {}
        for path, thing in self.things.items():
            self._values[path] = _value_of(thing)
            stored_length = _stored_length(thing)
            if stored_length is not None:
                self._lengths[path] = stored_length
            if indices and stored_length == length:
                self._values[f"{path}[...]"] = _stored_samples(thing, indices)

    @property
    def generators(self) -> list[Any]:
        """The random generators among the objects in the snapshot."""
        return [thing for thing in self.things.values() if attributes.generator_kind(thing)]

    def changed_since(self, earlier: "Snapshot") -> list[str]:
        """Returns the paths of the values that are new or different. Random generators are left out."""
        changed = []
        for path, value in self._values.items():
            if value is not _GENERATOR and earlier._values.get(path) != value:
                changed.append(path)
        return changed

    def advanced_since(self, earlier: "Snapshot") -> list[str]:
        """Returns the paths that have changed as a counter or a growing list does.

        New paths do not count. Neither does a dict that has only swapped some entries for others, as a cache
        of limited size does.
        """
        advanced = []
        for path in self.changed_since(earlier):
            old = earlier._values.get(path)
            new = self._values[path]
            if isinstance(old, _Mapping) and isinstance(new, _Mapping):
                common_keys = old.values.keys() & new.values.keys()
                has_grown = new.length > old.length
                if has_grown or any(old.values[key] != new.values[key] for key in common_keys):
                    advanced.append(path)
            elif path in earlier._values:
                advanced.append(path)
        return advanced

    def shrunk_since(self, earlier: "Snapshot") -> list[str]:
        """Returns the paths of the sequences that have become shorter."""
        return [path for path, length in self._lengths.items() if length < earlier._lengths.get(path, 0)]

    def holder_of(self, path: str) -> Holder | None:
        """Returns the nearest attribute or variable that holds the value at `path`.

        For `a.counts[3]`, that is the attribute `a.counts`. The dataset and the collate function themselves
        have no holder, so None is returned for them.
        """
        steps = [above for above in (*objects.paths_above(path), path) if above in self.things]
        for place in reversed(range(len(steps))):
            here = steps[place]
            if here in self._variables:
                variable = self._variables[here]
                return Holder(here, variable.name, self.things[here], variable=variable)
            if place == 0 or here == "collate_fn":
                return None
            parent = steps[place - 1]
            last_step = here.removeprefix(parent)
            if not last_step.startswith("["):
                return Holder(here, last_step.lstrip("."), self.things[here], owner=self.things[parent])
        return None

    def holders(self) -> Iterator[Holder]:
        """Yields every attribute and variable in the snapshot."""
        for path in self.things:
            holder = self.holder_of(path)
            if holder is not None and holder.path == path:
                yield holder


def _value_of(thing: Any) -> object:
    """Returns a comparable summary of what an object holds now. Equal objects give equal summaries."""
    if thing is None:
        return None
    if attributes.generator_kind(thing):
        return _GENERATOR
    if isinstance(thing, np.ndarray) and not thing.flags.writeable:
        return thing.shape  # It may be a map of a huge file, and cannot change anyway.
    if isinstance(thing, (*PLAIN, torch.Tensor, np.ndarray)):
        return fingerprint(thing)
    if isinstance(thing, np.generic | bytearray | range | itertools.count):
        return repr(thing)
    if isinstance(thing, dict):
        items = itertools.islice(objects.stored_items(thing), _MOST_ITEMS)
        values = {_outline_of(key): _outline_of(value) for key, value in items}
        return _Mapping(objects.stored_length(thing), values)
    if isinstance(thing, list | tuple | deque | set):
        return objects.stored_length(thing), _outline_of_items(thing)
    if is_memoized(thing):
        return thing.cache_info().currsize
    return type(thing), _position_of(thing)


def _outline_of(item: Any) -> object:
    """Returns a cheap stand-in for a container's item: its value if that is plain, and otherwise its type.

    The first few items of a container have paths of their own, so their content is compared anyway.
    """
    if isinstance(item, float):
        return repr(item)  # NaN does not equal itself, but its text does.
    if isinstance(item, (*PLAIN, np.integer)):
        return item
    return type(item)


def _outline_of_items(container: Any) -> int:
    """Returns a hash of the items of a list, a tuple, a deque or a set. A long one is only sampled."""
    if isinstance(container, list | tuple):
        stride = 1 + objects.stored_length(container) // _MOST_ITEMS
        items = objects.stored_slice(container, slice(None, None, stride))
    else:
        items = list(itertools.islice(objects.stored_values(container), _MOST_ITEMS))
    outlines = map(_outline_of, items)
    if isinstance(container, set):
        return hash(frozenset(outlines))
    return hash(tuple(outlines))


def _position_of(thing: Any) -> int | None:
    """Returns an open file's position, or the items that a built-in iterator has left, or else None."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(thing, io.IOBase):
            return thing.tell() if thing.readable() else None
        if type(thing).__module__ == "builtins" and isinstance(thing, Iterator):
            return operator.length_hint(thing)
    return None


def _stored_length(thing: Any) -> int | None:
    """Returns the length of an array, a tensor, a list, a tuple or a range, and None for anything else."""
    if isinstance(thing, np.ndarray | torch.Tensor):
        return len(thing) if thing.ndim else None
    if isinstance(thing, list | tuple):
        return objects.stored_length(thing)
    if isinstance(thing, range):
        return (thing.stop - thing.start) // thing.step
    return None


def _stored_samples(container: Any, indices: list[int]) -> list[int]:
    """Returns the hash of the container's item at each of these indices.

    This shows whether loading edits, in place, a sample that the dataset stores.
    """
    hashes = []
    for index in indices:
        if isinstance(container, list | tuple):
            stored = objects.stored_slice(container, slice(index, index + 1))
        else:
            stored = container[index : index + 1]
        # A dataset may store objects that cannot be looked into.
        with contextlib.suppress(Exception):
            hashes.append(fields.hash_of(stored))
    return hashes
