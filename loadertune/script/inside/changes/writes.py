"""Reads the user's source for writes to a dataset's state that may run once training has begun.

We watch only a script's first few steps, and a change at epoch 30 would escape that. So the search starts at
the bodies of the loops around the step, and at a framework's callbacks. It follows their calls into the
user's functions by name. In each block it looks for writes to the state that samples depend on.
"""

import ast
import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadertune.analysis import objects
from loadertune.analysis.effects import Target, set_by_setattr, written_by
from loadertune.analysis.evaluate import Evaluator, Unknown, stored_value_of, variables_of
from loadertune.analysis.source import is_library, name_of, nodes_of, parameters_of
from loadertune.script.inside import source
from loadertune.script.inside.changes.switches import Switches
from loadertune.script.inside.loops import Loop
from loadertune.trial.inspecting.sample_state import SampleState

_CALLBACK = re.compile(r"on_\w+|\w+_step|\w+_epoch_end")
_EACH_BATCH = re.compile(r"on_(train_batch|step)_\w+|training_step")


@dataclass(frozen=True)
class Write:
    name: str
    file: str
    line: int
    within_epochs: bool
    is_certain: bool  # True if the object is the dataset's, and not just one with an attribute of that name.


@dataclass(frozen=True)
class _Block:
    """The body of a loop or of a function that may run during training."""

    file: str
    body: list[ast.stmt]
    within_epochs: bool
    variables: Mapping[str, Any]  # Only those whose values are known.
    is_top_level: bool = False
    loop_variables: ast.expr | None = None  # A `for` loop assigns these at each turn.

    def called(self, call: ast.Call, file: str, function: ast.FunctionDef) -> "_Block":
        """Returns the body of a function that this block calls, with the variables that it would see."""
        variables = {}
        if file == self.file:
            # A function in the same file sees this block's variables, as a closure or as globals.
            own_names = _local_names(function)
            variables = {name: value for name, value in self.variables.items() if name not in own_names}
        for name, argument in _arguments_by_name(call, function):
            with contextlib.suppress(Unknown):
                variables[name] = stored_value_of(argument, self.variables)
        return _Block(file, function.body, self.within_epochs, variables)


def writes_to(state: SampleState, loops: list[Loop], framework_runs_loop: bool) -> list[Write]:
    """`loops` are those around the step, innermost first."""
    files = _users_files()
    functions = _functions_in(files)
    switches = Switches(files)
    finder = _WriteFinder(state)
    blocks = list(_loop_bodies(loops))
    if framework_runs_loop:
        blocks += _callbacks(functions)

    found: list[Write] = []
    followed = set()
    for block in blocks:  # The list grows as calls are followed.
        nodes = switches.live_nodes(block.body, block.file, block.variables)
        found += finder.writes_in(block, nodes)
        for node in nodes:
            if not isinstance(node, ast.Call) or (node, block.within_epochs) in followed:
                continue
            followed.add((node, block.within_epochs))
            name = name_of(node.func)
            if name in functions and not _is_a_method_of_the_dataset(name, state):
                blocks += [block.called(node, file, function) for file, function in functions[name]]
    return found


