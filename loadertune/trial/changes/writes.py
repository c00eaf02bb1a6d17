"""Finds the statements in one block that change what samples depend on. search.py follows its calls."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loadertune.analysis.effects import Target, attributes_set_by, changed_in_place
from loadertune.analysis.source import name_of, nodes_of
from loadertune.trial.changes.blocks import Block
from loadertune.trial.changes.guesses import Guess, attribute_of
from loadertune.trial.changes.used_state import UsedState, copied_tensors
from loadertune.trial.inspecting.attributes import generator_kind
from loadertune.trial.inspecting.sample_state import is_shared
from loadertune.trial.inspecting.variables import is_the_users_class

_SET_A_GENERATOR = {"seed", "manual_seed", "set_state", "setstate"}
_SET_WEIGHTS = {"load_state_dict", "update_parameters", "reset_parameters"}
_SET_THE_MODE = {"train", "eval"}
_LEAVE_THE_VALUES = {"requires_grad_", "share_memory_"}


@dataclass(frozen=True)
class Write:
    """A line of the user's code that changes an attribute or a variable that samples depend on."""

    name: str  # This is the name of the attribute or the variable.
    file: str
    line: int
    within_epochs: bool  # True if it may happen between the batches of an epoch.
    is_certain: bool  # True if the object is the dataset's, and not just one with an attribute of that name.
    is_computed: bool = False  # True if the code computes the attribute's name, so that `name` is a guess.


@dataclass(frozen=True)
class _Change:
    """A `Write` without its place. `writes_in` adds what it knows about the block."""

    name: str
    is_certain: bool = True
    is_computed: bool = False
    lasts: bool = False  # True if it starts changes that go on at every step.


def may_be_own(guess: Guess, block: Block, used: UsedState) -> bool:
    """Returns True if a value that we could not identify may be a part of the dataset.

    `block.entered_at` is set inside the dataset's own methods. Those reach its parts through `self`, so there
    an unknown value is not taken for one.
    """
    if guess.is_unknown and block.entered_at is None:
        return True
    return any(used.leads_to_used_state(holder) for holder in guess.inside)


def writes_in(block: Block, used: UsedState) -> Iterator[Write]:
    """Yields each write to state that samples depend on in a loop or function body, but not its callees."""
    finder = _ChangeFinder(block, used)
    for node in block.nodes:
        if not isinstance(node, ast.expr | ast.stmt):
            continue
        for change in finder.changes_by(node):
            file, line = block.entered_at or (block.file, node.lineno)
            within_epochs = block.within_epochs or change.lasts
            is_certain = change.is_certain and block.is_certain
            yield Write(change.name, file, line, within_epochs, is_certain, change.is_computed)


