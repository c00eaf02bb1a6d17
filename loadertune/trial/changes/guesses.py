"""Guesses which objects an expression stands for, in code that has not run yet.

Whether `part.size = 16` changes the dataset depends on what `part` will be. A variable that has a value now
is taken to keep it. Any other is traced to the expressions that its block assigns to it, or to the items that
a loop gives it. None of the user's functions is called for this.

Copies get special care, since scripts often change a copy of a dataset to evaluate on it. A deep copy shares
nothing with its original. A shallow one is a new object, whose parts are still the original's.
"""

import ast
import builtins
import copy
import dataclasses
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from loadertune.analysis import objects
from loadertune.analysis.evaluate import Evaluator, Unknown
from loadertune.analysis.source import definitions_of, name_of, parameters_of
from loadertune.trial.changes.rebinding import Position, Rebinding, Rebindings, path_of, start_of
from loadertune.trial.changes.used_state import is_the_users
from loadertune.trial.inspecting.variables import is_the_users_class

_MOST_OBJECTS = 100  # The first this many items of a container stand for all of them.
# Functions and methods are recognised by these names, since they are never called.
_GIVE_THEIR_ARGUMENTS_ITEMS = {"list", "tuple", "sorted", "reversed", "iter", "tqdm", "chain", "zip"}
_GIVE_A_MODULES_PARTS = {"parameters", "buffers", "modules", "children"}
_GIVE_THE_SAME_WEIGHTS = {"detach", "state_dict", "view", "numpy"}
_GIVE_A_DEEP_COPY = {"deepcopy", "clone", "loads", "tolist"}
_GIVE_THEIR_OWN_OBJECT = {"to", "cpu", "cuda", "eval", "train", "half", "float", "detach", "requires_grad_"}
_TORCH_STATE = (torch.nn.Module, torch.Tensor)
_MISSING = object()


@dataclass(frozen=True, eq=False)
class FutureObject:
    """Stands for an object that the code will create, such as a wrapper or a copy of the dataset.

    Changing the object itself does not change the dataset, but its attributes and items may be the dataset's.
    """

    parts: "Guess"  # This is what its attributes and its items may be.
    is_a_copy: bool = False
    original: "Guess | None" = None  # This is set for a shallow copy.
    # These are set for a new object of the user's class, if it keeps only deep copies in some attributes.
    kind: type | None = None
    copied_attributes: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Guess:
    """What an expression may be. The empty guess stands for a new value, which nothing else holds."""

    objects: tuple[Any, ...] = ()  # It may be one of these.
    inside: tuple[Any, ...] = ()  # It may be anything that one of these holds.
    is_unknown: bool = False  # It may be anything at all.

    def any_part(self) -> "Guess":
        """Returns what an unknown attribute or item of this value may be: anything that the value holds."""
        guesses = [Guess(inside=self.inside, is_unknown=self.is_unknown)]
        for thing in self.objects:
            if isinstance(thing, FutureObject):
                guesses.append(thing.parts)
            else:
                guesses.append(Guess(inside=(thing,)))
        return either(guesses)

    def as_future_object(self) -> "Guess":
        """Returns a stand-in for an object not yet created, which may hold this value or any part of it."""
        return Guess((FutureObject(self.any_part()),))

    def shallow_copy(self) -> "Guess":
        """Returns the guess for a shallow copy of this value, which is new but shares the value's parts."""
        return Guess((FutureObject(self.any_part(), is_a_copy=True, original=self),))

    @property
    def is_a_copy(self) -> bool:
        """True if the value is surely a copy of something, be it shallow or deep."""
        if self.inside or self.is_unknown or not self.objects:
            return False
        return all(isinstance(thing, FutureObject) and thing.is_a_copy for thing in self.objects)

    @property
    def is_a_deep_copy(self) -> bool:
        """True if the value is surely a deep copy, which shares nothing with its original."""
        return self.is_a_copy and all(thing is _DEEP_COPY for thing in self.objects)

    def or_its_originals(self) -> "Guess":
        """Returns a guess that also includes the values of which this one may be a shallow copy.

        A shallow copy shares its items with its original, so a write into one of those changes both.
        """
        guesses = [self]
        for thing in self.objects:
            if isinstance(thing, FutureObject) and thing.original:
                guesses.append(thing.original.or_its_originals())
        return either(guesses)

    def in_a_list(self) -> "Guess":
        """Returns the guess for a new list whose items are whatever this value may be."""
        return Guess((list(self.objects),), self.inside, self.is_unknown)


