"""Tells whether what a worker has a copy of has changed since the worker started.

There are three ways to look, from the quickest to the most thorough:

1. A glance sees whether an attribute or a variable has been assigned. It is cheap enough for every batch.
2. A snapshot also sees the first items of each container, and a sample of each long array.
3. Once an epoch, the contents of long containers and arrays are hashed too, up to a limit.
"""

import contextlib
import functools
import itertools
import operator
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.script.inside.sample_code import set_by_reading
from loadertune.trial import internals
from loadertune.trial.inspecting.sample_state import SampleState, attribute_names_in

_READS_BY_COMPUTED_NAMES = {"getattr", "hasattr", "vars", "__dict__"}
_SHORT = 24  # A snapshot sees all the items of a container that is no longer than this.
_MOST_GLANCED_AT = 300
_MOST_PICKLED_BYTES = 16 << 20
_MOST_ARRAY_BYTES = 256 << 20
_BYTES_AN_OBJECT = 200  # Hashing one that is not built in takes as long as pickling this many bytes.


class Copies:
    """The state of a dataset and a collate function at the moment when workers got their copies."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._state = SampleState(dataset, collate_fn)
        functions = self._state.users_functions
        if any(_READS_BY_COMPUTED_NAMES.intersection(function.__code__.co_names) for function in functions):
            for thing in self._state.objects:
                self._state.names.update(name for name, _ in objects.attributes_of(thing))
        self._set_by_reading = set_by_reading(self._state)
        self._snapshot = self._state.snapshot()
        self._contents = self._hash_contents()
        self._places = list(itertools.islice(self._places_to_glance_at(), _MOST_GLANCED_AT))
        self._values = self._glance()

    def was_assigned_to(self) -> bool:
        """Returns True if a glance finds another value than the last one did."""
        before = self._values
        self._values = self._glance()
        return any(map(operator.is_not, before, self._values))

    def changed_paths(self, thorough: bool) -> list[str]:
        """Returns the paths of what differs now, nearest first."""
        now = self._state.snapshot()
        changed = [path for path, value in now.items() if self._snapshot.get(path, now) != value]
        if thorough and not changed:
            contents = self._hash_contents()
            changed = [path for path, value in contents.items() if self._contents.get(path, value) != value]
        return changed

    def by_the_script(self, paths: list[str]) -> list[str]:
        """Leaves out what changes whenever this process reads a sample, such as a cache."""
        return [path for path in paths if self._set_by_reading.isdisjoint(attribute_names_in(path))]

    def _glance(self) -> list[Any]:
        return [value_there() for value_there in self._places]

    def _places_to_glance_at(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that gets each value which the sample code reads, nearest first."""
        state = self._state
        for variable in state.variables.values():
            if variable.name not in self._set_by_reading:
                yield variable.value
        watched = state.names - self._set_by_reading
        for path, thing in state.walk():
            if path not in self._snapshot:
                continue
            if type(thing) is dict and len(thing) <= _SHORT:
                name = attribute_names_in(path)[-1]
                keys = [key for key in thing if not state.ignores(name, key)]
                yield from (functools.partial(thing.get, key) for key in keys)
            own = getattr(thing, "__dict__", None)
            if isinstance(own, dict):
                # An attribute may still have its class's default.
                names = watched.intersection([*own, *vars(type(thing))])
                yield from (functools.partial(own.get, name) for name in sorted(names))

    def _hash_contents(self) -> dict[str, int]:
        hasher = _Hasher()
        hashes = {}
        for path, thing in self._state.walk():
            if path not in self._snapshot:
                continue
            is_read_in_part = self._state.ignores(attribute_names_in(path)[-1], None)
            is_long = objects.stored_length(thing) > _SHORT and not is_read_in_part
            if is_long or isinstance(thing, np.ndarray | torch.Tensor):
                hashes[path] = hasher.hash_of(thing)
        return hashes


class _Spent(Exception):
    """Ends a hash that has used up its allowance."""


class _Hasher:
    """Lets pickle go through built-in containers, which it does in C. No code of the user's runs."""

    def __init__(self) -> None:
        self._checksum = 0
        self._pickled_bytes_left = _MOST_PICKLED_BYTES
        self._array_bytes_left = _MOST_ARRAY_BYTES

    def hash_of(self, thing: Any) -> int:
        if isinstance(thing, np.ndarray | torch.Tensor):
            return hash(self._hash_of_array(thing))
        self._checksum = 0
        pickler = _Pickler(self)
        pickler.fast = True  # It then keeps no table of the objects that it has seen.
        with contextlib.suppress(_Spent, RecursionError, ValueError):  # The last two mean a cycle.
            self._spend(0)
            pickler.dump(thing)
        return self._checksum

    def write(self, data: Any) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._spend(len(data))

    def stand_in_for(self, thing: Any) -> Any:
        self._spend(_BYTES_AN_OBJECT)
        if isinstance(thing, np.ndarray | torch.Tensor):
            return self._hash_of_array(thing)
        if isinstance(thing, np.generic):
            return thing.tobytes()
        if callable(thing) or type(thing).__module__.startswith("pathlib"):
            return id(thing)  # A path stores its own text when that is first asked for.
        return [*objects.stored_values(thing), *(value for _, value in objects.attributes_of(thing))]

    def _hash_of_array(self, array: np.ndarray[Any, Any] | torch.Tensor) -> object:
        if isinstance(array, torch.Tensor):
            return id(array), internals.version_of(array)
        is_affordable = array.flags.c_contiguous and array.nbytes <= self._array_bytes_left
        if not is_affordable or array.dtype.hasobject or isinstance(array, np.memmap):
            return id(array)
        self._array_bytes_left -= array.nbytes
        return zlib.crc32(array.reshape(-1).view(np.uint8).data)

    def _spend(self, size: int) -> None:
        self._pickled_bytes_left -= size
        if self._pickled_bytes_left < 0:
            raise _Spent


class _Pickler(pickle.Pickler):
    def __init__(self, hasher: _Hasher) -> None:
        super().__init__(hasher)
        self._hasher = hasher

    def reducer_override(self, thing: Any) -> Any:
        if thing is list:
            return NotImplemented
        return list, (self._hasher.stand_in_for(thing),)
