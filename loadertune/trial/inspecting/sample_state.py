"""Finds the code that makes a loader's samples, and the state that this code reads.

If a script changes such state, or a read does, then workers, threads or a cache may deliver other data.
The search starts at methods like `__getitem__` on every object in the dataset. It then follows each attribute
that they read to the methods of that name, and each variable to the function or the objects that it holds,
until it finds no more. Since it goes by names, it may include too much, but it covers branches that rarely
run.
"""

import functools
import itertools
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.analysis.effects import effects_of, names_in
from loadertune.analysis.source import is_library
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.variables import (
    Variable,
    is_the_users_class,
    variables_of_class,
    variables_of_function,
)
from loadertune.trial.inspecting.walking import PLAIN, Walk

# Sample code begins at the methods with these names.
ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "collate_fn"}
# Workers see a change to an object from one of these modules, or else it changes all the time.
_SHARED_OR_BUSY = ("multiprocessing", "ctypes", "queue", "concurrent")
_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_MOST_COMPARED = 200_000  # Of a container with more items than this, only a sample is compared.
_INDEXING = re.compile(r"\[.*?\]")


def is_memoized(thing: Any) -> bool:
    """Returns True for a function that `functools.cache` or `functools.lru_cache` has wrapped."""
    return isinstance(thing, functools._lru_cache_wrapper)


def methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yields the names and functions of a class's methods and properties, with the inherited ones."""
    for base in kind.__mro__:
        if base is torch.nn.Module:
            continue  # Its methods read and write the hooks and parameters of every module.
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)  # This unwraps a static method or a class method.
            if isinstance(member, property):
                function = member.fget
            function = _without_cache(function)
            if isinstance(function, FunctionType):
                yield name, function


def _without_cache(thing: Any) -> Any:
    """Returns the function inside a `functools` cache, or else the object as it is."""
    if is_memoized(thing):
        return thing.__wrapped__
    return thing


def _place_of(function: FunctionType) -> tuple[str, int]:
    """Returns the file and the line at which a function is defined."""
    return function.__code__.co_filename, function.__code__.co_firstlineno


def attribute_names_in(path: str) -> list[str]:
    """Returns `["steps", "size"]` for the path `steps[0].size`."""
    return _INDEXING.sub("", path).split(".")