NEW = Guess()  # This is a fresh value, which has nothing to do with the dataset.
UNKNOWN = Guess(is_unknown=True)
STRANGER = Guess((FutureObject(UNKNOWN),))  # This is a new object that may hold anything.
_DEEP_COPY = FutureObject(NEW, is_a_copy=True)
DEEP_COPY = Guess((_DEEP_COPY,))


def either(guesses: Iterable[Guess]) -> Guess:
    """Returns the guess for a value that may be any of these. An object that repeats is kept once."""
    known: dict[int, Any] = {}
    inside: dict[int, Any] = {}
    is_unknown = False
    for guess in guesses:
        for thing in guess.objects:
            known[id(thing)] = thing
        for holder in guess.inside:
            inside[id(holder)] = holder
        is_unknown = is_unknown or guess.is_unknown
    return Guess(tuple(known.values()), tuple(inside.values()), is_unknown)


class _Source(NamedTuple):
    """One assignment to a variable or an attribute. Its value is guessed only when it is needed."""

    position: Position
    guess: Callable[[], Guess]  # This guesses the assigned value.


class Scope:
    """Guesses which objects the expressions in one block of code stand for, without running it.

    `variables` has the live values that are known, and `arguments` the guesses for a function's parameters.
    """

    def __init__(
        self, code: Sequence[ast.AST], variables: Mapping[str, Any], arguments: Mapping[str, Guess]
    ) -> None:
        """Indexes the assignments in this code, so that `guess` can trace each name to its values."""
        self.variables = variables
        self.nodes: list[ast.AST] = []
        for part in code:
            self.nodes += ast.walk(part)
        self._arguments = arguments
        self._rebindings = Rebindings(code, self.nodes)
        self._guessed: dict[str, Guess] = {}
        self._by_node: dict[ast.expr, Guess] = {}
        # These are the assignments to each variable, and to each attribute of one, such as `self.data`.
        self._sources: dict[str, list[_Source]] = defaultdict(list)
        for node in self.nodes:
            self._note_assignments(node)

    def _note_assignments(self, node: ast.AST) -> None:
        """Records what a node assigns, if it is an assignment, a `with`, an import or a loop."""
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
                position = (node.lineno, node.col_offset)
                self._sources[other_name or name].append(_Source(position, lambda: NEW))
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                self._assign_items(target, items)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        """Records that a name or an attribute gets this value. A tuple of targets is taken apart."""
        if path_of(target):
            source = _Source(start_of(target), partial(self.guess, value))
            self._sources[path_of(target)].append(source)
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, part_value in zip(target.elts, value.elts, strict=False):
                self._assign(part, part_value)
        elif isinstance(target, ast.Tuple):
            for part in target.elts:
                self._assign_items(part, value)

    def _assign_items(self, target: ast.expr, items: ast.expr) -> None:
        """Records that a loop or an unpacking assignment may give `target` any item of `items`."""
        match target, items:
            case ast.Name(id=name), _:
                source = _Source(start_of(target), partial(self._items, items))
                self._sources[name].append(source)
            case ast.Tuple(elts=parts), ast.Call(func=ast.Name(id="zip"), args=columns):
                for part, column in zip(parts, columns, strict=False):
                    self._assign_items(part, column)
            case ast.Tuple(elts=[_, part]), ast.Call(func=ast.Name(id="enumerate"), args=[counted, *_]):
                self._assign_items(part, counted)
            case ast.Tuple(elts=parts), _:
                for part in parts:
                    self._assign_items(part, items)

    def guess(self, node: ast.expr) -> Guess:
        """Returns the objects that an expression may evaluate to, without running it. It is cached."""
        if node not in self._by_node:
            self._by_node[node] = NEW  # This ends the cycle in `self.part = self.part.inner`.
            self._by_node[node] = self._work_out(node)
        return self._by_node[node]

    def _work_out(self, node: ast.expr) -> Guess:
        """Guesses the objects that an expression may evaluate to. A sum or the like gives a new value."""
        match node:
            case ast.Name(id=name):
                return self._since_it_was_copied(node) or self._variable(name)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Dict(keys=[None], values=[spread]):
                return self.guess(spread).shallow_copy()
            case ast.Subscript():
                return self._item(node)
            case ast.Call():
                return self._result(node)
            case ast.IfExp(body=first, orelse=second):
                return either([self.guess(first), self.guess(second)])
            case ast.BoolOp(values=values):
                return either(self.guess(value) for value in values)
            case ast.NamedExpr(value=value) | ast.Starred(value=value):
                return self.guess(value)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                any_item = either(self.guess(item) for item in items)
                return any_item.in_a_list()
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                return self.guess(item).in_a_list()
        return NEW

    def _since_it_was_copied(self, node: ast.expr) -> Guess | None:
        """Guesses a name that has surely been assigned a copy by now, as in `data = copy.copy(data)`.

        It returns None if no such assignment must have run.
        """
        for rebinding in self._rebindings.before(node):
            if self.guess(rebinding.value).is_a_copy:
                return self._assigned_from(rebinding, node)
        return None

    def _assigned_from(self, rebinding: Rebinding, node: ast.expr) -> Guess:
        """Guesses a name that holds the value of this assignment, or of any later one to the same name."""
        sources = self._sources[path_of(node)]
        later = [source.guess() for source in sources if source.position >= rebinding.begins]
        return either([self.guess(rebinding.value), *later])

    def _attribute(self, node: ast.Attribute) -> Guess:
        """Guesses the value of `owner.name`, taking the block's own assignments to it into account."""
        copied = self._since_it_was_copied(node)
        if copied:
            return copied
        owner = self.guess(node.value)
        rebindings = self._rebindings.before(node)
        if rebindings and owner.is_a_copy:
            return self._assigned_from(rebindings[0], node)
        guesses = [attribute_of(owner, node.attr)]
        if any(isinstance(thing, FutureObject) for thing in owner.objects):
            # A new object may be given a part of the dataset, as in `twin.steps = dataset.steps`.
            guesses += [source.guess() for source in self._sources.get(path_of(node), ())]
        return either(guesses)

    def _variable(self, name: str) -> Guess:
        """Guesses a variable from its present value or argument, and from what the block assigns to it."""
        if name in self._guessed:
            return self._guessed[name]
        present = self._arguments.get(name)
        if present is None and name in self.variables:
            present = Guess((self.variables[name],))
        self._guessed[name] = present or NEW  # This ends the cycle in `batch = batch.to(device)`.
        assigned = either(source.guess() for source in self._sources.get(name, ()))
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
        """Guesses the value of `container[key]`, or of a slice of the container."""
        container = self.guess(node.value)
        if isinstance(node.slice, ast.Slice):
            slices = [_copy_or_view(thing) for thing in container.objects]
            return Guess(tuple(slices))
        return _items_of(container, _constant(node.slice))

    def _items(self, node: ast.expr) -> Guess:
        """Guesses what a loop over the expression gives. Of a pair such as `name, value` it gives both."""
        if isinstance(node, ast.Call):
            name = name_of(node.func)
            if name in _GIVE_THEIR_ARGUMENTS_ITEMS or name == "enumerate":
                return either(self._items(argument) for argument in node.args)
            if name in ("values", "items") and isinstance(node.func, ast.Attribute):
                return self._items(node.func.value)
            if name == "range":
                return NEW
        return _items_of(self.guess(node), _MISSING)

    def _result(self, call: ast.Call) -> Guess:
        """Guesses what a call returns. An unknown function may return any part of what it was given."""
        name = name_of(call.func)
        receiver = NEW
        if isinstance(call.func, ast.Attribute):
            receiver = self.guess(call.func.value)
        arguments = [self.guess(argument) for argument in call.args]
        copied = self._copy_made_by(call, receiver, arguments)
        if copied:
            return copied
        if name == "getattr" and len(arguments) > 1:
            attribute = _constant(call.args[1])
            if isinstance(attribute, str):
                return attribute_of(arguments[0], attribute)
            return arguments[0].any_part()
        if name == "type" and len(arguments) == 1:
            return attribute_of(arguments[0], "__class__")
        if name == "super":
            return self._variable("self").any_part()
        if name in _GIVE_THEIR_ARGUMENTS_ITEMS:
            return self._items(call).in_a_list()
        if receiver.objects and all(isinstance(thing, _TORCH_STATE) for thing in receiver.objects):
            return _from_torch(receiver, name)
        return self._result_of_other_code(call, receiver, arguments)

    def _result_of_other_code(self, call: ast.Call, receiver: Guess, positional: list[Guess]) -> Guess:
        """Guesses what a call returns, if the callee is not one that we know by name, such as `copy`.

        A class gives a new object that may hold its arguments. A function may return any part of what it was
        given, unless its source shows that it returns a copy.
        """
        callees = self.guess(call.func).objects
        by_keyword = [self.guess(keyword.value) for keyword in call.keywords]
        arguments = positional + by_keyword
        if callees and all(isinstance(callee, type) for callee in callees):
            return self._new_object(callees, either(arguments))
        if callees and all(_returns_a_deep_copy(callee) for callee in callees):
            return DEEP_COPY
        any_part_given = either([receiver, *arguments]).any_part()
        if callees and arguments and all(_returns_a_copy(callee) for callee in callees):
            return Guess((FutureObject(any_part_given, is_a_copy=True),))
        # The user's function that is given nothing can only return what it finds in its own variables.
        functions = [callee for callee in callees if isinstance(callee, FunctionType)]
        if not arguments and any(is_the_users(function) for function in functions):
            return UNKNOWN
        return any_part_given

    def _copy_made_by(self, call: ast.Call, receiver: Guess, arguments: list[Guess]) -> Guess | None:
        """Returns the guess for a call that copies something, such as `copy.copy(x)`, or None for others."""
        name = name_of(call.func)
        callees = self.guess(call.func).objects
        if name in ("copy", "clone") and callees and all(_scopes_of(callee) for callee in callees):
            # The user wrote this method, and it may share as much as any shallow copy does.
            if all(_returns_a_deep_copy(callee) for callee in callees):
                return DEEP_COPY
            return either([receiver, *arguments]).shallow_copy()
        if name in _GIVE_A_DEEP_COPY or any(callee is copy.deepcopy for callee in callees):
            return DEEP_COPY
        if name in _GIVE_THEIR_OWN_OBJECT and receiver.is_a_deep_copy:
            return DEEP_COPY
        if arguments and any(callee is copy.copy or callee is dataclasses.replace for callee in callees):
            return arguments[0].shallow_copy()
        is_given_one_name = len(arguments) == 1 and isinstance(call.args[0], ast.Name | ast.Attribute)
        if name in ("dict", "list", "set") and is_given_one_name:
            return arguments[0].shallow_copy()
        if name != "copy":
            return None
        # The `copy` of an array or a table is deep, unlike that of Python's own containers.
        candidates = receiver.or_its_originals().objects
        containers = tuple(thing for thing in candidates if objects.container_type(thing))
        if containers or receiver.inside or receiver.is_unknown:
            return dataclasses.replace(receiver, objects=containers).shallow_copy()
        return DEEP_COPY

    def _new_object(self, kinds: tuple[type, ...], given: Guess) -> Guess:
        """Guesses a new instance of one of these classes, which may keep any part of the `given` arguments.

        An attribute in which its class stores only deep copies shares nothing, unless this block assigns it.
        """
        assigned_here = set()
        for path in self._sources:
            if not path.startswith("self."):
                _, _, attribute = path.partition(".")
                assigned_here.add(attribute)
        future_objects = []
        for kind in kinds:
            copied = _copied_attributes_of(kind) - assigned_here
            if copied:
                future_objects.append(FutureObject(given.any_part(), kind=kind, copied_attributes=copied))
            else:
                future_objects.append(FutureObject(given.any_part()))
        return Guess(tuple(future_objects))

    def assigned_to(self, path: str) -> Guess:
        """Returns all that this code may assign to a name such as `data` or `self.data`."""
        return either(source.guess() for source in self._sources.get(path, ()))

    def stores_in_a_copy(self) -> bool:
        """Returns True if this code may put a value of unknown origin, such as an argument, into a copy.

        After `twin = deepcopy(data); twin.steps = steps`, the copy may share state with the dataset again, so
        it can no longer be taken for a deep one.
        """
        for node in self.nodes:
            match node:
                case ast.Assign(
                    targets=[ast.Attribute(value=owner) | ast.Subscript(value=owner)], value=value
                ):
                    stored = [value]
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, _, value]):
                    stored = [value]
                case ast.Call(func=ast.Attribute(value=owner, attr=name)) if (
                    name not in _GIVE_THEIR_OWN_OBJECT
                ):
                    stored = [*node.args, *(keyword.value for keyword in node.keywords)]
                case _:
                    continue
            if self._is_part_of_a_copy(owner) and any(self.guess(value).is_unknown for value in stored):
                return True
        return False

    def _is_part_of_a_copy(self, node: ast.expr) -> bool:
        """Returns True if the expression is a copy, or an attribute or an item of one at any depth."""
        if self.guess(node).is_a_copy:
            return True
        return isinstance(node, ast.Attribute | ast.Subscript) and self._is_part_of_a_copy(node.value)


