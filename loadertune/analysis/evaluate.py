"""Works out the value of an expression in a running script, without calling any of the script's functions.

This tells how many turns `for epoch in range(args.epochs)` takes.
It knows literals, names, attributes, items, whole-number arithmetic, comparisons and a few built-in calls.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from loadertune.analysis import source

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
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
_TAKE_AS_MANY_TURNS = ("tqdm", "track", "enumerate")


class Unknown(Exception):
    """The expression's value cannot be worked out."""


def variables_of(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}


class Evaluator:
    """Evaluates expressions with the given variables."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = variables

    def value_of(self, node: ast.expr) -> Any:
        """Returns the expression's value, or raises Unknown."""
        try:
            return self._compute(node)
        except Exception as error:  # The script's own objects may raise anything when they are looked into.
            raise Unknown from error

    def look_up(self, node: ast.Name | ast.Attribute | ast.Subscript) -> Any:
        """Returns the present value of a variable, an attribute or an item."""
        if isinstance(node, ast.Attribute):
            return getattr(self.value_of(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return self.value_of(node.value)[self.value_of(node.slice)]
        value = self.variables[node.id]
        if type(value).__module__.startswith("tqdm"):
            return value.iterable
        return value

    def _compute(self, node: ast.expr) -> Any:
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.look_up(node)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ):
                return _OPERATORS[type(op)](self._compute(left), self._compute(right))
            case ast.NamedExpr(value=value):
                return self._compute(value)
            case ast.Call():
                return self.call(node)
        return ast.literal_eval(node)

    def call(self, call: ast.Call) -> Any:
        """Returns the value of a call that only makes a range or a number, or wraps what a loop goes over."""
        name = source.name_of(call.func)
        arguments = [self._compute(argument) for argument in call.args]
        if name in ("range", "trange"):
            return range(*arguments)
        if name == "int":
            return int(arguments[0])
        if name in _TAKE_AS_MANY_TURNS:
            return arguments[0]
        raise Unknown
