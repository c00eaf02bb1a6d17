"""Finds the code that makes a loader's samples, and the state that this code reads.

If a script changes such state, or a read does, then workers, threads or a cache may deliver other data.
The search starts at methods like `__getitem__` on every object in the dataset. It then follows each attribute
that they read to the methods of that name, and each global to the user's function of that name, until it
finds no more. Since it goes by names, it may include too much, but it covers branches that rarely run.
"""

import functools
import itertools
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.analysis.effects import effects_of, names_in
from loadertune.analysis.source import is_library
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.walking import PLAIN

_ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "collate_fn"}
# Workers see a change to an object from one of these modules, or else it changes all the time.
_SHARED_OR_BUSY = ("multiprocessing", "ctypes", "queue", "concurrent")
_MOST_COMPARED = 200_000  # Of a container with more items than this, only a sample is compared.
_INDEXING = re.compile(r"\[.*?\]")


def is_memoized(thing: Any) -> bool:
    return isinstance(thing, functools._lru_cache_wrapper)


def methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yields the names and functions of a class's methods and properties, with the inherited ones."""
    for base in kind.__mro__:
        if base is torch.nn.Module:
            continue  # Its methods read and write the hooks and parameters of every module.
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            function = _without_cache(function)
            if isinstance(function, FunctionType):
                yield name, function


def _without_cache(thing: Any) -> Any:
    return thing.__wrapped__ if is_memoized(thing) else thing


def attribute_names_in(path: str) -> list[str]:
    """Returns `["steps", "size"]` for the path `steps[0].size`."""
    return _INDEXING.sub("", path).split(".")