def _scopes_of(function: Any) -> list[Scope]:
    """Returns a `Scope` for analysing the body of a function that the user wrote, and none for others."""
    if isinstance(function, MethodType):
        function = function.__func__
    if not isinstance(function, FunctionType) or not is_the_users(function):
        return []
    return _scopes_of_a_function(function)


@functools.cache
def _scopes_of_a_function(function: FunctionType) -> list[Scope]:
    """Returns a `Scope` for analysing each definition of a function, in which any argument may be anything.

    A `Scope` guesses what expressions evaluate to. It remembers what it is working out, so caching it also
    ends the cycle of a recursive function.
    """
    scopes = []
    for node in definitions_of(function.__code__):
        if not isinstance(node, ast.Lambda):
            arguments = dict.fromkeys(parameters_of(node), UNKNOWN)
            scopes.append(Scope(node.body, function.__globals__, arguments))
    return scopes


def _results_of(function: Any) -> list[Guess]:
    """Returns the objects that each `return` statement in one of the user's functions may give."""
    results = []
    for scope in _scopes_of(function):
        for node in scope.nodes:
            if isinstance(node, ast.Return) and node.value:
                results.append(scope.guess(node.value))
    return results


def _returns_a_copy(function: Any) -> bool:
    """Returns True if the user wrote this function, and each of its `return` statements gives a copy."""
    results = _results_of(function)
    return bool(results) and all(result.is_a_copy for result in results)


