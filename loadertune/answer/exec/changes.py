"""Tells whether a dataset has changed since workers got their copies of it.

The collate function counts as part of the dataset here, and so do the global variables that either reads.
A full comparison would be too slow to repeat often, so there are three, from the quickest to the most exact:

1. The first only sees whether an attribute or a variable has been assigned. It runs before every batch.
2. A snapshot also sees the first items of each container, and a sample of each long array.
3. Once an epoch, the contents of long containers and arrays are hashed too, up to a limit.

What has changed is named by its path from the dataset, such as `transform.size`.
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
from loadertune.script.inside.sample_code import names_set_by_sample_code
from loadertune.trial import internals
from loadertune.trial.inspecting.sample_state import SampleState, attribute_names_in

# Code that uses one of these names may read any attribute, without that attribute's name in its source.
_READS_BY_COMPUTED_NAMES = {"getattr", "hasattr", "vars", "__dict__"}
# A snapshot sees all the items of a container that is no longer than this.
_SHORT_LENGTH = 24
# At most this many attributes and variables are examined for an assignment before each batch.
_MOST_WATCHED_VALUES = 300
# One round of hashing stops after this many bytes of pickled objects, and of arrays.
_MOST_PICKLED_BYTES = 16 * 1024**2
_MOST_ARRAY_BYTES = 256 * 1024**2
# Hashing an object that is not of a built-in type takes as long as pickling this many bytes.
_BYTES_FOR_AN_OBJECT = 200


class DatasetBaseline:
    """The state of a dataset and a collate function at the moment when workers got their copies."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._state = SampleState(dataset, collate_fn)
        if _reads_by_computed_names(self._state):
            for thing in self._state.objects:
                self._state.names.update(name for name, _ in objects.attributes_of(thing))
        self._set_by_reading = names_set_by_sample_code(self._state)
        self._snapshot = self._state.snapshot()
        self._content_hashes = self._hash_contents()
        self._getters = list(itertools.islice(self._getters_of_read_values(), _MOST_WATCHED_VALUES))
        self._last_values = self._watched_values()

    def was_assigned_to(self) -> bool:
        """Returns True if a value that making a sample reads has been assigned anew since the last call.

        It compares only the identities of attributes and variables, so it is quick enough for every batch.
        """
        before = self._last_values
        self._last_values = self._watched_values()
        return any(map(operator.is_not, before, self._last_values))

    def changed_paths(self, thorough: bool) -> list[str]:
        """Returns the paths, such as `transform.size`, of what has changed since workers got their copies.

        Those nearest to the dataset come first. A quick comparison sees only a part of each long container or
        array. If that finds nothing and `thorough` is set, their contents are hashed as well.
        """
        changed = []
        for path, value in self._state.snapshot().items():
            if path not in self._snapshot or self._snapshot[path] != value:
                changed.append(path)
        if changed or not thorough:
            return changed

        for path, content_hash in self._hash_contents().items():
            if path in self._content_hashes and self._content_hashes[path] != content_hash:
                changed.append(path)
        return changed

    def changed_by_the_script(self, paths: list[str]) -> list[str]:
        """Returns these attribute paths without those that reading a sample sets, such as a cache's.

        Workers make such changes for themselves, so only the others leave their copies out of date.
        """
        return [path for path in paths if self._set_by_reading.isdisjoint(attribute_names_in(path))]

    def _watched_values(self) -> list[Any]:
        return [get_value() for get_value in self._getters]

    def _getters_of_read_values(self) -> Iterator[Callable[[], Any]]:
        """Yields a getter for each variable, attribute and short dict's item that making a sample reads.

        Those nearest to the dataset come first. What making a sample itself assigns is left out.
        """
        state = self._state
        for variable in state.variables.values():
            if variable.name not in self._set_by_reading:
                yield variable.value

        watched_names = state.names - self._set_by_reading
        for path, thing in state.walk():
            if path not in self._snapshot:
                continue
            if type(thing) is dict and len(thing) <= _SHORT_LENGTH:
                dict_name = attribute_names_in(path)[-1]
                read_keys = [key for key in thing if not state.ignores(dict_name, key)]
                for key in read_keys:
                    yield functools.partial(thing.get, key)
            own_attributes = getattr(thing, "__dict__", None)
            if isinstance(own_attributes, dict):
                # An attribute may still have its class's default, and be assigned on the object later.
                names = watched_names.intersection([*own_attributes, *vars(type(thing))])
                for name in sorted(names):
                    yield functools.partial(own_attributes.get, name)

    def _hash_contents(self) -> dict[str, int]:
        """Returns a hash of each array and long container in the dataset, by its attribute path.

        The quick snapshot sees only a part of those, and so could miss an edit in place.
        """
        hasher = _Hasher()
        hashes = {}
        for path, thing in self._state.walk():
            if path not in self._snapshot:
                continue
            name = attribute_names_in(path)[-1]
            is_read_only_in_part = self._state.ignores(name, None)
            is_long = objects.stored_length(thing) > _SHORT_LENGTH
            is_an_array = isinstance(thing, np.ndarray | torch.Tensor)
            if is_an_array or (is_long and not is_read_only_in_part):
                hashes[path] = hasher.hash_of(thing)
        return hashes


