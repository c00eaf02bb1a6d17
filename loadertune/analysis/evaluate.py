"""Works out the value of an expression in a running script, without calling any of the script's functions.

This tells, for example, how many iterations `for epoch in range(args.epochs)` has. It understands literals,
names, attributes, items, integer arithmetic, comparisons and a few built-in calls.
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
# A loop over one of these calls has as many iterations as a loop over its first argument.
_LOOP_WRAPPERS = ("tqdm", "track", "enumerate")


class Unknown(Exception):
    """The expression's value cannot be worked out."""


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns the variables that a running frame can see: its globals, overridden by its locals."""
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
        """Returns the present value of a variable, an attribute or an item.

        A variable that holds a tqdm progress bar gives the iterable that the bar wraps.
        """
        if isinstance(node, ast.Attribute):
            return getattr(self.value_of(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            container = self.value_of(node.value)
            key = self.value_of(node.slice)
            return container[key]
        value = self.variables[node.id]
        if type(value).__module__.startswith("tqdm"):
            return value.iterable
        return value

    def _compute(self, node: ast.expr) -> Any:
        """Returns the expression's value. It may raise any error, which `value_of` turns into Unknown."""
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.look_up(node)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ):
                operation = _OPERATORS[type(op)]
                return operation(self._compute(left), self._compute(right))
            case ast.NamedExpr(value=value):
                return self._compute(value)
            case ast.Call():
                return self.call(node)
        return ast.literal_eval(node)

    def call(self, call: ast.Call) -> Any:
        """Returns the value of a call of `range` or `int`, or raises Unknown for an unfamiliar call.

        A wrapper such as `tqdm` or `enumerate` gives its first argument, which has the same length.
        """
        name = source.name_of(call.func)
        arguments = [self._compute(argument) for argument in call.args]
        if name in ("range", "trange"):
            return range(*arguments)
        if name == "int":
            return int(arguments[0])
        if name in _LOOP_WRAPPERS:
            return arguments[0]
        raise Unknown