def _returns_a_deep_copy(function: Any) -> bool:
    """Returns True if the user's function always returns a deep copy that shares nothing with its source.

    A copy into which it stores a value of unknown origin, such as one of its arguments, does not count.
    """
    if not _returns_a_copy(function) or any(scope.stores_in_a_copy() for scope in _scopes_of(function)):
        return False
    return all(result.is_a_deep_copy for result in _results_of(function))


def _copied_attributes_of(kind: type) -> frozenset[str]:
    """Returns the attributes to which the methods of a class assign nothing but deep copies.

    A write into such an attribute cannot change the dataset that the object was given.
    """
    scopes = []
    for base in kind.__mro__:
        if is_the_users_class(base):
            for member in list(vars(base).values()):
                function = member.fset if isinstance(member, property) else member
                scopes += _scopes_of(function)
    copied = set()
    shared = set()
    for scope in scopes:
        for node in scope.nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                if scope.assigned_to(f"self.{node.attr}").is_a_deep_copy:
                    copied.add(node.attr)
                else:
                    shared.add(node.attr)
    if copied and any(scope.stores_in_a_copy() for scope in scopes):
        return frozenset()
    return frozenset(copied - shared)


def _from_torch(receiver: Guess, method: str) -> Guess:
    """Guesses what a method of an `nn.Module` or a tensor returns, to tell if it shares their weights."""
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
    """Returns what `owner.name` may be, for each object that the owner may be. It runs no user code."""
    guesses = [Guess(inside=owner.inside, is_unknown=owner.is_unknown)]
    for thing in owner.objects:
        guesses.append(_attribute_of(thing, name))
    return either(guesses)