class _WriteFinder:
    """Finds the writes in one block that reach the state of one loader."""

    def __init__(self, state: SampleState) -> None:
        self._state = state
        self._object_ids = {id(thing) for thing in state.objects}
        self._container_names: dict[
            int, str
        ] = {}  # By its id, what the dataset calls each of its containers.
        for thing in state.objects:
            for name, value in objects.attributes_of(thing):
                if name in state.attributes and hasattr(value, "__setitem__"):
                    self._container_names[id(value)] = str(name)

    def writes_in(self, block: _Block, nodes: list[ast.AST]) -> Iterator[Write]:
        yield from self._to_attributes(block, nodes)
        yield from self._through_other_names(block, nodes)
        yield from self._to_globals(block, nodes)

    def _to_attributes(self, block: _Block, nodes: list[ast.AST]) -> Iterator[Write]:
        """Finds writes such as `dataset.size = 16`, and calls of the dataset's methods that make one."""
        evaluator = Evaluator(block.variables)
        for owner, name in self._attributes_written(nodes):
            if name not in self._state.attributes:
                continue
            try:
                is_certain = id(evaluator.value_of(owner)) in self._object_ids
                is_possible = is_certain
            except Unknown:
                is_certain = False
                is_possible = ast.unparse(owner) != "self"  # That `self` is a callback or a model.
            if is_possible:
                yield Write(name, block.file, owner.lineno, block.within_epochs, is_certain)

    def _attributes_written(self, nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, str]]:
        """Yields the owner and the name of each attribute that is written, the direct writes first."""
        for written in self._written(nodes):
            if isinstance(written, ast.Attribute):
                yield written.value, written.attr
        for node in nodes:
            assigned = set_by_setattr(node)
            if assigned:
                yield assigned
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                changed = self._state.changed_by(node.func.attr)
                if changed:
                    yield node.func.value, changed

    def _through_other_names(self, block: _Block, nodes: list[ast.AST]) -> Iterator[Write]:
        """Finds changes to a container of the dataset's that are made through a variable or a parameter."""
        evaluator = Evaluator(block.variables)
        for node in nodes:
            if isinstance(node, ast.Name):
                continue  # Giving the variable another value leaves the container as it is.
            for target in written_by(node):
                if not isinstance(target.node, ast.Name) or target.node.id not in block.variables:
                    continue
                name = self._container_names.get(id(evaluator.value_of(target.node)))
                if name and not self._is_an_unread_key(name, target):
                    yield Write(name, block.file, target.node.lineno, block.within_epochs, is_certain=True)

    def _to_globals(self, block: _Block, nodes: list[ast.AST]) -> Iterator[Write]:
        declared_global = set()
        for node in nodes:
            if isinstance(node, ast.Global):
                declared_global.update(node.names)
        if block.loop_variables:
            nodes = [*ast.walk(block.loop_variables), *nodes]
        for written in self._written(nodes):
            while isinstance(written, ast.Attribute) and written.attr in self._state.names:
                written = written.value
            if not isinstance(written, ast.Name) or (block.file, written.id) not in self._state.globals:
                continue
            is_assigned = isinstance(written.ctx, ast.Store)
            if is_assigned and not block.is_top_level and written.id not in declared_global:
                continue  # This is a local variable with the same name.
            yield Write(written.id, block.file, written.lineno, block.within_epochs, is_certain=False)

    def _written(self, nodes: list[ast.AST]) -> Iterator[ast.expr]:
        for node in nodes:
            for target in written_by(node):
                if not self._is_an_unread_key(name_of(target.node), target):
                    yield target.node

    def _is_an_unread_key(self, name: str, target: Target) -> bool:
        """Returns True for a write such as `config["step"] = 1`, if samples never read that key."""
        return isinstance(target.key, ast.Constant) and self._state.ignores(name, target.key.value)


_Functions = dict[str, list[tuple[str, ast.FunctionDef]]]  # By name, each definition with its file.


def _users_files() -> list[str]:
    files = set()
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not is_library(file):
            files.add(file)
    return sorted(files)


def _functions_in(files: list[str]) -> _Functions:
    functions = defaultdict(list)
    for file in files:
        for node in nodes_of(file):
            if isinstance(node, ast.FunctionDef):
                functions[node.name].append((file, node))
    return functions


def _loop_bodies(loops: list[Loop]) -> Iterator[_Block]:
    for loop in loops:
        if source.is_theirs(loop.frame):
            code = loop.frame.f_code
            yield _Block(
                code.co_filename,
                loop.node.body,
                within_epochs=loop is loops[0],
                variables=variables_of(loop.frame),
                is_top_level=code.co_name == "<module>",
                loop_variables=loop.node.target if isinstance(loop.node, ast.For) else None,
            )


def _callbacks(functions: _Functions) -> Iterator[_Block]:
    for name, definitions in functions.items():
        if _CALLBACK.fullmatch(name):
            for file, function in definitions:
                yield _Block(file, function.body, bool(_EACH_BATCH.fullmatch(name)), variables={})


def _is_a_method_of_the_dataset(name: str, state: SampleState) -> bool:
    """Such a method is not followed, since it is judged at the line that calls it, or by the data checks."""
    return name in state.names or name in ("__init__", "set_epoch") or state.changed_by(name) is not None


def _local_names(function: ast.FunctionDef) -> set[str]:
    names = parameters_of(function)
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _arguments_by_name(call: ast.Call, function: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    parameters = [parameter.arg for parameter in function.args.posonlyargs + function.args.args]
    if isinstance(call.func, ast.Attribute) and parameters[:1] in (["self"], ["cls"]):
        del parameters[0]
    yield from zip(parameters, call.args, strict=False)
    for keyword in call.keywords:
        if keyword.arg:
            yield keyword.arg, keyword.value
