"""Leaves out the branches that a run's options switch off, since a write there never happens.

An option is a value that stays the same for the whole run. It is either a global that is set once, or a field
of argparse or Hydra that the script never sets. A condition on anything else may hold at some time.
"""

import argparse
import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from loadertune.analysis import source
from loadertune.analysis.effects import set_by_setattr
from loadertune.analysis.evaluate import Evaluator, Unknown

_IMMUTABLE = (str, int, float, tuple, frozenset, type(None))


class Switches:
    def __init__(self, users_files: Iterable[str]) -> None:
        self._set_by_the_script: set[object] = set()
        for file in users_files:
            for node in source.nodes_of(file):
                self._set_by_the_script.update(_fields_set_by(node))

    def live_nodes(self, body: list[ast.stmt], file: str, variables: Mapping[str, Any]) -> list[ast.AST]:
        """Returns the nodes of a block in the order of the source, less those that can never run."""
        options = _Options(variables, file, self._set_by_the_script)
        nodes: list[ast.AST] = []
        for statement in body:
            nodes += _live_nodes(statement, options)
        return nodes


class _Options(Evaluator):
    """Knows only the values that stay the same for the whole run."""

    def __init__(self, variables: Mapping[str, Any], file: str, set_by_the_script: set[object]) -> None:
        super().__init__(variables)
        self._present = Evaluator(variables)
        self._file = file
        self._set_by_the_script = set_by_the_script

    def look_up(self, node: ast.Name | ast.Attribute | ast.Subscript) -> Any:
        if not self._is_an_option(node):
            raise Unknown
        value = self._present.value_of(node)
        if not isinstance(value, _IMMUTABLE):
            raise Unknown
        return value

    def call(self, call: ast.Call) -> Any:
        raise Unknown

    def _is_an_option(self, node: ast.expr) -> bool:
        if source.name_of(node) in self._set_by_the_script:
            return False
        if isinstance(node, ast.Name):
            return _is_set_once(node.id, self._file)
        if isinstance(node, ast.Attribute):
            owner = self._present.value_of(node.value)
            return isinstance(owner, argparse.Namespace) or type(owner).__module__.startswith("omegaconf.")
        return False


def _live_nodes(node: ast.AST, options: _Options) -> Iterator[ast.AST]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        holds = options.truth_of(node.test)
        if holds is not None:
            branch = node.body if holds else node.orelse
            children = [node.test, *branch]
    yield node
    for child in children:
        yield from _live_nodes(child, options)


def _fields_set_by(node: ast.AST) -> Iterator[object]:
    """Yields the name in `args.name = ...`, in `config["name"] = ...` and in a call of setattr."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            yield name
        case ast.Subscript(slice=ast.Constant(value=key), ctx=ast.Store()):
            yield key
    assigned = set_by_setattr(node)
    if assigned:
        _, name = assigned
        yield name


def _is_set_once(name: str, file: str) -> bool:
    """Returns True if one plain statement at the top level binds the name, and nothing else in the file."""
    bindings: list[ast.AST] = []
    for node in source.nodes_of(file):
        is_assigned = isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)
        is_a_parameter = isinstance(node, ast.arg) and node.arg == name
        if is_assigned or is_a_parameter:
            bindings.append(node)
    if len(bindings) != 1:
        return False
    for statement in source.tree_of(file).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and bindings[0] in ast.walk(statement):
            return True
    return False