def _attribute_of(thing: Any, name: str) -> Guess:
    """Guesses an attribute of one object, by looking it up without running any of the user's code."""
    if isinstance(thing, FutureObject):
        return _attribute_of_a_future_object(thing, name)
    if name == "__class__":
        return Guess((type(thing),))
    if name == "data" and isinstance(thing, torch.Tensor):
        return Guess((thing,))
    stored = inspect.getattr_static(thing, name, _MISSING)
    if stored is _MISSING:
        stored = _stored_elsewhere(thing, name)
    elif isinstance(stored, MemberDescriptorType):
        # The attribute is one of the object's `__slots__`.
        stored = dict(objects.attributes_of(thing)).get(name, _MISSING)
    elif hasattr(type(stored), "__get__") and stored is not getattr(thing, "__dict__", {}).get(name):
        return _from_its_class(thing, stored)
    if stored is _MISSING:
        return Guess(inside=(thing,))
    if isinstance(stored, classmethod | staticmethod):
        return _from_its_class(thing, stored)
    return Guess((stored,))


def _attribute_of_a_future_object(future_object: FutureObject, name: str) -> Guess:
    """Guesses an attribute of an object that does not exist yet, such as a copy of the dataset."""
    if name in future_object.copied_attributes:
        return DEEP_COPY
    member = None
    if future_object.kind:
        member = inspect.getattr_static(future_object.kind, name, None)
    if isinstance(member, FunctionType) and is_the_users(member):
        return Guess((MethodType(member, future_object),))
    if future_object.original is None:
        return future_object.parts
    # A shallow copy has the original's attributes, but its methods act on the copy.
    inherited = attribute_of(future_object.original, name)
    values = []
    for value in inherited.objects:
        is_a_method = isinstance(value, MethodType) and getattr(value, "__name__", "") == name
        if is_a_method:
            values.append(MethodType(value.__func__, future_object))
        else:
            values.append(value)
    return dataclasses.replace(inherited, objects=tuple(values))