def _reads_by_computed_names(state: SampleState) -> bool:
    """Returns True if the user's dataset or collate code may read any attribute, as with `getattr`."""
    for function in state.users_functions:
        if _READS_BY_COMPUTED_NAMES.intersection(function.__code__.co_names):
            return True
    return False


class _LimitReached(Exception):
    """Stops the hashing of a container once the limit on pickled bytes has been used up."""


class _Hasher:
    """Hashes containers and arrays, up to one limit for all of them together.

    A container is pickled into this object as if into a file, because pickle goes through built-in
    containers in C. None of the user's code runs.
    """

    def __init__(self) -> None:
        self._checksum = 0
        self._pickled_bytes_left = _MOST_PICKLED_BYTES
        self._array_bytes_left = _MOST_ARRAY_BYTES

    def hash_of(self, thing: Any) -> int:
        """Returns a hash of an array, or of as much of a container as the limit still allows."""
        if isinstance(thing, np.ndarray | torch.Tensor):
            return hash(self._fingerprint_of_array(thing))
        self._checksum = 0
        pickler = _HashingPickler(self)
        pickler.fast = True  # It then keeps no table of the objects that it has seen.
        with contextlib.suppress(_LimitReached, RecursionError, ValueError):  # The last two mean a cycle.
            self._count_against_the_limit(0)  # This raises if earlier containers have used up the limit.
            pickler.dump(thing)
        return self._checksum

    def write(self, data: Any) -> None:
        """Adds pickled bytes to the checksum. The pickler calls this, as it would on a file."""
        self._checksum = zlib.crc32(data, self._checksum)
        self._count_against_the_limit(len(data))

    def stand_in_for(self, thing: Any) -> Any:
        """Returns plain data to hash in place of an object that is not of a built-in type."""
        self._count_against_the_limit(_BYTES_FOR_AN_OBJECT)
        if isinstance(thing, np.ndarray | torch.Tensor):
            return self._fingerprint_of_array(thing)
        if isinstance(thing, np.generic):
            return thing.tobytes()
        if callable(thing) or type(thing).__module__.startswith("pathlib"):
            return id(thing)  # A path stores its own text when that is first asked for, which is no change.
        contents = list(objects.stored_values(thing))
        for _, value in objects.attributes_of(thing):
            contents.append(value)
        return contents

    def _fingerprint_of_array(self, array: np.ndarray[Any, Any] | torch.Tensor) -> object:
        """Returns a value that changes when a tensor or an array does.

        A NumPy array that is too costly to read is known only by its identity, so changes in it are missed.
        """
        if isinstance(array, torch.Tensor):
            return id(array), internals.version_of(array)
        is_affordable = array.flags.c_contiguous and array.nbytes <= self._array_bytes_left
        if not is_affordable or array.dtype.hasobject or isinstance(array, np.memmap):
            return id(array)
        self._array_bytes_left -= array.nbytes
        as_bytes = array.reshape(-1).view(np.uint8)
        return zlib.crc32(as_bytes.data)

    def _count_against_the_limit(self, size: int) -> None:
        """Takes `size` off the bytes that may still be hashed. Raises _LimitReached if too few are left."""
        self._pickled_bytes_left -= size
        if self._pickled_bytes_left < 0:
            raise _LimitReached


class _HashingPickler(pickle.Pickler):
    """Pickles into a hasher, and never calls an object's own `__reduce__` or `__getstate__`."""

    def __init__(self, hasher: _Hasher) -> None:
        super().__init__(hasher)
        self._hasher = hasher

    def reducer_override(self, thing: Any) -> Any:
        """Pickles an object that is not of a built-in type as the call `list(stand_in)`."""
        if thing is list:  # The call that is returned below names this class, which is pickled as usual.
            return NotImplemented
        return list, (self._hasher.stand_in_for(thing),)