class SampleState:
    """Finds the code that makes a loader's samples, and the attributes and variables that it reads.

    The constructor does the whole search. Objects inside `leaving_out` do not count.
    """

    def __init__(self, dataset: Any, collate_fn: Any = None, leaving_out: Any = None) -> None:
        self._dataset = attributes.unwrapped(dataset)
        self._collate_fn = collate_fn
        # The objects in the dataset, in the collate function, and in the variables that their code uses.
        self.objects: list[Any] = []
        self.methods: list[tuple[str, FunctionType]] = []
        self.users_functions: list[FunctionType] = []  # The sample code that is not a library's.
        self.names = set(ENTRIES)  # The names of the attributes and methods that the sample code reads.
        self.written: set[str] = set()  # The names of the attributes and globals that it assigns.
        # For the file and the name of each global variable that it reads, all the globals of that module.
        self.globals: dict[tuple[str, str], dict[str, Any]] = {}
        # The variables outside the dataset that it uses, each by the path at which `walk` gives it.
        self.variables: dict[str, Variable] = {}

        # The fixed keys at which it indexes each name. None stands for any other use of that name.
        self._keys: dict[str, set[str | None]] = defaultdict(set)
        self._known_ids = {id(thing) for _, thing in attributes.walk(leaving_out)}
        self._known_variables: set[tuple[int, str]] = set()
        self._classes: set[type] = set()
        self._class_variables: list[Variable] = []
        self._functions: set[FunctionType] = set()
        self._names_of_functions: dict[int, list[tuple[str, Any]]] = defaultdict(list)
        self._looks_up_names = False  # True if the user's code gets attributes by computed names.
        self._add_objects(attributes.walk(dataset, collate_fn))
        self._add_code(collate_fn)
        self._follow_sample_code()

        # The sample code reads attributes with these names, and each worker has its own copy of their values.
        self.attributes: set[str] = set()
        held = [(variable.name, variable.value()) for variable in self._class_variables]
        for thing in self.objects:
            held += objects.attributes_of(thing)
        for name, value in held:
            if name in self.names and not is_shared(value):
                self.attributes.add(str(name))

    def walk(self) -> Walk:
        """Returns an iterator over the objects that each worker has a copy of, with their attribute paths.

        They are in the dataset, in `collate_fn`, and in the globals and closure variables that their code
        uses.
        """
        roots = {"": self._dataset, "collate_fn": self._collate_fn}
        for path, variable in self.variables.items():
            roots[path] = variable.value()
        return Walk(roots)

    def _add_objects(self, walk: Walk) -> None:
        """Records each new object among these, with its class and any function that it is or holds."""
        for _, thing in walk:
            if isinstance(thing, PLAIN) or id(thing) in self._known_ids:
                continue
            self._known_ids.add(id(thing))
            self.objects.append(thing)
            self._add_class(type(thing))
            if is_the_users_class(type(thing)):
                self._note_functions_in(thing)
            if id(thing) not in self._names_of_functions:
                self._add_code(thing)

    def _note_functions_in(self, owner: Any) -> None:
        """Records the functions in an object's attributes, by the attributes' names.

        Such a function is taken to run for a sample only once the loading code is seen to read that
        attribute.
        """
        for name, value in objects.attributes_of(owner):
            if isinstance(value, FunctionType | MethodType):
                self._names_of_functions[id(value)].append((name, value))

    def _add_class(self, kind: type) -> None:
        """Records the methods and the class variables of a class, the first time that it is met."""
        if kind not in self._classes:
            self._classes.add(kind)
            self.methods += methods_of(kind)
            self._class_variables += variables_of_class(kind)

    def _add_code(self, thing: Any) -> None:
        """Records a function, or the methods of a user's class, as code that may run to load a sample."""
        if isinstance(thing, MethodType):
            thing = thing.__func__
        thing = _without_cache(thing)
        if isinstance(thing, FunctionType):
            self._functions.add(thing)
        elif isinstance(thing, type) and is_the_users_class(thing):
            self._add_class(thing)

    def _follow_sample_code(self) -> None:
        """Finds all the code that may run to load a sample, starting from `__getitem__` and the like.

        It follows each function to the methods and variables that it names, until it finds no new code.
        """
        done: set[FunctionType] = set()
        while True:
            for variable in list(self._class_variables):
                if variable.name in self.names or variable.name in self.written:
                    self._add_variable(variable)
            for name, function in itertools.chain.from_iterable(self._names_of_functions.values()):
                if name in self.names or self._looks_up_names:
                    self._add_code(function)
            for name, method in self.methods:
                if name in self.names:
                    self._functions.add(method)
            waiting = self._functions - done
            if not waiting:
                return
            done |= waiting
            # Every process must find the variables in one order, so that they get the same paths.
            for function in sorted(waiting, key=_place_of):
                self._follow(function)

    def _follow(self, function: FunctionType) -> None:
        """Records the names that a function reads and assigns, and its variables if the user wrote it."""
        self._add_code(vars(function).get("__wrapped__"))  # A library's decorator may hide the user's code.
        if vars(function).get("cached_as") is function:
            return  # This is the decorator that `loadertune decorator` prints, whose store workers share.
        is_the_users = not is_library(function.__code__.co_filename) or function.__module__ == "__main__"
        effects = effects_of(function)
        attributes_read = names_in(effects.reads, "attribute")
        if not is_the_users:
            # A library that builds its own objects does not build the user's.
            attributes_read -= {"__init__"}
        self.names |= attributes_read
        self.written |= names_in(effects.assignments, "attribute", "global", "closure")
        for read in effects.reads:
            if read.scope in ("attribute", "global", "closure"):
                self._keys[read.name].add(read.key)
        if not is_the_users:
            return

        self.users_functions.append(function)
        if not effects.words.isdisjoint({"getattr", "vars", "__dict__"}):
            self._looks_up_names = True
        for variable in variables_of_function(function):
            self._add_variable(variable)
            value = variable.value()
            is_a_global = variable.holder is function.__globals__
            if is_a_global and not isinstance(value, _CODE) and not is_shared(value):
                self.globals[function.__code__.co_filename, variable.name] = variable.holder

    def _add_variable(self, variable: Variable) -> None:
        """Records a global, class or closure variable that loading uses, and the code or objects it holds.

        A variable that holds state gets a path, which is made unique if its name is taken.
        """
        if variable.identity in self._known_variables:
            return
        self._known_variables.add(variable.identity)
        value = variable.value()
        self._add_code(value)
        keeps_attributes = isinstance(value, FunctionType) and bool(vars(value))
        if isinstance(value, _CODE) and not keeps_attributes:
            return

        own_attributes = {name for name, _ in objects.attributes_of(self._dataset)}
        path = variable.label
        if path in self.variables or path in own_attributes or path == "collate_fn":
            path += f"[{len(self.variables)}]"
        self.variables[path] = variable
        self._add_objects(Walk({path: value}))

    def ignores(self, name: str, key: object) -> bool:
        """Returns True if the code that loads a sample cannot read this key of the dict called `name`.

        That is so for a mapping such as a config, which the code indexes only at other, constant keys.
        """
        keys = self._keys.get(name, {None})
        return None not in keys and key not in keys

    def with_class_defaults(self) -> Iterator[tuple[str, Any]]:
        """Yields the path and value of each object in the dataset, and of the class defaults that it uses.

        An attribute such as `mosaic = True` stays in the class body until it is first set on the object.
        """
        defaults_of = functools.cache(_plain_class_variables)
        for path, thing in self.walk():
            yield path, thing
            kind: type = type(thing)
            for variable in defaults_of(kind):
                if variable.name not in getattr(thing, "__dict__", ()):
                    yield objects.path_to(path, objects.Attribute(variable.name)), variable.value()

    def snapshot(self) -> dict[str, object]:
        """Returns a fingerprint of each value that loading a sample can read, by its attribute path.

        Comparing two snapshots shows what has changed between them. Values in shared memory are left out,
        since workers see those change.
        """
        names = {"", *self.names}
        for path in self.variables:
            names.update(attribute_names_in(path))
        found: dict[str, object] = {}
        unread: set[str] = set()  # What lies at or below these paths does not count.
        for path, thing in self.with_class_defaults():
            steps = attribute_names_in(path)
            name = steps[-1]
            is_a_named_dict = isinstance(thing, dict) and not path.endswith("]")
            if path and is_shared(thing):
                unread.add(path)
            elif is_a_named_dict and self.ignores(name, None):
                # The code reads this dict only at constant keys, so only their values count.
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


