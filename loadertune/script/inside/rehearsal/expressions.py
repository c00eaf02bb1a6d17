"""Works out the values of expressions in a rehearsal. What would need the script's own code is unknown."""

import ast
import functools
import inspect
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType, MethodType
from typing import Any, TypeGuard

from torch.utils.data import Dataset

from loadertune.analysis.source import definitions_of, is_library, name_of, never_ends
from loadertune.script.inside import source
from loadertune.script.inside.rehearsal.memory import PLAIN, Memory, Scope
from loadertune.script.inside.rehearsal.stand_ins import (
    BATCH,
    UNKNOWN,
    Opaque,
    StandIn,
    Tally,
    is_a_real_loader,
)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}
_CONTAINERS = (list, tuple, set, frozenset, dict, range)
_ON_NUMBERS = (int, float, bool, abs, min, max, round, divmod, range, math.ceil, math.floor, itertools.count)
_ON_ITERABLES = (iter, enumerate, zip, itertools.islice, itertools.chain, itertools.cycle)
_READ_IT_ALL = (list, tuple, sum, sorted)
_PROGRESS_BARS = ("tqdm", "track", "progress_bar")
_READS_ITS_ARGUMENT = re.compile(r"(?i).*(eval|valid|test|predict).*|run")
_BUILDS_A_LOADER = re.compile(r"\w*DataLoader")
_MOST_ITEMS = 1000  # A longer list is data, and a loop over it is no part of the run's plan.

CallFunction = Callable[[FunctionType, list[Any], dict[str, Any]], Any]


class OutOfFuel(Exception):
    """The rehearsal has done as much work as it may."""


