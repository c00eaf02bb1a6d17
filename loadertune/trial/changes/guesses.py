"""Guesses which objects an expression stands for, in code that has not run yet.

Whether `part.size = 16` changes the dataset depends on what `part` will be. A variable that has a value now
is taken to keep it. Any other is traced to the expressions that its block assigns to it, or to the items that
a loop gives it. None of the user's functions is called for this.
"""

import ast
import builtins
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from loadertune.analysis import objects
from loadertune.analysis.evaluate import Evaluator, Unknown
from loadertune.analysis.source import name_of
from loadertune.trial.changes.used_state import is_the_users

_MOST_OBJECTS = 100
_GIVE_THEIR_ARGUMENTS_ITEMS = {"list", "tuple", "sorted", "reversed", "iter", "tqdm", "chain", "zip"}
_GIVE_A_MODULES_PARTS = {"parameters", "buffers", "modules", "children"}
_GIVE_THE_SAME_WEIGHTS = {"detach", "state_dict", "view", "numpy"}
_GIVE_A_COPY = {"copy", "deepcopy", "clone"}
_MISSING = object()


@dataclass(frozen=True, eq=False)
class Stranger:
    """Stands for an object that is surely no part of the dataset, but that may hold one."""

    parts: "Guess"  # This is what its attributes and its items may be.


@dataclass(frozen=True, eq=False)
class Guess:
    """What an expression may be. The empty guess stands for a new value, which nothing else holds."""

    objects: tuple[Any, ...] = ()  # It may be one of these.
    inside: tuple[Any, ...] = ()  # It may be anything that one of these holds.
    is_unknown: bool = False  # It may be anything at all.

    def any_part(self) -> "Guess":
        """Returns the guess for something that is taken out of this value in a way that we cannot follow."""
        guesses = [Guess(inside=self.inside, is_unknown=self.is_unknown)]
        for thing in self.objects:
            guesses.append(thing.parts if isinstance(thing, Stranger) else Guess(inside=(thing,)))
        return either(guesses)

    def stranger(self) -> "Guess":
        """Returns the guess for a new object that may keep this value, or any part of it."""
        return Guess((Stranger(self.any_part()),))


NEW = Guess()
UNKNOWN = Guess(is_unknown=True)
STRANGER = Guess((Stranger(UNKNOWN),))


def either(guesses: Iterable[Guess]) -> Guess:
    known: dict[int, Any] = {}
    inside: dict[int, Any] = {}
    is_unknown = False
    for guess in guesses:
        known.update((id(thing), thing) for thing in guess.objects)
        inside.update((id(thing), thing) for thing in guess.inside)
        is_unknown = is_unknown or guess.is_unknown
    return Guess(tuple(known.values()), tuple(inside.values()), is_unknown)