class SampleState:
    """What one loader's sample code is, and what it reads. Objects inside `leaving_out` do not count."""

    def __init__(self, dataset: Any, collate_fn: Any = None, leaving_out: Any = None) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn
        left_out = {id(thing) for _, thing in attributes.walk(leaving_out)}
        self.objects: list[Any] = []
        for _, thing in attributes.walk(dataset, collate_fn):
            if id(thing) not in left_out and not isinstance(thing, PLAIN):
                self.objects.append(thing)
        self.methods: list[tuple[str, FunctionType]] = []
        for kind in {type(thing) for thing in self.objects}:
            self.methods += methods_of(kind)

        self.users_functions: list[FunctionType] = []  # The sample code that is not a library's.
        self.names = set(_ENTRIES)  # The names of the attributes and methods that the sample code reads.
        self.written: set[str] = set()  # The names of the attributes and globals that it assigns.
        # For the file and the name of each global variable that it reads, all the globals of that module.
        self.globals: dict[tuple[str, str], dict[str, Any]] = {}
        # The fixed keys at which it indexes each name. None stands for any other use of that name.
        self._keys: dict[str, set[str | None]] = defaultdict(set)
        self._follow_sample_code()

        self.attributes: set[str] = set()  # The names that it reads of which each worker has its own copy.
        for thing in self.objects:
            for name, value in objects.attributes_of(thing):
                if name in self.names and not is_shared(value):
                    self.attributes.add(str(name))

    def _follow_sample_code(self) -> None:
        found = {thing for thing in self.objects if isinstance(thing, FunctionType)}
        done: set[FunctionType] = set()
        while True:
            found.update(function for name, function in self.methods if name in self.names)
            waiting = found - done
            if not waiting:
                return
            done |= waiting
            for function in waiting:
                self._note_effects(function)
                if not is_library(function.__code__.co_filename):
                    self.users_functions.append(function)
                    found.update(self._note_globals(function))

    def _note_effects(self, function: FunctionType) -> None:
        effects = effects_of(function)
        self.names |= names_in(effects.reads, "attribute")
        self.written |= names_in(effects.assignments, "attribute", "global")
        for read in effects.reads:
            if read.scope in ("attribute", "global"):
                self._keys[read.name].add(read.key)

    def _note_globals(self, function: FunctionType) -> list[FunctionType]:
        """Records the global variables that a function reads, and returns the global functions."""
        module = function.__globals__
        helpers = []
        for name in names_in(effects_of(function).reads, "global") & module.keys():
            value = module[name]
            if isinstance(_without_cache(value), FunctionType):
                helpers.append(_without_cache(value))
            if not isinstance(value, FunctionType | type | ModuleType) and not is_shared(value):
                self.globals[function.__code__.co_filename, name] = module
        return helpers

    def ignores(self, name: str, key: object) -> bool:
        """Returns True if the mapping of this name, such as a config, is only read at other, fixed keys."""
        keys = self._keys.get(name, {None})
        return None not in keys and key not in keys

    def changed_by(self, method: str, depth: int = 2) -> str | None:
        """Returns an attribute that samples depend on and that a method of this name writes, if any."""
        # The sample code's own writes are for the data checks to judge, and those also call set_epoch.
        if method in self.names or method in ("__init__", "set_epoch"):
            return None
        for name, function in self.methods:
            if name != method:
                continue
            effects = effects_of(function)
            read = names_in(effects.reads, "attribute")
            written = names_in(effects.assignments, "attribute")
            if not written and effects.may_change_in_place:
                written = read
            if written & self.attributes:
                return min(written & self.attributes)
            if depth == 0:
                continue
            for other_method in sorted(read):
                changed = self.changed_by(other_method, depth - 1)
                if changed:
                    return changed
        return None

    def snapshot(self) -> dict[str, object]:
        """Returns a fingerprint for each path whose attributes are all read by the sample code."""
        variables = {name: module.get(name) for (_, name), module in self.globals.items()}
        names = {"", *self.names, *variables}
        in_dataset = attributes.walk(self._dataset, self._collate_fn)
        in_globals = attributes.walk(SimpleNamespace(**variables))
        found: dict[str, object] = {}
        unread: set[str] = set()  # What lies at or below these paths does not count.
        for path, thing in itertools.chain(in_dataset, in_globals):
            steps = attribute_names_in(path)
            name = steps[-1]
            if path and is_shared(thing):
                unread.add(path)
            elif isinstance(thing, dict) and self.ignores(name, None) and not path.endswith("]"):
                fingerprints = []
                for key, value in objects.stored_items(thing):
                    if self.ignores(name, key):
                        unread.add(objects.path_to(path, key))
                    else:
                        fingerprints.append(fingerprint(value))
                found.setdefault(path, tuple(fingerprints))
            elif names.issuperset(steps) and unread.isdisjoint([path, *objects.paths_above(path)]):
                found.setdefault(path, fingerprint(thing))
        return found


def is_shared(thing: Any) -> bool:
    """Returns True if workers use the object itself, and not a copy."""
    if isinstance(thing, torch.Tensor):
        return bool(thing.is_shared())  # type: ignore[no-untyped-call]
    return isinstance(thing, np.memmap) or type(thing).__module__.startswith(_SHARED_OR_BUSY)


def fingerprint(thing: Any) -> object:
    """Returns a value that differs once the object has changed. It does not look into a container's items."""
    if isinstance(thing, float):
        return repr(thing)  # NaN does not equal itself, but its text does.
    if isinstance(thing, PLAIN):
        return thing
    if isinstance(thing, torch.Tensor):
        fits_numpy = thing.is_cpu and thing.layout == torch.strided and thing.dtype != torch.bfloat16
        return fingerprint(thing.detach().numpy()) if fits_numpy else id(thing)
    if isinstance(thing, np.ndarray):
        stride = 1 + thing.size // _MOST_COMPARED
        return thing.shape, zlib.crc32(thing.flat[::stride].tobytes())
    if isinstance(thing, FunctionType):
        return thing.__code__
    if isinstance(thing, list | tuple):
        stride = 1 + objects.stored_length(thing) // _MOST_COMPARED
        items = objects.stored_slice(thing, slice(None, None, stride))
    elif isinstance(thing, dict | set | deque):
        items = list(itertools.islice(objects.stored_values(thing), _MOST_COMPARED))
    else:
        return type(thing)
    identities = tuple(item if isinstance(item, int | str) else id(item) for item in items)
    return len(items), hash(identities)
