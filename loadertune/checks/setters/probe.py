"""Searches the user's classes in a dataset for a method that a script could call to change the samples.

A library's classes have setters whether or not anyone calls them, so only the user's own code counts. Neither
does a method that belongs to building the dataset, to reading it, to starting a worker or to shutting down.
"""

import ast
import os
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset

from loadertune.analysis import objects, source
from loadertune.analysis.effects import effects_of
from loadertune.checks.setters.judge import Changeable
from loadertune.protocol.probing import Probe, ProbedLoader
from loadertune.trial.changes import models
from loadertune.trial.changes.blocks import Place
from loadertune.trial.changes.search import WriteSearch, property_setters_of
from loadertune.trial.changes.used_state import UsedState, is_the_users
from loadertune.trial.inspecting.sample_state import SampleState, methods_of
from loadertune.trial.inspecting.variables import is_the_users_class

# A script calls methods with these names before or after all its epochs, if it calls them at all.
_NOT_BETWEEN_EPOCHS = re.compile(
    r"_.*|load_state_dict|setup|prepare_data|download|to|cuda|cpu|share_memory_?"
    r"|open|connect|close|disconnect|shutdown|teardown|cleanup|release"
)
# `__init__` often calls a setter for its first value, so a name like these outweighs that call.
_NAMED_LIKE_A_SETTER = re.compile(
    r"(set|update|change|switch|enable|disable|(re)?shuffle|resample|relabel|resize|refresh|reset|on|next)"
    r"(_\w+|[A-Z]\w*)?"
)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


class SetterProbe(Probe):
    """Looks in the dataset for a model that will be trained, or for a method that changes the samples."""

    def find_hazard(self, probed: ProbedLoader) -> Changeable | None:
        """Returns the first trainable model or setter method that could change the samples, or None.

        Workers have their own copy of the dataset, so they would miss such a change during training.
        """
        loader = probed.loader
        used = UsedState(loader.dataset, loader.collate_fn)
        has_workers = loader.num_workers > 0
        model = models.in_an_optimizer(used)
        if model is None:
            model = models.ready_to_train(used)
        if model is not None:
            place = _format_place(used.place_of_reading(model))
            return Changeable(model or "dataset", place, None, has_workers, loader.persistent_workers)

        search = WriteSearch(used, by_name={})
        called_by_workers = SampleState(None, loader.worker_init_fn).names
        for name, function, owner in _candidates(used, search.examples):
            if name in called_by_workers:
                continue
            for write in search.from_function(function, owner):
                # Without being given a value, a method can only empty a cache or drop a handle.
                is_set_by_samples = write.name in used.names_set_by_sample_code
                only_resets = is_set_by_samples and not _takes_a_value(function, owner)
                if not only_resets:
                    place = _format_place((write.file, write.line))
                    return Changeable(write.name, place, name, has_workers, loader.persistent_workers)
        return None


def _candidates(used: UsedState, examples: dict[type, list[Any]]) -> Iterator[tuple[str, FunctionType, Any]]:
    """Yields each function that a training script may call to change the dataset, with its name and owner.

    `used` has the objects and variables that loading uses, and `examples` has instances of each class. The
    owner is the function's `self` or `cls`, or None.
    """
    for kind, things in examples.items():
        for name, function in _methods_for_scripts(used, kind, things[0]):
            member = _member(kind, name)
            if isinstance(member, staticmethod):
                yield name, function, None
            elif isinstance(member, classmethod):
                yield name, function, kind
            else:
                for thing in things:
                    yield name, function, thing
    yield from _methods_of_helper_classes(used)
    for name, function in (*_module_level_setters(used), *_held_functions(used)):
        yield name, function, None


def _methods_for_scripts(used: UsedState, kind: type, example: Any) -> Iterator[tuple[str, FunctionType]]:
    """Yields the user's methods and property setters of a class that a script may call between epochs.

    `example` is an instance of the class `kind`.
    """
    methods = [(name, function) for name, function in methods_of(kind) if is_the_users(function)]
    called_to_build = _called_by_constructors(methods)
    for name, function in methods:
        if isinstance(_member(kind, name), property):
            continue
        is_a_helper = name in called_to_build and not _NAMED_LIKE_A_SETTER.fullmatch(name)
        sets_a_sample = name == "__setitem__" and issubclass(kind, Dataset)
        is_for_scripts = sets_a_sample or not _NOT_BETWEEN_EPOCHS.fullmatch(name)
        if name == "set_epoch":
            continue  # Readings call this method of an object, and a check of its own judges the outcome.
        if is_for_scripts and not is_a_helper and not used.is_reading(example, name):
            yield name, function
    for name, setter in property_setters_of(kind):
        if is_the_users(setter) and not name.startswith("_"):
            yield name, setter