class Scope:
    """Guesses the values in one block. `arguments` has the guesses for a function's parameters."""

    def __init__(
        self, nodes: list[ast.AST], variables: Mapping[str, Any], arguments: Mapping[str, Guess]
    ) -> None:
        self.variables = variables
        self._arguments = arguments
        self._guessed: dict[str, Guess] = {}
        self._by_node: dict[ast.expr, Guess] = {}
        # For each variable, this has a function for each assignment, which guesses the assigned value.
        self._sources: dict[str, list[Callable[[], Guess]]] = defaultdict(list)
        for node in nodes:
            self._note_assignments(node)

    def _note_assignments(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, value)
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, value)
            case ast.withitem(optional_vars=ast.expr() as target, context_expr=value):
                self._assign(target, value)
            case ast.alias(name=name, asname=other_name):
                self._sources[other_name or name].append(lambda: NEW)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                self._assign_items(target, items)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._sources[target.id].append(partial(self.guess, value))
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, part_value in zip(target.elts, value.elts, strict=False):
                self._assign(part, part_value)
        elif isinstance(target, ast.Tuple):
            for part in target.elts:
                self._assign_items(part, value)

    def _assign_items(self, target: ast.expr, items: ast.expr) -> None:
        """Notes that a loop gives the target each of the items in turn."""
        match target, items:
            case ast.Name(id=name), _:
                self._sources[name].append(partial(self._items, items))
            case ast.Tuple(elts=parts), ast.Call(func=ast.Name(id="zip"), args=columns):
                for part, column in zip(parts, columns, strict=False):
                    self._assign_items(part, column)
            case ast.Tuple(elts=[_, part]), ast.Call(func=ast.Name(id="enumerate"), args=[counted, *_]):
                self._assign_items(part, counted)
            case ast.Tuple(elts=parts), _:
                for part in parts:
                    self._assign_items(part, items)

    def guess(self, node: ast.expr) -> Guess:
        if node not in self._by_node:
            self._by_node[node] = self._work_out(node)
        return self._by_node[node]

    def _work_out(self, node: ast.expr) -> Guess:
        match node:
            case ast.Name(id=name):
                return self._variable(name)
            case ast.Attribute(value=owner, attr=name):
                return attribute_of(self.guess(owner), name)
            case ast.Subscript():
                return self._item(node)
            case ast.Call():
                return self._result(node)
            case ast.IfExp(body=first, orelse=second):
                return either([self.guess(first), self.guess(second)])
            case ast.BoolOp(values=values):
                return either(map(self.guess, values))
            case ast.NamedExpr(value=value) | ast.Starred(value=value):
                return self.guess(value)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                held = either(map(self.guess, items))
                return Guess((list(held.objects),), held.inside, held.is_unknown)
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                held = self.guess(item)
                return Guess((list(held.objects),), held.inside, held.is_unknown)
        return NEW

    def _variable(self, name: str) -> Guess:
        if name in self._guessed:
            return self._guessed[name]
        present = self._arguments.get(name)
        if present is None and name in self.variables:
            present = Guess((self.variables[name],))
        self._guessed[name] = present or NEW  # This ends the cycle in `batch = batch.to(device)`.
        assigned = either(source() for source in self._sources.get(name, ()))
        if present is not None:
            guess = either([present, Guess(assigned.objects)])
        elif name in self._sources:
            guess = assigned
        elif name in vars(builtins):
            guess = Guess((vars(builtins)[name],))
        else:
            guess = UNKNOWN
        self._guessed[name] = guess
        return guess

    def _item(self, node: ast.Subscript) -> Guess:
        container = self.guess(node.value)
        if isinstance(node.slice, ast.Slice):
            return Guess(tuple(_copy_or_view(thing) for thing in container.objects))
        key = _constant(node.slice)
        guesses = [Guess(inside=container.inside, is_unknown=container.is_unknown)]
        for thing in container.objects:
            guesses.append(_item_of(thing, key))
        return either(guesses)

    def _items(self, node: ast.expr) -> Guess:
        """Guesses what a loop over the expression gives. Of a pair such as `name, value` it gives both."""
        if isinstance(node, ast.Call):
            name = name_of(node.func)
            if name in _GIVE_THEIR_ARGUMENTS_ITEMS or name == "enumerate":
                return either(map(self._items, node.args))
            if name in ("values", "items") and isinstance(node.func, ast.Attribute):
                return self._items(node.func.value)
            if name == "range":
                return NEW
        container = self.guess(node)
        guesses = [Guess(inside=container.inside, is_unknown=container.is_unknown)]
        for thing in container.objects:
            guesses.append(_item_of(thing, _MISSING))
        return either(guesses)

    def _result(self, call: ast.Call) -> Guess:
        name = name_of(call.func)
        receiver = self.guess(call.func.value) if isinstance(call.func, ast.Attribute) else NEW
        arguments = [self.guess(argument) for argument in call.args]
        if name in _GIVE_A_COPY:
            return NEW
        if name == "getattr" and len(arguments) > 1:
            attribute = _constant(call.args[1])
            return (
                attribute_of(arguments[0], attribute)
                if isinstance(attribute, str)
                else arguments[0].any_part()
            )
        if name == "type" and len(arguments) == 1:
            return attribute_of(arguments[0], "__class__")
        if name == "super":
            return self._variable("self").any_part()
        if name in _GIVE_THEIR_ARGUMENTS_ITEMS:
            items = self._items(call)
            return Guess((list(items.objects),), items.inside, items.is_unknown)
        if receiver.objects and all(isinstance(thing, _TORCH_STATE) for thing in receiver.objects):
            return _from_torch(receiver, name)

        callees = self.guess(call.func).objects
        arguments += [self.guess(keyword.value) for keyword in call.keywords]
        if callees and all(isinstance(callee, type) for callee in callees):
            return either(arguments).stranger()
        # The user's function that is given nothing can only return what it finds in its own variables.
        functions = [callee for callee in callees if isinstance(callee, FunctionType)]
        if not arguments and any(map(is_the_users, functions)):
            return UNKNOWN
        return either([receiver, *arguments]).any_part()


