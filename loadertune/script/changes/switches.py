"""Leaves out the branches that a run's options switch off, since a write there never happens."""

import argparse
import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from loadertune.script import source
from loadertune.script.run_length import value_of

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.In: lambda item, among: item in among,
    ast.NotIn: lambda item, among: item not in among,
}
_IMMUTABLE = str, int, float, tuple, frozenset, type(None)


class Switches:
    """An option is a global that is set once, or a field of argparse or Hydra that `files` never set."""

    def __init__(self, files: Iterable[str]) -> None:
        self._set_by_the_script = {
            name for file in files for node in source.nodes_of(file) for name in _fields_set_by(node)
        }

    def live_nodes(self, node: ast.AST, file: str, variables: Mapping[str, Any]) -> Iterator[ast.AST]:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If) and (holds := self._holds(node.test, file, variables)) is not None:
            children = [node.test, *(node.body if holds else node.orelse)]
        yield node
        for child in children:
            yield from self.live_nodes(child, file, variables)

    def _holds(self, test: ast.expr, file: str, variables: Mapping[str, Any]) -> bool | None:
        """None unless it is the same for the whole run."""
        match test:
            case ast.BoolOp(op=op, values=parts):
                found, deciding = {self._holds(p, file, variables) for p in parts}, isinstance(op, ast.Or)
                return deciding if deciding in found else None if None in found else not deciding
            case ast.UnaryOp(op=ast.Not(), operand=part):
                return None if (holds := self._holds(part, file, variables)) is None else not holds
        try:
            return bool(self._fixed_value(test, file, variables))
        except Exception:
            return None

    def _fixed_value(self, node: ast.expr, file: str, variables: Mapping[str, Any]) -> Any:
        match node:
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return _COMPARISONS[type(op)](*(self._fixed_value(n, file, variables) for n in (left, right)))
            case ast.Name(id=name):
                is_fixed = name not in self._set_by_the_script and _is_set_once(name, file)
            case ast.Attribute(value=owner, attr=name):
                is_fixed = name not in self._set_by_the_script and _holds_options(value_of(owner, variables))
            case _:
                return ast.literal_eval(node)
        if is_fixed and isinstance(value := value_of(node, variables), _IMMUTABLE):
            return value
        raise ValueError(node)


def _holds_options(thing: object) -> bool:
    return isinstance(thing, argparse.Namespace) or type(thing).__module__.startswith("omegaconf.")


def _fields_set_by(node: ast.AST) -> Iterator[object]:
    match node:
        case (
            ast.Attribute(attr=name, ctx=ast.Store())
            | ast.Subscript(slice=ast.Constant(value=name), ctx=ast.Store())
            | ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(value=name), _])
        ):
            yield name


def _is_set_once(name: str, file: str) -> bool:
    """By one plain statement at the top level."""
    module, *nodes = source.nodes_of(file)
    bindings = [
        node
        for node in nodes
        if (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load))
        or (isinstance(node, ast.arg) and node.arg == name)
    ]
    plain = (s for s in ast.iter_child_nodes(module) if isinstance(s, ast.Assign | ast.AnnAssign))
    return len(bindings) == 1 and any(bindings[0] in ast.walk(statement) for statement in plain)
