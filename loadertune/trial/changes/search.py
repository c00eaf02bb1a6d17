"""Follows the calls in some blocks of code, and gathers every write to what samples depend on.

No branch is left out, since another flag or a later epoch may take it. A call goes to the function that its
expression stands for, with the guesses for its arguments. Where that cannot be told, it goes to every
function of that name. A library's function is entered only if it is a method of an object in the dataset.
"""

import ast
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

import torch

from loadertune.analysis.effects import attributes_set_by, effects_of
from loadertune.analysis.source import parameters_of
from loadertune.trial.changes.blocks import Block, Definition, Place, definitions_of
from loadertune.trial.changes.guesses import NEW, STRANGER, UNKNOWN, Guess, attribute_of
from loadertune.trial.changes.used_state import UsedState, is_the_users
from loadertune.trial.changes.writes import Write, may_be_own, writes_in
from loadertune.trial.inspecting.sample_state import methods_of
from loadertune.trial.inspecting.variables import is_the_users_class

_MOST_VARIANTS = 12  # After so many searches of one function, its arguments count as unknown.
_MOST_LIBRARY_DEPTH = 3
_MOST_OF_A_CLASS = 8  # A method is searched for this many of the objects that have it.


@dataclass(frozen=True)
class _Call:
    """A call in a block, or an assignment that runs a property's setter."""

    block: Block
    line: int
    arguments: tuple[Guess, ...] = ()
    keywords: tuple[tuple[str, Guess], ...] = ()
    is_certain: bool = True

    @property
    def place(self) -> Place:
        return self.block.entered_at or (self.block.file, self.line)