_TORCH_STATE = (torch.nn.Module, torch.Tensor)


def _from_torch(receiver: Guess, method: str) -> Guess:
    """Guesses what a method of a module or of a tensor returns."""
    if method in _GIVE_THE_SAME_WEIGHTS or method.endswith("_"):
        return receiver
    kind = method.removeprefix("named_")
    if kind not in _GIVE_A_MODULES_PARTS:
        return receiver.any_part()
    parts = []
    for thing in receiver.objects:
        if isinstance(thing, torch.nn.Module):
            parts += getattr(torch.nn.Module, kind)(thing)
    return Guess((parts,))


def attribute_of(owner: Guess, name: str) -> Guess:
    guesses = [Guess(inside=owner.inside, is_unknown=owner.is_unknown)]
    for thing in owner.objects:
        guesses.append(_attribute_of(thing, name))
    return either(guesses)


def _attribute_of(thing: Any, name: str) -> Guess:
    if isinstance(thing, Stranger):
        return thing.parts
    if name == "__class__":
        return Guess((type(thing),))
    if name == "data" and isinstance(thing, torch.Tensor):
        return Guess((thing,))
    stored = inspect.getattr_static(thing, name, _MISSING)
    if stored is _MISSING:
        stored = _stored_elsewhere(thing, name)
    elif isinstance(stored, MemberDescriptorType):
        stored = dict(objects.attributes_of(thing)).get(name, _MISSING)
    elif hasattr(type(stored), "__get__") and stored is not getattr(thing, "__dict__", {}).get(name):
        return _from_its_class(thing, stored)
    if stored is _MISSING:
        return Guess(inside=(thing,))
    if isinstance(stored, classmethod | staticmethod):
        return _from_its_class(thing, stored)
    return Guess((stored,))


def _stored_elsewhere(thing: Any, name: str) -> Any:
    """Looks where the common forms of `__getattr__` do: among a module's parts, or a dict's items."""
    if isinstance(thing, torch.nn.Module):
        parts = itertools.chain(
            thing.named_children(), thing.named_parameters(recurse=False), thing.named_buffers(recurse=False)
        )
        return dict(parts).get(name, _MISSING)
    if isinstance(thing, dict):
        return dict.get(thing, name, _MISSING)
    return _MISSING


def _from_its_class(thing: Any, member: Any) -> Guess:
    """Guesses the value of a method or a property. A property is not run, since it may open something."""
    if isinstance(member, staticmethod):
        return Guess((member.__func__,))
    if isinstance(member, classmethod):
        owner = thing if isinstance(thing, type) else type(thing)
        return Guess((MethodType(member.__func__, owner),))
    if callable(member):
        return Guess((member if isinstance(thing, type) else MethodType(member, thing),))
    return Guess(inside=(thing,))


def _item_of(container: Any, key: Any) -> Guess:
    """Guesses one item of a container. If the key is missing, it may be any of them."""
    if isinstance(container, Stranger):
        return container.parts
    if isinstance(container, Dataset | DataLoader):
        return NEW
    if isinstance(container, torch.Tensor):
        return Guess((container,))
    if isinstance(container, torch.nn.Module):
        return Guess((*container.children(), *container.parameters()))
    base = objects.container_type(container)
    if base is None:
        return Guess(inside=(container,))
    if key is not _MISSING:
        try:
            return Guess((base.__getitem__(container, key),))
        except (LookupError, TypeError, AttributeError):
            pass  # The item may be added later, and will then be like the others.
    first_items = itertools.islice(objects.stored_values(container), _MOST_OBJECTS)
    return Guess(tuple(first_items))


def _copy_or_view(sliced: Any) -> Any:
    """A slice of a list is a new list with the same items, while that of an array shares its memory."""
    if isinstance(sliced, list | tuple):
        return list(objects.stored_slice(sliced, slice(_MOST_OBJECTS)))
    return sliced


def _constant(node: ast.expr) -> Any:
    """Returns the value of an expression without variables, which is the same whenever it runs."""
    try:
        return Evaluator({}).value_of(node)
    except Unknown:
        return _MISSING
