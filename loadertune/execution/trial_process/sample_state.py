"""The state that a loader's samples depend on: what its sample code reads, judged by name."""

import dis
import functools
import itertools
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from loadertune.execution.trial_process import attributes
from loadertune.execution.trial_process.tracebacks import is_library

MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "add", "sort", "fill", "fill_"}
_ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "collate_fn"}
_PLAIN = (bool, int, float, str, bytes, type(None))
_SHARED_OR_BUSY = ("multiprocessing", "ctypes", "queue", "concurrent")  # the modules of such objects
_MOST_COMPARED = 200_000  # items of one container; a longer one is sampled


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


@functools.cache
def _names(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(step.argval for step in _instructions(code) if step.opname in operations)


def _attributes_read(function: FunctionType) -> frozenset[str]:
    return _names(function.__code__, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def is_memoized(thing: Any) -> bool:
    return isinstance(thing, functools._lru_cache_wrapper)


def methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for base in kind.__mro__:
        for name, member in vars(base).items() if base is not torch.nn.Module else ():
            function = getattr(member, "fget" if isinstance(member, property) else "__func__", member)
            function = function.__wrapped__ if is_memoized(function) else function
            if isinstance(function, FunctionType):
                yield name, function


def _keys_read(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """For each use of an attribute or a global, the text that it is indexed with at once, if any."""
    steps = list(_instructions(code))
    for load, key, use in zip(steps, steps[1:], [*steps[2:], steps[0]], strict=False):
        if load.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            is_indexed = key.opname == "LOAD_CONST" and (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]")
            yield load.argval, key.argval if is_indexed and isinstance(key.argval, str) else None


def words_of(function: FunctionType) -> frozenset[str]:
    """The globals, modules and attributes that it names."""
    return _attributes_read(function) | _names(function.__code__, "LOAD_GLOBAL", "IMPORT_NAME")


class SampleState:
    def __init__(self, dataset: Any, collate_fn: Any = None, leaving_out: Any = None) -> None:
        self._roots = dataset, collate_fn
        left_out = {id(thing) for _, thing in attributes.walk(leaving_out)}
        parts = (thing for _, thing in attributes.walk(*self._roots) if id(thing) not in left_out)
        self.objects = [thing for thing in parts if not isinstance(thing, _PLAIN)]
        self.users_functions: list[FunctionType] = []
        self.methods = [method for kind in set(map(type, self.objects)) for method in methods_of(kind)]
        self.globals: dict[tuple[str, str], dict[str, Any]] = {}  # by file and name, with their module's
        self.names, self.written = set(_ENTRIES), set[str]()
        self._keys: dict[str, set[str | None]] = defaultdict(set)  # None stands for any other use
        self._follow([thing for thing in self.objects if isinstance(thing, FunctionType)])
        self.attributes = {
            name
            for thing in self.objects
            for name, value in getattr(thing, "__dict__", {}).items()
            if name in self.names and not is_shared(value)
        }

    def _follow(self, functions: list[FunctionType]) -> None:
        done: set[FunctionType] = set()
        while waiting := {*functions, *(f for name, f in self.methods if name in self.names)} - done:
            done |= waiting
            for function in waiting:
                self.names |= _attributes_read(function)
                for name, key in _keys_read(function.__code__):
                    self._keys[name].add(key)
                self.written |= _names(function.__code__, "STORE_ATTR", "STORE_GLOBAL")
                file, module = function.__code__.co_filename, function.__globals__
                if is_library(file):
                    continue
                self.users_functions.append(function)
                for name in _names(function.__code__, "LOAD_GLOBAL") & set(module):
                    if isinstance(module[name], FunctionType):
                        functions.append(module[name])
                    elif not (isinstance(module[name], type | ModuleType) or is_shared(module[name])):
                        self.globals[file, name] = module
                    if is_memoized(module[name]) and isinstance(module[name].__wrapped__, FunctionType):
                        functions.append(module[name].__wrapped__)

    def ignores(self, name: str, key: object) -> bool:
        """Whether the mapping of this name, such as a config, is only ever read at other, fixed keys."""
        keys = self._keys.get(name, {None})
        return None not in keys and key not in keys

    def changed_by(self, method: str, depth: int = 2) -> str | None:
        """An attribute that a method of this name writes, if any of the dataset's objects has one."""
        if method in self.names or method in ("__init__", "set_epoch"):  # the data checks call set_epoch
            return None
        for function in (function for name, function in self.methods if name == method):
            read, stored = _attributes_read(function), _names(function.__code__, "STORE_ATTR")
            in_place = read & MUTATORS or _names(function.__code__, "STORE_SUBSCR")
            written = self.attributes & (stored or (read if in_place else frozenset()))
            through = (self.changed_by(name, depth - 1) for name in sorted(read) if depth)
            if found := min(written, default=None) or next(filter(None, through), None):
                return found
        return None

    def snapshot(self) -> dict[str, object]:
        """By path. Only what is reached through attributes that the sample code reads."""
        found: dict[str, object] = {}
        variables = SimpleNamespace(**{name: module.get(name) for (_, name), module in self.globals.items()})
        names, unread = {"", *self.names, *vars(variables)}, list[str]()
        for path, thing in itertools.chain(attributes.walk(*self._roots), attributes.walk(variables)):
            steps = re.sub(r"\[.*?\]", "", path).split(".")
            if is_shared(thing):
                unread.append(f"{path}.")
            elif isinstance(thing, dict) and self.ignores(steps[-1], None) and not path.endswith("]"):
                unread += [f"{path}[{key!r:.30}]" for key in thing if self.ignores(steps[-1], key)]
                read = (value for key, value in thing.items() if not self.ignores(steps[-1], key))
                found.setdefault(path, tuple(map(fingerprint, read)))
            elif names.issuperset(steps) and not path.startswith(tuple(unread)):
                found.setdefault(path, fingerprint(thing))
        return found


def is_shared(thing: Any) -> bool:
    if isinstance(thing, torch.Tensor):
        return bool(thing.is_shared())  # type: ignore[no-untyped-call]
    return isinstance(thing, np.memmap) or type(thing).__module__.startswith(_SHARED_OR_BUSY)


def fingerprint(thing: Any) -> object:
    if isinstance(thing, _PLAIN):
        return repr(thing) if isinstance(thing, float) else thing
    if isinstance(thing, torch.Tensor):
        is_plain = thing.is_cpu and thing.layout == torch.strided and thing.dtype != torch.bfloat16
        return fingerprint(thing.detach().numpy()) if is_plain else id(thing)
    if isinstance(thing, np.ndarray):
        return thing.shape, zlib.crc32(thing.flat[:: 1 + thing.size // _MOST_COMPARED].tobytes())
    if isinstance(thing, list | tuple):
        base: Any = list if isinstance(thing, list) else tuple
        items = attributes.stored(thing, slice(None, None, 1 + base.__len__(thing) // _MOST_COMPARED))
    elif isinstance(thing, dict | set | deque):
        items = list(
            itertools.islice(dict.values(thing) if isinstance(thing, dict) else thing, _MOST_COMPARED)
        )
    else:
        return thing.__code__ if isinstance(thing, FunctionType) else type(thing)
    return len(items), hash(tuple(item if isinstance(item, int | str) else id(item) for item in items))