class WriteSearch:
    """`by_name` has the functions to which a call may go if its expression cannot be told."""

    def __init__(self, used: UsedState, by_name: Mapping[str, list[Definition]]) -> None:
        self._used = used
        self._by_name = by_name
        self._waiting: list[Block] = []
        self._found: list[Write] = []
        self._searched: set[object] = set()
        self._variants: Counter[ast.AST] = Counter()
        self.examples: dict[type, list[Any]] = defaultdict(
            list
        )  # These are a few used objects of each class.
        for thing in used.objects:
            if len(self.examples[type(thing)]) < _MOST_OF_A_CLASS:
                self.examples[type(thing)].append(thing)
        # The dataset's methods are entered only through its objects, so that `self` is known.
        self._own_methods = {_place_of(function) for _, function in used.state.methods}

    def from_blocks(self, blocks: list[Block]) -> list[Write]:
        """Returns the writes, those of the given blocks first."""
        self._waiting += blocks
        return self._finish()

    def from_function(self, function: FunctionType, owner: Any = None) -> list[Write]:
        """Returns what a function writes if it is given new values. It may be a method of `owner`."""
        place = _place_of(function)
        caller = Block(function.__code__.co_filename, (), {}, entered_at=place)
        call = _Call(caller, function.__code__.co_firstlineno)
        self._enter_function(function, call, None if owner is None else Guess((owner,)))
        return self._finish()

    def _finish(self) -> list[Write]:
        for block in self._waiting:  # The list grows as calls are followed.
            self._found += writes_in(block, self._used)
            for node in block.nodes:
                if isinstance(node, ast.Call):
                    self._follow_call(node, block)
                if isinstance(node, ast.expr):
                    self._follow_setters(node, block)
        found = self._found
        self._waiting = []
        self._found = []
        self._variants.clear()
        return found

    def _follow_call(self, node: ast.Call, block: Block) -> None:
        guess = block.scope.guess
        keywords = tuple((keyword.arg, guess(keyword.value)) for keyword in node.keywords if keyword.arg)
        call = _Call(block, node.lineno, tuple(map(guess, node.args)), keywords)
        callee = guess(node.func)
        for thing in callee.objects:
            self._enter(thing, call)
        if callee.objects and not callee.inside and not callee.is_unknown:
            return
        match node.func:
            case ast.Attribute(value=receiver, attr=name):
                if may_be_own(guess(receiver), block, self._used):
                    self._enter_own_methods(name, list(self.examples), call)
                self._enter_by_name(name, call, is_a_method=True)
            case ast.Name(id=name):
                self._enter_by_name(name, call, is_a_method=False)
            case ast.Call(func=ast.Name(id="getattr"), args=[receiver, *_]):
                kinds = [type(thing) for thing in guess(receiver).objects if self._used.is_own(thing)]
                self._enter_own_methods(None, kinds, call)

    def _follow_setters(self, node: ast.expr, block: Block) -> None:
        """Enters the property's setter, or the `__setitem__`, that an assignment runs."""
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            for method in attribute_of(block.scope.guess(node.value), "__setitem__").objects:
                self._enter(method, _Call(block, node.lineno))
        for owner, name in attributes_set_by(node):
            guess = block.scope.guess(owner)
            call = _Call(block, node.lineno)
            for thing in guess.objects:
                self._enter_setter(thing, name, call)
            if may_be_own(guess, block, self._used):
                for things in self.examples.values():
                    self._enter_setter(things[0], name, replace(call, is_certain=False))

    def _enter_setter(self, thing: Any, name: str | None, call: _Call) -> None:
        kind: type = type(thing)
        for property_name, setter in property_setters_of(kind):
            if name in (property_name, None):
                self._enter_function(setter, call, Guess((thing,)))

    def _enter_own_methods(self, name: str | None, kinds: list[type], call: _Call) -> None:
        """Enters the dataset's methods of a name. If that is computed, it enters all that the user wrote."""
        call = replace(call, is_certain=False)
        for kind in kinds:
            for method_name, function in _methods_of(kind):
                is_public = is_the_users(function) and not method_name.startswith("_")
                if method_name == name or (name is None and is_public):
                    for thing in self.examples.get(kind, ()):
                        self._enter(MethodType(function, thing), call)

    def _enter_by_name(self, name: str, call: _Call, is_a_method: bool) -> None:
        if call.block.library_depth or name == "__init__":
            return
        for definition in self._by_name.get(name, ()):
            if _place_of_definition(definition) in self._own_methods:
                continue
            if definition.file == call.block.file:
                # It may be an inner function, which sees the variables of the block that calls it.
                variables = {**definition.outer_variables, **call.block.variables}
                definition = replace(definition, outer_variables=variables)
            takes_its_object = definition.positional_parameters[:1] in (["self"], ["cls"])
            self._enter_definition(definition, call, STRANGER if is_a_method and takes_its_object else None)

    def _enter(self, callee: Any, call: _Call) -> None:
        """Enters whatever a call of this object runs."""
        if isinstance(callee, functools.partial):
            given = tuple(Guess((argument,)) for argument in callee.args)
            keywords = tuple((name, Guess((value,))) for name, value in callee.keywords.items())
            call = replace(call, arguments=given + call.arguments, keywords=keywords + call.keywords)
            self._enter(callee.func, call)
        elif isinstance(callee, MethodType):
            if not self._is_judged_elsewhere(callee):
                self._enter_function(callee.__func__, call, Guess((callee.__self__,)))
        elif isinstance(callee, FunctionType):
            if callee not in self._used.state.users_functions:
                self._enter_function(callee, call, None)
        elif isinstance(callee, type):
            if is_the_users_class(callee):
                self._enter_function(inspect.getattr_static(callee, "__init__"), call, STRANGER)
        elif callable(callee) and is_the_users_class(type(callee)):
            name = "forward" if isinstance(callee, torch.nn.Module) else "__call__"
            for method in attribute_of(Guess((callee,)), name).objects:
                if isinstance(method, MethodType):
                    self._enter(method, call)

    def _is_judged_elsewhere(self, method: MethodType) -> bool:
        """The data checks judge what reading writes, and they also call `set_epoch`."""
        owner = method.__self__
        name = getattr(method, "__name__", "")
        return self._used.is_own(owner) and (name == "set_epoch" or self._used.is_reading(owner, name))

    def _enter_function(self, function: Any, call: _Call, receiver: Guess | None) -> None:
        while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        if not isinstance(function, FunctionType):
            return
        is_own_method = receiver is not None and any(map(self._used.is_own, receiver.objects))
        library_depth = call.block.library_depth
        if not is_the_users(function):
            library_depth += 1
            is_torchs = function.__module__ == torch.nn.Module.__module__
            if not is_own_method or is_torchs or library_depth > _MOST_LIBRARY_DEPTH:
                return
        if is_own_method:
            caller = replace(call.block, entered_at=call.place, library_depth=library_depth)
            call = replace(call, block=caller)
        definitions = definitions_of(function)
        for definition in definitions:
            self._enter_definition(definition, call, receiver)
        if is_own_method and receiver and not definitions:
            self._search_bytecode(function, call, receiver)

    def _enter_definition(self, definition: Definition, call: _Call, receiver: Guess | None) -> None:
        caller = call.block
        arguments = dict.fromkeys(parameters_of(definition.node), NEW if caller.entered_at else UNKNOWN)
        parameters = definition.positional_parameters
        if receiver is not None and parameters:
            arguments[parameters.pop(0)] = receiver
        if self._variants[definition.node] < _MOST_VARIANTS:
            arguments.update(zip(parameters, call.arguments, strict=False))
            arguments.update((name, guess) for name, guess in call.keywords if name in arguments)

        is_certain = call.is_certain and caller.is_certain
        values = frozenset((name, self._what_matters_in(guess)) for name, guess in arguments.items())
        key = definition.node, values, caller.within_epochs, caller.entered_at, is_certain
        if key in self._searched:
            return
        self._searched.add(key)
        self._variants[definition.node] += 1
        block = replace(
            definition.block(arguments),
            within_epochs=caller.within_epochs,
            entered_at=caller.entered_at,
            is_certain=is_certain,
            library_depth=caller.library_depth,
        )
        self._waiting.append(block)

    def _what_matters_in(self, guess: Guess) -> object:
        """Two calls lead to the same writes if their arguments differ only in plain values and tensors."""
        kept = []
        for thing in guess.objects:
            is_data = isinstance(thing, int | float | str | torch.Tensor)
            if not is_data or self._used.is_own(thing):
                kept.append(thing)
        return replace(guess, objects=tuple(kept)).identity

    def _search_bytecode(self, method: FunctionType, call: _Call, receiver: Guess) -> None:
        """Finds what a method without source, such as one from a notebook, writes through `self`."""
        key = method, call.place
        if key in self._searched or not method.__code__.co_argcount:
            return
        self._searched.add(key)
        # Each effect is written as a statement, which is then searched as any other.
        lines = list(_statements_like(method))
        body = ast.parse("\n".join(lines)).body
        arguments = {method.__code__.co_varnames[0]: receiver}
        file = method.__code__.co_filename
        block = replace(call.block, file=file, code=tuple(body), variables={}, arguments=arguments)
        self._waiting.append(replace(block, is_top_level=False, is_certain=call.is_certain))


def _statements_like(method: FunctionType) -> Iterator[str]:
    effects = effects_of(method)
    for assignment in effects.assignments:
        if assignment.scope == "attribute" and assignment.owner:
            yield f"{assignment.owner}.{assignment.name} = None"
    for read in effects.reads:
        if read.scope != "attribute" or not read.owner or not read.variable.isidentifier():
            continue
        yield f"{read.owner}.{read.name}()"
        if effects.assigns_an_item:
            yield f"{read.owner}.{read.name}[key] = None"


@functools.cache
def property_setters_of(kind: type) -> list[tuple[str, FunctionType]]:
    setters = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, property) and isinstance(member.fset, FunctionType):
                setters.append((name, member.fset))
    return setters


@functools.cache
def _methods_of(kind: type) -> list[tuple[str, FunctionType]]:
    return list(methods_of(kind))


def _place_of(function: FunctionType) -> Place:
    return function.__code__.co_filename, function.__code__.co_firstlineno


def _place_of_definition(definition: Definition) -> Place:
    """A function's code begins at its first decorator."""
    decorators = getattr(definition.node, "decorator_list", [])
    first = decorators[0] if decorators else definition.node
    return definition.file, first.lineno