def _plain_class_variables(kind: type) -> list[Variable]:
    """Returns a class's variables that hold a number, a string or None. A subclass's hides its base's."""
    nearest: dict[str, Variable] = {}
    for variable in variables_of_class(kind):
        nearest.setdefault(variable.name, variable)
    return [variable for variable in nearest.values() if isinstance(variable.value(), PLAIN)]


def is_shared(thing: Any) -> bool:
    """Returns True if workers use this very object and not a copy, as with a tensor in shared memory."""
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
        if not fits_numpy:
            return id(thing)
        return fingerprint(thing.detach().numpy())
    if isinstance(thing, np.ndarray):
        stride = 1 + thing.size // _MOST_COMPARED
        some_numbers = thing.flat[::stride]
        return thing.shape, zlib.crc32(some_numbers.tobytes())
    if isinstance(thing, FunctionType):
        return thing.__code__
    if isinstance(thing, list | tuple):
        stride = 1 + objects.stored_length(thing) // _MOST_COMPARED
        items = objects.stored_slice(thing, slice(None, None, stride))
    elif isinstance(thing, dict | set | deque):
        items = list(itertools.islice(objects.stored_values(thing), _MOST_COMPARED))
    else:
        return type(thing)
    # Integers and strings are compared by value, and any other item by its identity.
    identities = [item if isinstance(item, int | str) else id(item) for item in items]
    return len(items), hash(tuple(identities))