class Items:
    """An iterator of the rehearsal's own. Advancing one of the script's would change the script."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items


def truth_of(value: Any) -> bool | None:
    """Returns None if it is unknown whether the value counts as true."""
    kind = type(value)
    if kind in PLAIN or kind in _CONTAINERS:
        return bool(value)
    if kind is Opaque:
        return None
    if kind is StandIn or is_a_real_loader(value):
        return True
    return None if hasattr(kind, "__bool__") or hasattr(kind, "__len__") else True


def operate(operation: ast.AST, *operands: Any) -> Any:
    function = _OPERATORS.get(type(operation))
    if function is None or any(type(operand) not in PLAIN for operand in operands):
        return UNKNOWN
    if isinstance(operation, ast.Add | ast.Mult) and any(type(operand) is str for operand in operands):
        return UNKNOWN  # A text could grow without bound.
    return _attempt(function, *operands)


def _attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (ArithmeticError, TypeError, ValueError):
        return UNKNOWN


def _compare(operation: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operation, ast.Is | ast.IsNot):
        if left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        return (left is right) == isinstance(operation, ast.Is)
    if isinstance(operation, ast.In | ast.NotIn):
        if type(left) not in PLAIN or type(right) not in _CONTAINERS:
            return UNKNOWN
        if type(right) in (list, tuple) and any(type(item) not in PLAIN for item in right):
            return UNKNOWN
        return (left in right) == isinstance(operation, ast.In)
    return operate(operation, left, right)


class Expressions:
    def __init__(self, tally: Tally, memory: Memory, call: CallFunction, folder: str, fuel: int) -> None:
        """`call` rehearses one of the user's functions. Each node that is visited uses one unit of `fuel`."""
        self._tally = tally
        self._memory = memory
        self._call_function = call
        self._folder = folder
        self._fuel = fuel
        self._visitors: dict[type, Callable[[Any, Scope], Any]] = {
            ast.Constant: lambda node, scope: node.value,
            ast.Name: lambda node, scope: memory.variable(node.id, scope),
            ast.Attribute: self._attribute,
            ast.Subscript: self._item,
            ast.BinOp: self._binary,
            ast.UnaryOp: self._unary,
            ast.BoolOp: self._and_or,
            ast.Compare: self._comparison,
            ast.IfExp: self._choice,
            ast.NamedExpr: self._named,
            ast.Tuple: self._sequence,
            ast.List: self._sequence,
            ast.Dict: self._dictionary,
            ast.ListComp: self._comprehension,
            ast.GeneratorExp: self._comprehension,
            ast.Call: self._call,
        }

    def use_fuel(self) -> None:
        self._fuel -= 1
        if self._fuel < 0:
            raise OutOfFuel

    def value_of(self, node: ast.expr, scope: Scope) -> Any:
        self.use_fuel()
        visit = self._visitors.get(type(node))
        return visit(node, scope) if visit else UNKNOWN

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self._memory.set_variable(target.id, value, scope)
        elif isinstance(target, ast.Attribute):
            self._memory.set_member(self.value_of(target.value, scope), target.attr, value, is_item=False)
        elif isinstance(target, ast.Subscript):
            key = self.value_of(target.slice, scope)
            self._memory.set_member(self.value_of(target.value, scope), key, value, is_item=True)
        elif isinstance(target, ast.Tuple | ast.List):
            if type(value) not in (tuple, list) or len(value) != len(target.elts):
                value = [value if value is None or value is BATCH else UNKNOWN] * len(target.elts)
            for part, part_value in zip(target.elts, value, strict=True):
                self.assign(part, part_value, scope)

    def items_of(self, value: Any) -> Iterator[Any] | None:
        """Returns what a loop over a value would get, or None if that is unknown."""
        if isinstance(value, Items):
            return value.items
        if isinstance(value, range | StandIn):
            return iter(value)
        if type(value) in _CONTAINERS:
            return iter(list(value)) if len(value) <= _MOST_ITEMS else None
        if isinstance(value, Opaque) or type(value) in PLAIN:
            return None
        stand_in = self._tally.stand_in_for(value)
        return None if stand_in is None else iter(stand_in)

    def _attribute(self, node: ast.Attribute, scope: Scope) -> Any:
        return self._attribute_of(self.value_of(node.value, scope), node.attr)

    def _attribute_of(self, owner: Any, name: str) -> Any:
        """A property of the user's is rehearsed too, since it may build a loader or count its calls."""
        descriptor = getattr(type(owner), name, None)
        getter = None
        if isinstance(descriptor, property):
            getter = descriptor.fget
        elif isinstance(descriptor, functools.cached_property) and name not in vars(owner):
            getter = descriptor.func
        if _is_the_users(getter):
            return self._call_function(getter, [owner], {})
        return self._memory.member(owner, name, is_item=False)

    def _item(self, node: ast.Subscript, scope: Scope) -> Any:
        owner = self.value_of(node.value, scope)
        key = self.value_of(node.slice, scope)
        getter = getattr(type(owner), "__getitem__", None)
        if _is_the_users(getter):
            return UNKNOWN if isinstance(owner, Dataset) else self._call_function(getter, [owner, key], {})
        # Indexing anything else might read a sample, and a defaultdict would gain the key.
        is_safe = type(owner) in (list, tuple) or (hasattr(type(owner), "keys") and not _has_default(owner))
        if not is_safe:
            return UNKNOWN
        return self._memory.member(owner, key, is_item=True)

    def _binary(self, node: ast.BinOp, scope: Scope) -> Any:
        return operate(node.op, self.value_of(node.left, scope), self.value_of(node.right, scope))

    def _unary(self, node: ast.UnaryOp, scope: Scope) -> Any:
        operand = self.value_of(node.operand, scope)
        if not isinstance(node.op, ast.Not):
            return operate(node.op, operand)
        truth = truth_of(operand)
        return UNKNOWN if truth is None else not truth

    def _and_or(self, node: ast.BoolOp, scope: Scope) -> Any:
        decides = isinstance(node.op, ast.Or)
        has_an_unknown_part = False
        value: Any = UNKNOWN
        for part in node.values:
            value = self.value_of(part, scope)
            truth = truth_of(value)
            if truth is decides:
                return decides if has_an_unknown_part else value
            has_an_unknown_part |= truth is None
        return UNKNOWN if has_an_unknown_part else value

    def _comparison(self, node: ast.Compare, scope: Scope) -> Any:
        left = self.value_of(node.left, scope)
        for operation, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value_of(operand, scope)
            outcome = _compare(operation, left, right)
            if outcome is not True:
                return outcome
            left = right
        return True

    def _choice(self, node: ast.IfExp, scope: Scope) -> Any:
        truth = truth_of(self.value_of(node.test, scope))
        if truth is not None:
            return self.value_of(node.body if truth else node.orelse, scope)
        # With `tqdm(loader) if is_main() else loader`, either side will do.
        value = self.value_of(node.body, scope)
        return value if isinstance(value, StandIn | Items) or is_a_real_loader(value) else UNKNOWN

    def _named(self, node: ast.NamedExpr, scope: Scope) -> Any:
        value = self.value_of(node.value, scope)
        self.assign(node.target, value, scope)
        return value

    def _sequence(self, node: ast.Tuple | ast.List, scope: Scope) -> Any:
        if not node.elts or any(isinstance(part, ast.Starred) for part in node.elts):
            return UNKNOWN  # An empty list is there to be filled, which a rehearsal does not follow.
        return tuple(self.value_of(part, scope) for part in node.elts)

    def _dictionary(self, node: ast.Dict, scope: Scope) -> Any:
        keys = [self.value_of(key, scope) if key else UNKNOWN for key in node.keys]
        values = [self.value_of(value, scope) for value in node.values]
        if not keys or any(type(key) not in PLAIN for key in keys):
            return UNKNOWN
        return dict(zip(keys, values, strict=True))

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, scope: Scope) -> Any:
        loop = node.generators[0]
        inner = Scope(scope.file, dict(scope.local), scope.globals)
        for item in self.items_of(self.value_of(loop.iter, scope)) or ():
            self.assign(loop.target, item, inner)
            self.value_of(node.elt, inner)
        return UNKNOWN

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        name = name_of(node.func)
        arguments = [self.value_of(argument, scope) for argument in node.args]
        keywords = {word.arg: self.value_of(word.value, scope) for word in node.keywords if word.arg}
        if isinstance(node.func, ast.Attribute):
            owner = self.value_of(node.func.value, scope)
            outcome = self._known_method(owner, name, arguments)
            if outcome is not UNKNOWN:
                return outcome
            function = self._attribute_of(owner, name)
        else:
            function = self.value_of(node.func, scope)

        built = self._loader_built_at(node, scope)
        if built is not None:
            return built
        if name in _PROGRESS_BARS:
            return arguments[0] if arguments else keywords.get("iterable", UNKNOWN)
        if name == "trange":
            return self._built_in(range, arguments, {})
        if type(function) is MethodType:
            arguments = [function.__self__, *arguments]
            function = function.__func__
        if type(function) is FunctionType:
            function = inspect.unwrap(function)
        if _is_the_users(function):
            if not inspect.isgeneratorfunction(function):
                return self._call_function(function, arguments, keywords)
        elif (outcome := self._built_in(function, arguments, keywords)) is not UNKNOWN:
            return outcome
        return self._given_a_loader(function, name, [*arguments, *keywords.values()])

    def _known_method(self, owner: Any, name: str, arguments: list[Any]) -> Any:
        if name == "next" and not arguments and not isinstance(owner, Opaque):
            stand_in = owner if isinstance(owner, StandIn) else self._tally.stand_in_for(owner)
            if isinstance(stand_in, StandIn):
                return stand_in.next_or_none()
            return self._next(owner)
        if name == "get" and arguments and hasattr(type(owner), "keys") and type(arguments[0]) in PLAIN:
            if arguments[0] not in owner:
                return arguments[1] if arguments[1:] else None
            return self._memory.member(owner, arguments[0], is_item=True)
        if name in ("items", "values", "keys") and type(owner) is dict:
            return tuple(getattr(owner, name)())
        return UNKNOWN

    def _loader_built_at(self, node: ast.Call, scope: Scope) -> StandIn | None:
        if "loader" not in name_of(node.func).lower():
            return None
        place = f"{source.shortened(scope.file, self._folder)}:{node.lineno}"
        built_here = [used for used in self._tally.loaders if place in (used.site.place, *used.site.callers)]
        if len(built_here) == 1:
            stand_in = StandIn(self._tally, built_here[0])
        elif _BUILDS_A_LOADER.fullmatch(name_of(node.func)):
            stand_in = StandIn(self._tally, place)
        else:
            return None
        self._tally.reads[stand_in.key].builds += 1
        return stand_in

    def _built_in(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if _is_among(function, _ON_NUMBERS) and all(type(value) in PLAIN for value in arguments):
            value = _attempt(function, *arguments)
            return Items(value) if type(value) is itertools.count else value
        if not arguments:
            return UNKNOWN
        if function is len:
            return self._length(arguments[0])
        if function is next:
            return self._next(*arguments[:2])
        if function is getattr and arguments[1:] and type(arguments[1]) is str:
            owner, name, *default = arguments
            value = self._attribute_of(owner, name)
            is_missing = value is UNKNOWN and not isinstance(owner, Opaque) and name not in dir(owner)
            return default[0] if default and is_missing else value
        if _is_among(function, _ON_ITERABLES):
            parts = [
                value if type(value) in PLAIN else self.items_of(value) or UNKNOWN for value in arguments
            ]
            items = _attempt(function, *parts, **{k: v for k, v in keywords.items() if k == "start"})
            return UNKNOWN if items is UNKNOWN else Items(items)
        if _is_among(function, _READ_IT_ALL) and type(arguments[0]) not in _CONTAINERS:
            self._read_all_of(arguments[0])
        return UNKNOWN

    def _length(self, value: Any) -> Any:
        if isinstance(value, Opaque | Items):
            return UNKNOWN
        if type(value) in (list, set, dict) and not value:
            return UNKNOWN  # It is there to be filled.
        try:
            return len(value)
        except Exception:  # The script's own objects may raise anything when they are looked into.
            return UNKNOWN

    def _next(self, iterator: Any, *default: Any) -> Any:
        """Raises StopIteration where the script's own call would."""
        stand_in = None if isinstance(iterator, Opaque | Items) else self._tally.stand_in_for(iterator)
        if isinstance(iterator, Items):
            return next(iterator.items, *default)
        if isinstance(stand_in, GeneratorType):
            return next(stand_in)
        wrapper = iterator if isinstance(iterator, StandIn) else stand_in
        if not isinstance(wrapper, StandIn):
            return UNKNOWN
        return wrapper.next_or_none() or (default[0] if default else wrapper.next_or_none())

    def _read_all_of(self, value: Any) -> None:
        for _ in self.items_of(value) or ():
            self.use_fuel()

    def _given_a_loader(self, function: Any, name: str, arguments: list[Any]) -> Any:
        """Guesses what code that we do not follow does with a loader: it evaluates on it, or wraps it."""
        given = [value for value in arguments if isinstance(value, StandIn) or is_a_real_loader(value)]
        if len(given) != 1:
            return UNKNOWN
        stand_in = given[0] if isinstance(given[0], StandIn) else self._tally.stand_in_for(given[0])
        if not isinstance(stand_in, StandIn):
            return UNKNOWN
        self._tally.events += 1
        if inspect.isgeneratorfunction(function) and _loops_for_ever(function):
            return Items(stand_in.endlessly())
        if _READS_ITS_ARGUMENT.fullmatch(name) and not inspect.isgeneratorfunction(function):
            self._read_all_of(stand_in)
            return UNKNOWN
        return StandIn(self._tally, stand_in.key)


def _is_the_users(function: Any) -> TypeGuard[FunctionType]:
    return type(function) is FunctionType and not is_library(function.__code__.co_filename)


def _is_among(function: Any, functions: tuple[Any, ...]) -> bool:
    """Compares by identity, since `in` would run the script's own `__eq__`."""
    return any(function is other for other in functions)


def _has_default(mapping: Any) -> bool:
    return hasattr(type(mapping), "__missing__")


def _loops_for_ever(function: FunctionType) -> bool:
    for definition in definitions_of(function.__code__):
        for node in ast.walk(definition):
            if isinstance(node, ast.While) and never_ends(node):
                return True
    return False
