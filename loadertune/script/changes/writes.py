"""Reads the user's source for writes to a dataset's state that may run once training has begun."""

import ast
import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from loadertune.execution.trial_process.tracebacks import is_library
from loadertune.script import source
from loadertune.script.changes.state import MUTATORS, SampleState
from loadertune.script.loops import Loop
from loadertune.script.run_length import value_of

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
    frame: FrameType | None = None  # if it is running now


def writes_to(state: SampleState, loops: list[Loop], has_a_trainer: bool) -> list[Write]:
    """`loops` are those around the step, innermost first."""
    functions = _users_functions()
    theirs = [loop for loop in loops if source.is_theirs(loop.frame)]
    waiting = [
        _Code(loop.frame.f_code.co_filename, loop.node.body, loop is loops[0], loop.frame) for loop in theirs
    ]
    for name in filter(_CALLBACK.fullmatch, functions) if has_a_trainer else ():
        waiting += [
            _Code(file, node.body, bool(_EACH_BATCH.fullmatch(name))) for file, node in functions[name]
        ]
    found: list[Write] = []
    followed = set()
    for code in waiting:
        nodes = [node for statement in code.body for node in ast.walk(statement)]
        found += _writes_among(nodes, code, state)
        found += _to_globals(nodes, code, loops, state)
        for name in {_name_of(node.func) for node in nodes if isinstance(node, ast.Call)}:
            if (name, code.within_epochs) not in followed and name not in (
                *state.names,
                "__init__",
                "set_epoch",
            ):
                followed.add((name, code.within_epochs))
                own = (pair for pair in functions.get(name, ()) if not state.changed_by(name))
                waiting += [_Code(file, node.body, code.within_epochs) for file, node in own]
    return found


def _users_functions() -> dict[str, list[tuple[str, ast.FunctionDef]]]:
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    functions = defaultdict(list)
    for file in sorted(file for file in files if isinstance(file, str) and file.endswith(".py")):
        for node in () if is_library(file) else source.nodes_of(file):
            if isinstance(node, ast.FunctionDef):
                functions[node.name].append((file, node))
    return functions


def _name_of(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _targets(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """What is assigned to, or changed in place."""
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target: ast.expr = node
        elif (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS
        ):
            target = node.func.value
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        yield target


def _writes_among(nodes: list[ast.AST], code: _Code, state: SampleState) -> Iterator[Write]:
    written = [
        (t.attr, t.value)
        for t in _targets(nodes)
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
        known: list[Any] = []
        with contextlib.suppress(Exception):
            known = [value_of(owner, code.frame)] if code.frame else []
        is_ours = any(thing is one for thing in state.objects for one in known)
        if is_ours or not (known or ast.unparse(owner) == "self"):
            yield Write(name, code.file, owner.lineno, code.within_epochs, is_ours)


def _to_globals(nodes: list[ast.AST], code: _Code, loops: list[Loop], state: SampleState) -> Iterator[Write]:
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    is_top_level = code.frame is not None and code.frame.f_code.co_name == "<module>"
    own_loops = (loop.node for loop in loops if loop.node.body is code.body)
    counters = [node for loop in own_loops if isinstance(loop, ast.For) for node in ast.walk(loop.target)]
    for target in _targets([*counters, *nodes]):
        while isinstance(target, ast.Attribute) and target.attr in state.names:
            target = target.value
        if isinstance(target, ast.Name) and (code.file, target.id) in state.globals:
            is_rebound_locally = isinstance(target.ctx, ast.Store) and not (
                is_top_level or target.id in declared
            )
            if not is_rebound_locally:
                yield Write(target.id, code.file, target.lineno, code.within_epochs, is_certain=False)