class _ChangeFinder:
    """Tells which attributes, variables or weights that samples depend on a syntax node changes."""

    def __init__(self, block: Block, used: UsedState) -> None:
        self._block = block
        self._used = used
        self._guess = block.scope.guess
        self._declared_global: set[str] = set()
        self._cells = set(block.cells)
        self._augmented: set[ast.expr] = set()
        for node in block.nodes:
            if isinstance(node, ast.Global):
                self._declared_global.update(node.names)
            elif isinstance(node, ast.Nonlocal):
                self._cells.update(node.names)
            elif isinstance(node, ast.AugAssign):
                self._augmented.add(node.target)

    def changes_by(self, node: ast.AST) -> Iterator[_Change]:
        """Yields each change that one statement or expression makes to state that samples depend on."""
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield from self._of_a_variable(node.id)
        for owner, name in attributes_set_by(node):
            if name is None:
                yield from self._of_any_attribute(owner)
            else:
                yield from self._of_an_attribute(owner, name, is_augmented=node in self._augmented)
        for target in changed_in_place(node):
            method = ""
            if isinstance(node, ast.Call):
                method = name_of(node.func)
            yield from self._in_place(target, method, _changes_an_item(node))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield from self._by_a_known_method(node.func.value, node.func.attr)
        unfrozen = _unfrozen_by(node)
        if unfrozen:
            yield from self._of_weights(unfrozen)

    def _of_a_variable(self, name: str) -> Iterator[_Change]:
        """Yields a change if the assigned name is a global or a closure's variable that samples read."""
        variable = self._block.file, name
        is_a_global = self._block.is_top_level or name in self._declared_global
        is_a_read_global = is_a_global and variable in self._used.globals
        is_in_a_closure = name in self._cells and variable in self._used.closure_variables
        if is_a_read_global or is_in_a_closure:
            yield _Change(name)

    def _of_an_attribute(self, owner: ast.expr, name: str, is_augmented: bool) -> Iterator[_Change]:
        """Yields a change if `owner.name = ...` may set an attribute that samples read.

        `is_augmented` is True for an assignment such as `+=`.
        """
        guess = self._guess(owner)
        for thing in guess.objects:
            if isinstance(thing, torch.Tensor):
                held_as = self._used.name_of(thing)
                if held_as and name == "data":
                    yield _Change(held_as)
            elif self._used.reads_attribute(thing, name):
                # `+=` changes a shared tensor in place, while `=` puts an unshared one in its place.
                values = attribute_of(Guess((thing,)), name).objects
                stays_shared = is_augmented and any(is_shared(value) for value in values)
                if not stays_shared and not _has_a_setter(thing, name):
                    yield _Change(name)
        is_read = name in self._used.state.attributes and not name.startswith("__")
        if is_read and may_be_own(guess, self._block, self._used):
            yield _Change(name, is_certain=False)

    def _of_any_attribute(self, owner: ast.expr) -> Iterator[_Change]:
        """Yields a change for a `setattr` with a computed name, if samples read the owner's attributes."""
        guess = self._guess(owner)
        for thing in guess.objects:
            names = self._used.attributes_read(thing)
            if names:
                yield _Change(self._likeliest(names), is_computed=True)
        names = sorted(name for name in self._used.state.attributes if not name.startswith("_"))
        if names and may_be_own(guess, self._block, self._used):
            yield _Change(self._likeliest(names), is_certain=False, is_computed=True)

    def _likeliest(self, names: list[str]) -> str:
        """Returns which of these names a `setattr` or `globals()[...]` with a computed name likely sets.

        It prefers a name that the file has as a string or a keyword, as a schedule of settings would.
        """
        for node in nodes_of(self._block.file):
            if isinstance(node, ast.Constant) and node.value in names:
                return str(node.value)
            if isinstance(node, ast.keyword) and node.arg in names:
                return str(node.arg)
        return names[0]

    def _in_place(self, target: Target, method: str, changes_an_item: bool) -> Iterator[_Change]:
        """Yields a change if a statement such as `rows.append(x)` mutates an object that samples read.

        `method` is the name of the called method, or "" for an assignment to an item.
        """
        changed = target.node
        if isinstance(changed, ast.Call) and name_of(changed.func) == "globals":
            yield from self._of_any_global(target)
            return
        if method in _LEAVE_THE_VALUES:
            return
        guess = self._guess(changed)
        if changes_an_item:
            guess = guess.or_its_originals()  # A shallow copy shares its items with them.
        for thing in guess.objects:
            name = self._used.name_of(thing)
            if name and _is_changed_by(method, thing) and not self._is_an_unread_key(name, target):
                yield _Change(name)
        if isinstance(changed, ast.Attribute) and changed.attr in self._used.state.attributes:
            may_be_read = not self._is_an_unread_key(changed.attr, target)
            if may_be_read and may_be_own(self._guess(changed.value), self._block, self._used):
                yield _Change(changed.attr, is_certain=False)

    def _of_any_global(self, target: Target) -> Iterator[_Change]:
        """Yields a change if a write into `globals()` may set a global that samples read."""
        names = sorted(name for file, name in self._used.state.globals if file == self._block.file)
        if isinstance(target.key, ast.Constant):
            if target.key.value in names:
                yield _Change(str(target.key.value))
        elif names:
            yield _Change(self._likeliest(names), is_computed=True)

    def _is_an_unread_key(self, name: str, target: Target) -> bool:
        """Returns True for a write such as `config["step"] = 1`, if samples never read that key."""
        return isinstance(target.key, ast.Constant) and self._used.state.ignores(name, target.key.value)

    def _by_a_known_method(self, receiver: ast.expr, method: str) -> Iterator[_Change]:
        """Yields the changes by calls such as `rng.seed(1)`, `model.load_state_dict(x)` or `model.eval()`.

        The source of these methods is not searched, so they are recognised by their names.
        """
        if method not in _SET_A_GENERATOR | _SET_WEIGHTS | _SET_THE_MODE:
            return
        for thing in self._guess(receiver).objects:
            name = self._used.name_of(thing)
            if name and method in _SET_A_GENERATOR and generator_kind(thing):
                yield _Change(name)
            elif isinstance(thing, torch.nn.Module) and method in _SET_WEIGHTS:
                for weight_name in self._names_of_weights(thing):
                    yield _Change(weight_name)
            elif name and method in _SET_THE_MODE and "training" in self._used.users_words:
                yield _Change("training")

    def _of_weights(self, unfrozen: ast.expr) -> Iterator[_Change]:
        """Yields a change for each weight that samples use in a module or tensor that gets `requires_grad`.

        Training will then alter those weights at every step, which workers' copies would miss.
        """
        for thing in self._guess(unfrozen).objects:
            for name in self._names_of_weights(thing):
                yield _Change(name, lasts=True)

    def _names_of_weights(self, thing: Any) -> list[str]:
        """Returns the names under which samples use a tensor, or the tensors of a module."""
        tensors = copied_tensors(thing) if isinstance(thing, torch.nn.Module) else [thing]
        names = {self._used.name_of(tensor) for tensor in tensors}
        return sorted(name for name in names if name)


def _changes_an_item(node: ast.AST) -> bool:
    """Returns True for `rows[0][1] = 2` and `rows[0].append(2)`, which leave `rows` itself as it was."""
    match node:
        case ast.Subscript(value=ast.Subscript()) | ast.Call(func=ast.Attribute(value=ast.Subscript())):
            return True
    return False


def _has_a_setter(thing: Any, name: str) -> bool:
    """Returns True for a property. Its setter is searched as a call is, since it may write shared memory."""
    return isinstance(getattr(type(thing), name, None), property)


def _is_changed_by(method: str, thing: Any) -> bool:
    """Returns True if a method with a name like `add` or `update` really changes this object in place.

    A tensor's method does so only if its name ends in an underscore. A method that the user wrote gives
    False, since its source is searched instead.
    """
    if isinstance(thing, torch.Tensor) and hasattr(torch.Tensor, method):
        return method.endswith("_")
    is_the_users = any(method in vars(base) and is_the_users_class(base) for base in type(thing).__mro__)
    return not is_the_users


def _unfrozen_by(node: ast.AST) -> ast.expr | None:
    """Returns the module or tensor whose `requires_grad` a statement may turn on, or None."""
    match node:
        case ast.Assign(value=ast.Constant(value=False)):
            return None
        case ast.Call(args=[ast.Constant(value=False)]):
            return None
        case ast.Assign(targets=[ast.Attribute(value=owner, attr="requires_grad")]):
            return owner
        case ast.Call(func=ast.Attribute(value=owner, attr="requires_grad_")):
            return owner
    return None