def _called_by_constructors(methods: list[tuple[str, FunctionType]]) -> set[str]:
    """Returns the names that a class's constructors use, directly or through its other methods."""
    names = set(_CONSTRUCTORS)
    while True:
        count = len(names)
        for name, function in methods:
            if name in names:
                names |= effects_of(function).words
        if len(names) == count:
            return names


def _module_level_setters(used: UsedState) -> Iterator[tuple[str, FunctionType]]:
    """Yields the functions in the dataset's modules that may set, between epochs, a global that it reads."""
    modules = {id(function.__globals__): function.__globals__ for function in used.state.users_functions}
    for variables in modules.values():
        for name, value in list(variables.items()):
            if not isinstance(value, FunctionType) or value in used.state.users_functions:
                continue
            if value.__globals__ is not variables or _NOT_BETWEEN_EPOCHS.fullmatch(name):
                continue
            if name.startswith("set_"):
                yield name, value
                continue
            if _writes_a_used_global(value, used) and _may_run_often(value, used):
                yield name, value


def _writes_a_used_global(function: FunctionType, used: UsedState) -> bool:
    """Returns True if the function writes a global variable that is read when a sample is loaded."""
    file = function.__code__.co_filename
    return any((file, write.variable) in used.globals for write in effects_of(function).writes)


def _may_run_often(function: FunctionType, used: UsedState) -> bool:
    """Returns True if a script may call this function between epochs.

    That is not so for a function that builds the dataset, or that its module calls only outside loops.
    """
    class_names = {type(thing).__name__ for thing in used.objects if is_the_users_class(type(thing))}
    if not class_names.isdisjoint(effects_of(function).words):
        return False
    file = function.__code__.co_filename
    lines = []
    for node in source.nodes_of(file):
        if isinstance(node, ast.Call) and source.name_of(node.func) == function.__name__:
            lines.append(node.lineno)
    if not lines:
        return True  # Its module never calls it, so another module may.
    for loop in source.loops_of(file):
        is_called_in_the_loop = any(source.is_in_body(line, loop) for line in lines)
        if is_called_in_the_loop:
            return True
    return False


def _held_functions(used: UsedState) -> Iterator[tuple[str, FunctionType]]:
    """Yields the functions, such as closures, that the user's objects hold but loading does not call."""
    for thing in used.objects:
        if is_the_users_class(type(thing)):
            for name, value in objects.attributes_of(thing):
                is_unused = isinstance(value, FunctionType) and value not in used.state.users_functions
                if is_unused and is_the_users(value) and not _NOT_BETWEEN_EPOCHS.fullmatch(name):
                    yield str(name), value


def _methods_of_helper_classes(used: UsedState) -> Iterator[tuple[str, FunctionType, type | None]]:
    """Yields the class and static methods of classes whose attributes loading reads without an instance.

    An example is `Config.set_size`, where the dataset reads `Config.size`. Each comes with its name and its
    `cls`, which is None for a static method.
    """
    with_instances: set[type] = set()
    for thing in used.objects:
        with_instances.update(type(thing).__mro__)
    holders = [variable.holder for variable in used.state.variables.values()]
    classes = [holder for holder in holders if isinstance(holder, type)]
    for kind in dict.fromkeys(classes):
        if kind in with_instances:
            continue
        for name, function in methods_of(kind):
            if function in used.state.users_functions or _NOT_BETWEEN_EPOCHS.fullmatch(name):
                continue
            member = _member(kind, name)
            if isinstance(member, classmethod):
                yield name, function, kind
            elif isinstance(member, staticmethod):
                yield name, function, None


def _member(kind: type, name: str) -> Any:
    """Returns a class's member as it was defined, such as the `staticmethod` object and not its function."""
    return next(vars(base)[name] for base in kind.__mro__ if name in vars(base))


def _takes_a_value(function: FunctionType, owner: Any) -> bool:
    """Returns True if the function has a parameter besides `self` or `cls`.

    `owner` is None for a function that has neither.
    """
    code = function.__code__
    own_parameters = 0 if owner is None else 1
    return code.co_argcount + code.co_kwonlyargcount > own_parameters


def _format_place(place: Place | None) -> str:
    """Returns "file:line", relative to the current folder where possible, or "" if there is no place."""
    if place is None:
        return ""
    file, line = place
    file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"
