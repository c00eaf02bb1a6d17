"""Reads the user's source for writes to a dataset's state that may run once training has begun."""

import ast
import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadertune.execution.trial_process.in_place import changed_in_place, name_of
from loadertune.execution.trial_process.sample_state import SampleState
from loadertune.execution.trial_process.tracebacks import is_library
from loadertune.script import source
from loadertune.script.changes.switches import Switches
from loadertune.script.loops import Loop
from loadertune.script.run_length import value_of, variables_of

_CALLBACK = re.compile(r"on_\w+|\w+_step|\w+_epoch_end")
_EACH_BATCH = re.compile(r"on_(train_batch|step)_\w+|training_step")


@dataclass(frozen=True)
class Write:
    name: str
    file: str
    line: int
    within_epochs: bool
    is_certain: bool  # its object is the dataset's, and not just one with an attribute of that name


@dataclass(frozen=True)
class _Code:
    file: str
    body: list[ast.stmt]
    within_epochs: bool
    variables: Mapping[str, Any]  # as far as they are known
    is_top_level: bool = False

    def values_of(self, node: ast.expr) -> list[Any]:
        """Its value, or nothing if that is unknown."""
        with contextlib.suppress(Exception):
            return [value_of(node, self.variables)]
        return []

    def _stored(self, node: ast.expr) -> list[Any]:
        """As `values_of`, but it runs no property and reads no item."""
        if isinstance(node, ast.Attribute):
            owners = (getattr(owner, "__dict__", {}) for owner in self._stored(node.value))
            return [owner[node.attr] for owner in owners if node.attr in owner]
        return self.values_of(node) if isinstance(node, ast.Name) else []

    def calling(self, call: ast.Call, file: str, function: ast.FunctionDef) -> "_Code":
        """A function in the same file sees this code's variables, as a closure or as globals."""
        own = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        own |= {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        variables = {name: v for name, v in self.variables.items() if file == self.file and name not in own}
        parameters = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
        is_a_method = isinstance(call.func, ast.Attribute) and parameters[:1] in (["self"], ["cls"])
        given = [*zip(parameters[is_a_method:], call.args, strict=False)]
        given += [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
        variables |= {name: value for name, node in given for value in self._stored(node)}
        return _Code(file, function.body, self.within_epochs, variables)


def writes_to(state: SampleState, loops: list[Loop], has_a_trainer: bool) -> list[Write]:
    """`loops` are those around the step, innermost first."""
    files = _users_files()
    functions, switches = _functions_in(files), Switches(files)
    theirs = [loop for loop in loops if source.is_theirs(loop.frame)]
    waiting = [
        _Code(
            loop.frame.f_code.co_filename,
            loop.node.body,
            loop is loops[0],
            variables_of(loop.frame),
            loop.frame.f_code.co_name == "<module>",
        )
        for loop in theirs
    ]
    for name in filter(_CALLBACK.fullmatch, functions) if has_a_trainer else ():
        each_batch = bool(_EACH_BATCH.fullmatch(name))
        waiting += [_Code(file, node.body, each_batch, {}) for file, node in functions[name]]
    found: list[Write] = []
    followed = set()
    for code in waiting:
        nodes = [
            node
            for statement in code.body
            for node in switches.live_nodes(statement, code.file, code.variables)
        ]
        found += _writes_among(nodes, code, state)
        found += _through_other_names(nodes, code, state)
        found += _to_globals(nodes, code, loops, state)
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            name = name_of(call.func)
            is_the_datasets = name in (*state.names, "__init__", "set_epoch") or state.changed_by(name)
            if (call, code.within_epochs) not in followed and name in functions and not is_the_datasets:
                followed.add((call, code.within_epochs))
                waiting += [code.calling(call, file, function) for file, function in functions[name]]
    return found


def _users_files() -> list[str]:
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    return sorted(f for f in files if isinstance(f, str) and f.endswith(".py") and not is_library(f))


def _functions_in(files: list[str]) -> dict[str, list[tuple[str, ast.FunctionDef]]]:
    functions = defaultdict(list)
    for file in files:
        for node in source.nodes_of(file):
            if isinstance(node, ast.FunctionDef):
                functions[node.name].append((file, node))
    return functions


def _targets(
    nodes: list[ast.AST], state: SampleState, named: Callable[[ast.expr], str] = name_of
) -> Iterator[ast.expr]:
    """What is changed in place, and what is assigned to. `named` says what the dataset calls it."""
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node
        for target in changed_in_place(node):
            key = None
            while isinstance(target, ast.Subscript):
                key = target.slice
                target = target.value
            if not (isinstance(key, ast.Constant) and state.ignores(named(target), key.value)):
                yield target


def _through_other_names(nodes: list[ast.AST], code: _Code, state: SampleState) -> Iterator[Write]:
    """To a container that the dataset holds, through a variable or a parameter."""
    held = {
        id(value): name
        for thing in state.objects
        for name, value in getattr(thing, "__dict__", {}).items()
        if name in state.attributes and hasattr(value, "__setitem__")
    }

    def named(target: ast.expr) -> str:
        return next((held.get(id(value), "") for value in code.values_of(target)), "")

    in_place = [node for node in nodes if not isinstance(node, ast.Name)]  # rebinding one changes nothing
    for target in _targets(in_place, state, named):
        if isinstance(target, ast.Name) and (name := named(target)):
            yield Write(name, code.file, target.lineno, code.within_epochs, is_certain=True)


def _writes_among(nodes: list[ast.AST], code: _Code, state: SampleState) -> Iterator[Write]:
    written = [
        (t.attr, t.value)
        for t in _targets(nodes, state)
        if isinstance(t, ast.Attribute) and t.attr in state.attributes
    ]
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(name)), _]):
                written += [(name, owner)] * (name in state.attributes)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if changed := state.changed_by(
                method
            ):
                written.append((changed, owner))
    for name, owner in written:
        known = code.values_of(owner)
        is_ours = any(thing is one for thing in state.objects for one in known)
        if is_ours or not (known or ast.unparse(owner) == "self"):
            yield Write(name, code.file, owner.lineno, code.within_epochs, is_ours)


def _to_globals(nodes: list[ast.AST], code: _Code, loops: list[Loop], state: SampleState) -> Iterator[Write]:
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    own_loops = (loop.node for loop in loops if loop.node.body is code.body)
    counters = [node for loop in own_loops if isinstance(loop, ast.For) for node in ast.walk(loop.target)]
    for target in _targets([*counters, *nodes], state):
        while isinstance(target, ast.Attribute) and target.attr in state.names:
            target = target.value
        if isinstance(target, ast.Name) and (code.file, target.id) in state.globals:
            is_rebound_locally = isinstance(target.ctx, ast.Store) and not (
                code.is_top_level or target.id in declared
            )
            if not is_rebound_locally:
                yield Write(target.id, code.file, target.lineno, code.within_epochs, is_certain=False)
