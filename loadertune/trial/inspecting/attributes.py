"""Answers questions about the objects in a dataset, so that a finding can name the one at fault."""

import contextlib
import functools
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from loadertune.analysis import objects
from loadertune.trial import seeds
from loadertune.trial.inspecting.walking import GENERATOR_KINDS, LEAVES, PLAIN, Walk

_PLACES_TRIED = 24  # A list is tested for empty places at this many of them.


def walk(dataset: object, collate_fn: object = None) -> Walk:
    """Returns an iterator over the objects inside a dataset, with paths such as `datasets[0].transform`.

    It covers the dataset, whose own path is empty, and the collate function.
    """
    return Walk({"": unwrapped(dataset), "collate_fn": collate_fn})


def unwrapped(dataset: object) -> Any:
    """Returns the user's own dataset, from inside any of our wrappers, such as a cache or a thread pool."""
    while isinstance(dataset, Dataset) and "__wrapped__" in vars(dataset):
        dataset = vars(dataset)["__wrapped__"]
    return dataset


def unsearched(dataset: object, collate_fn: object = None) -> str | None:
    """Returns the path of an object in the dataset that is too large to search in full, or None.

    A random generator or a `set_epoch` method inside it may have been missed.
    """
    whole_walk = walk(dataset, collate_fn)
    for _ in whole_walk:
        if whole_walk.gave_up_at:
            break
    return whole_walk.gave_up_at


def generator_kind(thing: object) -> str | None:
    """Returns a short name for the class of a random generator, or None for any other object.

    `SystemRandom` does not count, since it has no state that workers could duplicate.
    """
    if isinstance(thing, (*PLAIN, random.SystemRandom)):
        return None
    for kind, name in GENERATOR_KINDS.items():
        if isinstance(thing, kind):
            return name
    return None


def generators_in(things: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the random generators among these pairs of a path and an object, by their paths."""
    return {path: thing for path, thing in things if generator_kind(thing)}


def _generator_state(generator: Any) -> bytes:
    """Returns a random generator's state as bytes, which change whenever it is drawn from."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state()
        key_array = state[1]
        return bytes(key_array.tobytes()) + repr(state[2:]).encode()
    if isinstance(generator, random.Random):
        return repr(generator.getstate()).encode()
    return repr(generator.bit_generator.state).encode()


def state_of(dataset: object, collate_fn: object = None) -> dict[str, str]:
    """Returns a dataset's numeric attributes and random generators' states, as text, by attribute path."""
    return state_in(walk(dataset, collate_fn))


def state_in(things: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Returns each number and each random generator's state among these objects, as text and by path.

    `things` has pairs of an attribute path and an object. Comparing two results shows what reading changed.
    """
    state = {}
    counters_of = functools.cache(_counters_in_class)
    for path, thing in things:
        if generator_kind(thing):
            checksum = zlib.crc32(_generator_state(thing))
            state[path] = str(checksum)
        elif isinstance(thing, int | float) and not path.endswith("]"):
            state[path] = repr(thing)
        elif isinstance(thing, torch.Tensor) and thing.ndim == 0 and thing.is_cpu:
            state[path] = repr(thing.item())
        elif not isinstance(thing, LEAVES):
            kind: type = type(thing)
            for name, value in counters_of(kind):
                state.setdefault(objects.path_to(path, name), repr(value))
    return state


def _counters_in_class(kind: type) -> list[tuple[objects.Attribute, int]]:
    """Returns the names and values of the integers in the bodies of a class and its bases.

    A counter such as `epoch = 0` stays in the class body until an instance first advances it.
    """
    counters = []
    for base in kind.__mro__:
        for name, value in vars(base).items():
            if type(value) is int and not name.startswith("__"):
                counters.append((objects.Attribute(name), value))
    return counters


@contextlib.contextmanager
def only_counters_kept(dataset: object) -> Iterator[None]:
    """Undoes the block's assignments to the dataset's attributes, except where an int went up by one.

    This lets us run the end of `__iter__` only to see whether it advances a counter of epochs.
    """
    saved = []
    for _, thing in walk(dataset):
        if not isinstance(thing, LEAVES) and isinstance(getattr(thing, "__dict__", None), dict):
            saved.append((vars(thing), dict(vars(thing))))
    yield
    for now, before in saved:
        for name, old in before.items():
            new = now.get(name)
            has_counted = type(old) is int and type(new) is int and new == old + 1
            if not has_counted:
                now[name] = old


@contextlib.contextmanager
def generators_rewound(dataset: object) -> Iterator[None]:
    """Restores the states of the dataset's own random generators when the block ends."""
    generators = generators_in(walk(dataset)).values()
    states = [seeds.state_of_generator(generator) for generator in generators]
    yield
    for generator, state in zip(generators, states, strict=True):
        seeds.restore_generator(generator, state)


def with_set_epoch(things: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the outermost of these objects that have a `set_epoch` for a script to call, by path."""
    found: dict[str, Any] = {}
    for path, thing in things:
        if not callable(getattr(type(thing), "set_epoch", None)):
            continue
        if not any(outer in found for outer in objects.paths_above(path)):
            found[path] = thing
    return found


def container_sizes(dataset: object) -> dict[str, int]:
    """Returns the size of each list, dict and unbounded functools cache in a dataset, to spot a cache."""
    sizes = {}
    caches_of = functools.cache(_caches_in_class)
    for path, thing in walk(dataset):
        if isinstance(thing, list):
            sizes[path] = _filled(thing)
        elif isinstance(thing, dict):
            sizes[path] = len(thing)
        elif _is_an_unbounded_cache(thing):
            sizes[path] = thing.cache_info().currsize
        kind: type = type(thing)
        for name, size in caches_of(kind):
            sizes[objects.path_to(path, name)] = size
    return sizes


def _caches_in_class(kind: type) -> list[tuple[objects.Attribute, int]]:
    """Returns the name and the number of entries of each method that has an unbounded functools cache."""
    caches = []
    for name, member in vars(kind).items():
        if _is_an_unbounded_cache(member):
            caches.append((objects.Attribute(name), member.cache_info().currsize))
    return caches


def _is_an_unbounded_cache(thing: Any) -> bool:
    """Returns True for a function wrapped by `functools.cache`, or by `lru_cache(maxsize=None)`."""
    return isinstance(thing, functools._lru_cache_wrapper) and thing.cache_info().maxsize is None


def _filled(items: list[Any]) -> int:
    """Returns how many items of a list are not None. It counts them only if a quick look finds a None."""
    length = objects.stored_length(items)
    stride = max(1, length // _PLACES_TRIED)
    tried = objects.stored_slice(items, slice(None, None, stride))
    if all(item is not None for item in tried):
        return length
    return sum(item is not None for item in objects.stored_values(items))


def unshared_tensor_bytes(dataset: object) -> int:
    """Returns the bytes of a dataset's CPU tensors that are not yet in shared memory.

    Spawn and forkserver would move them there. A storage counts once, however many tensors view it.
    """
    sizes = {}
    for _, thing in walk(dataset):
        if not isinstance(thing, torch.Tensor) or thing.layout != torch.strided:
            continue
        if thing.is_cpu and not thing.is_shared():  # type: ignore[no-untyped-call]
            storage = thing.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