def _stored_elsewhere(thing: Any, name: str) -> Any:
    """Returns what a typical `__getattr__` would find: an `nn.Module`'s child or weight, or a dict's item.

    It returns `_MISSING` if there is none.
    """
    if isinstance(thing, torch.nn.Module):
        parts = itertools.chain(
            thing.named_children(), thing.named_parameters(recurse=False), thing.named_buffers(recurse=False)
        )
        return dict(parts).get(name, _MISSING)
    if isinstance(thing, dict):
        return dict.get(thing, name, _MISSING)
    return _MISSING


def _from_its_class(thing: Any, member: Any) -> Guess:
    """Guesses what a method or property gives on `thing`. A property is not run, since it may open files."""
    if isinstance(member, staticmethod):
        return Guess((member.__func__,))
    if isinstance(member, classmethod):
        owner = thing if isinstance(thing, type) else type(thing)
        return Guess((MethodType(member.__func__, owner),))
    if callable(member) and isinstance(thing, type):
        return Guess((member,))
    if callable(member):
        return Guess((MethodType(member, thing),))
    return Guess(inside=(thing,))


def _items_of(container: Guess, key: Any) -> Guess:
    """Returns the guess for the item at this key, in whichever object the container may be."""
    guesses = [Guess(inside=container.inside, is_unknown=container.is_unknown)]
    for thing in container.objects:
        guesses.append(_item_of(thing, key))
    return either(guesses)


def _item_of(container: Any, key: Any) -> Guess:
    """Guesses one item of a container. If `key` is `_MISSING`, it may be any of the items."""
    if isinstance(container, FutureObject):
        if container.original:
            return _items_of(container.original, key)
        return container.parts
    if isinstance(container, Dataset | DataLoader):
        return NEW  # Its items are samples or batches, which are made anew.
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
    """Returns what stands for a slice of this object.

    A slice of a list is a new list with the same items. That of an array shares its memory, so the array
    itself stands for it.
    """
    if isinstance(sliced, list | tuple):
        return list(objects.stored_slice(sliced, slice(_MOST_OBJECTS)))
    return sliced


def _constant(node: ast.expr) -> Any:
    """Returns the value of an expression that has no variables, or `_MISSING` for any other expression."""
    try:
        return Evaluator({}).value_of(node)
    except Unknown:
        return _MISSING
