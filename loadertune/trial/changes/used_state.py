"""Says which live objects and variables a loader's samples depend on.

`SampleState` knows the names that the sample code reads. This module follows those names from the dataset,
the collate function and their variables to the objects that they stand for. What lies in shared memory is
left out, because workers see it change.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from loadertune.analysis import objects
from loadertune.analysis.effects import effects_of, names_in
from loadertune.analysis.source import is_library
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, attribute_names_in, is_shared
from loadertune.trial.inspecting.walking import PLAIN

_NOT_STATE = (*PLAIN, type, ModuleType)
_CALLED_BY_PYTHON = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
_MOST_ITEMS = 2000  # The later items of a container are not followed.
_HOLDING_DEPTH = 4  # This reaches the dataset in `trainer.loaders["train"].dataset`.
_MOST_HELD = 5000  # A search for the dataset inside an object looks at this many objects on each level.
_MOST_HELD_ITEMS = 100  # That search looks at this many items of each container.


def is_the_users(function: FunctionType) -> bool:
    """Returns True for a function from the user's script or modules, and False for a library's."""
    return function.__module__ == "__main__" or not is_library(function.__code__.co_filename)


def copied_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Returns a model's parameters and buffers outside shared memory, of which each worker has a copy."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return [tensor for tensor in tensors if not is_shared(tensor)]


class UsedState:
    """The live objects and variables that a loader's samples depend on. Workers have copies of them."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.state = SampleState(dataset, collate_fn)
        self._own_ids = {id(thing) for thing in self.state.objects if not isinstance(thing, _NOT_STATE)}
        self._classes: set[type] = set()
        for thing in self.state.objects:
            self._classes.update(type(thing).__mro__)
        self._variables = {variable.identity for variable in self.state.variables.values()}
        self._holders: dict[int, tuple[Any, bool]] = {}  # The object is kept, so that its id stays its own.

        self.names = set(self.state.names)  # These are the attributes and methods that reading uses.
        self.users_words: set[str] = set()  # The user's own sample code reads these names.
        self.names_set_by_sample_code: set[str] = set()  # It assigns these names, or changes them in place.
        # These are the file and the name of each global and each closure variable that it reads.
        self.globals: set[tuple[str, str]] = set()
        self.closure_variables: set[tuple[str, str]] = set()
        for function in self.state.users_functions:
            self._note_names(function)

        # By its id, this has each object that reading uses, and a path to it such as `steps[0].policy`.
        self.paths: dict[int, str] = {}
        self.objects: list[Any] = []
        self.models: dict[str, torch.nn.Module] = {}  # These are the outermost modules among them, by path.
        roots = {"": attributes.unwrapped(dataset), "collate_fn": collate_fn}
        for path, variable in self.state.variables.items():
            roots[path] = variable.value()
        self._follow(roots)

    def _note_names(self, function: FunctionType) -> None:
        """Records the attributes, globals and closure variables that a function reads or writes."""
        effects = effects_of(function)
        file = function.__code__.co_filename
        self.users_words |= effects.words
        if "getattr" in effects.words:
            # Any string in the function may be the name that it gives to `getattr`.
            self.names.update(text for text in function.__code__.co_consts if isinstance(text, str))
        self.names_set_by_sample_code |= names_in(effects.writes, "attribute", "global", "closure")
        self.globals |= {(file, name) for name in names_in(effects.reads, "global")}
        self.closure_variables |= {(file, name) for name in function.__code__.co_freevars}

    def _follow(self, roots: dict[str, Any]) -> None:
        """Records each object that loading a sample can reach from `roots`, with its shortest path."""
        waiting = deque(roots.items())
        while waiting:
            path, thing = waiting.popleft()
            if id(thing) in self.paths or isinstance(thing, _NOT_STATE) or is_shared(thing):
                continue
            if isinstance(thing, torch.nn.Module):
                waiting += self._add_model(path, thing)
            else:
                self._add(path, thing)
                waiting += self._used_children(path, thing)

    def _add(self, path: str, thing: Any) -> None:
        """Records that samples depend on this object, which is reached by this path."""
        self.paths[id(thing)] = path
        self._own_ids.add(id(thing))
        self.objects.append(thing)

    def _used_children(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        """Yields the path and the value of each attribute or item of an object that samples may use."""
        if isinstance(thing, functools.partial):
            for passed_on in (thing.func, *thing.args, *thing.keywords.values()):
                yield path, passed_on
            return
        name = _last_name_in(path)
        for key, child in objects.children(thing, as_stored=True, most_items=_MOST_ITEMS):
            if isinstance(thing, MethodType):
                yield path, child
            elif isinstance(key, objects.Attribute):
                if key in self.names:
                    yield objects.path_to(path, key), child
            elif id(child) in self._own_ids and not self._is_an_unread_key(name, key, path):
                yield objects.path_to(path, key), child

    def _is_an_unread_key(self, name: str, key: Any, path: str) -> bool:
        """Returns True if loading a sample reads the dict called `name` only at other keys than this one."""
        return not path.endswith("]") and self.state.ignores(name, key)

    def _add_model(self, path: str, model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
        """Records that samples depend on a model and its weights, and yields its other used attributes.

        If loading uses only parts of the model, as in `self.model.encoder`, only those are yielded.
        """
        parts = self._only_parts_taken(_last_name_in(path), model)
        if parts:
            self._add(path, model)
            for name, part in parts.items():
                yield objects.path_to(path, objects.Attribute(name)), part
            return
        self.models[path] = model
        for tensor in copied_tensors(model):
            self._add(path, tensor)
        for name, module in model.named_modules():
            self._add(path, module)
            inner_path = f"{path}.{name}".strip(".")
            for child_path, child in self._used_children(inner_path, module):
                is_torchs_table = _last_name_in(child_path) in _tables_of_a_module()
                if not is_torchs_table:
                    yield child_path, child

    def _only_parts_taken(self, name: str, model: torch.nn.Module) -> dict[str, Any]:
        """Returns the parts of a model that loading a sample uses, by name, if it never uses the whole.

        That is so if every use of `name` is like `self.model.encoder`. Otherwise the result is empty.
        """
        uses = 0
        taken = []
        for function in self.state.users_functions:
            for read in effects_of(function).reads:
                if read.name == name:
                    uses += 1
                elif read.owner.rpartition(".")[2] == name:
                    taken.append(read.name)
        stored = {**vars(model), **dict(model.named_children())}
        if uses != len(taken) or not stored.keys() >= set(taken):
            return {}
        return {part: stored[part] for part in taken}

    def name_of(self, thing: Any) -> str | None:
        """Returns the name of the attribute or variable through which samples use an object, or None."""
        path = self.paths.get(id(thing))
        if path is None:
            path = self._path_of_the_same_memory(thing)
        if path is None:
            return None
        return _last_name_in(path) or "dataset"

    def _path_of_the_same_memory(self, thing: Any) -> str | None:
        """Returns the path of an array or tensor that samples use and that shares memory with this one."""
        extent = _extent_in_memory(thing)
        if extent is None:
            return None
        for used in self.objects:
            other = _extent_in_memory(used)
            if other is not None and other.start < extent.stop and extent.start < other.stop:
                return self.paths[id(used)]
        return None

    def place_of_reading(self, path: str) -> tuple[str, int] | None:
        """Returns the file and line at which the dataset's code reads the attribute at this path, or None.

        For a path such as `steps[0].size` it looks for `size` first, and then for the names before it.
        """
        for name in reversed(attribute_names_in(path)):
            for function in self.state.users_functions:
                for read in effects_of(function).reads:
                    if read.name == name:
                        return read.file, read.line
        return None

    def is_own(self, thing: Any) -> bool:
        """Returns True for an object in the dataset or its variables, unless it lies in shared memory.

        Each worker has a copy of such an object, whether its samples use it or not.
        """
        return id(thing) in self._own_ids and not is_shared(thing)

    def reads_attribute(self, owner: Any, name: str) -> bool:
        """Returns True if samples may depend on this attribute of an object, a class or a module."""
        if isinstance(owner, ModuleType):
            is_read_inside = (vars(owner).get("__file__"), name) in self.globals
            return is_read_inside or (id(vars(owner)), name) in self._variables
        if isinstance(owner, type):
            is_a_class_in_use = owner in self._classes or (id(owner), name) in self._variables
            return is_a_class_in_use and name in self.names
        return self.is_own(owner) and name in self.names

    def attributes_read(self, owner: Any) -> list[str]:
        """Returns the attributes that an object, a class or a module holds, and that samples may read."""
        if isinstance(owner, type):
            names = list(vars(owner))
        else:
            names = [str(name) for name, _ in objects.attributes_of(owner)]
            names += [name for name in self.state.attributes if hasattr(type(owner), name)]
        return [name for name in names if self.reads_attribute(owner, name) and not name.startswith("__")]

    def is_reading(self, owner: Any, method: str) -> bool:
        """Returns True if the method of this name on `owner` may run while a sample is loaded.

        It goes by the names that the loading code uses. If only a library's code uses a name such as
        `update`, the user's method of that name counts only if its class inherits the name from a library.
        """
        if method not in self.names:
            return False
        if method in _CALLED_BY_PYTHON or method in self.users_words:
            return True
        for base in type(owner).__mro__:
            member = vars(base).get(method)
            if isinstance(member, FunctionType) and not is_the_users(member):
                return True
        return False

    def leads_to_used_state(self, holder: Any) -> bool:
        """Returns True if samples depend on this object, or on one a few attributes or items inside it."""
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder, self._leads_to_a_used_object(holder)
        _, is_held = self._holders[id(holder)]
        return is_held

    def _leads_to_a_used_object(self, holder: Any) -> bool:
        """Returns True if a breadth-first search from `holder` soon meets an object that samples use."""
        level = [holder]
        for _ in range(_HOLDING_DEPTH + 1):
            level = [thing for thing in level[:_MOST_HELD] if not isinstance(thing, _NOT_STATE)]
            if any(id(thing) in self.paths and not isinstance(thing, tuple) for thing in level):
                return True
            children = []
            for thing in level:
                for _, child in objects.children(thing, as_stored=True, most_items=_MOST_HELD_ITEMS):
                    children.append(child)
            level = children
        return False


def _last_name_in(path: str) -> str:
    """Returns `size` for the path `steps[0].size`, and `steps` for the path `steps[0]`."""
    return attribute_names_in(path)[-1]


def _extent_in_memory(thing: Any) -> range | None:
    """Returns the addresses between an array's or a CPU tensor's first item and its last."""
    if isinstance(thing, np.ndarray):
        address = thing.ctypes.data
        strides = list(thing.strides)
    elif isinstance(thing, torch.Tensor) and type(thing) is torch.Tensor and _is_dense_on_the_cpu(thing):
        address = thing.data_ptr()
        strides = [stride * thing.element_size() for stride in thing.stride()]
    else:
        return None
    if 0 in thing.shape:
        return None
    # A stride may be negative, so a dimension may reach below the first item's address.
    spans = [(length - 1) * stride for length, stride in zip(thing.shape, strides, strict=True)]
    first = address + sum(span for span in spans if span < 0)
    last = address + sum(span for span in spans if span > 0)
    return range(first, last + 1)


def _is_dense_on_the_cpu(tensor: torch.Tensor) -> bool:
    """Returns True for an ordinary CPU tensor, whose address and strides say where its numbers are."""
    return tensor.device.type == "cpu" and tensor.layout is torch.strided and not tensor.is_nested


@functools.cache
def _tables_of_a_module() -> frozenset[str]:
    """Returns the attributes that every module has, in which torch keeps its weights and its hooks."""
    return frozenset(vars(torch.nn.Module()))
