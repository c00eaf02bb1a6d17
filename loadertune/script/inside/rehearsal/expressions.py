"""Evaluates expressions in a rehearsal, which is a dry run of a script's loops that only counts batches.

Any value that could only be had by running the script's own code, such as a loss, is UNKNOWN.
"""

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
    """The dry run of the script's loops has visited as many syntax nodes as it may."""


class Items:
    """Wraps an iterator that the dry run of the script's loops has made itself, and may therefore advance.

    Advancing one of the script's own iterators would change the real script.
    """

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items


def truth_of(value: Any) -> bool | None:
    """Return whether a value counts as true, or None if finding that out would run the script's own code."""
    kind = type(value)
    if kind in PLAIN or kind in _CONTAINERS:
        return bool(value)
    if kind is Opaque:
        return None
    if kind is StandIn or is_a_real_loader(value):
        return True
    if hasattr(kind, "__bool__") or hasattr(kind, "__len__"):
        return None
    return True


def operate(operation: ast.AST, *operands: Any) -> Any:
    """Apply an arithmetic or comparison operator to numbers, strings, booleans or None.

    The result is UNKNOWN for other operands, whose operators could run the script's own code.
    """
    function = _OPERATORS.get(type(operation))
    if function is None or any(type(operand) not in PLAIN for operand in operands):
        return UNKNOWN
    if isinstance(operation, ast.Add | ast.Mult) and any(type(operand) is str for operand in operands):
        return UNKNOWN  # A text could grow without bound.
    return _attempt(function, *operands)


def _attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a function, and return UNKNOWN if it rejects its arguments, as in a division by zero."""
    try:
        return function(*arguments, **keywords)
    except (ArithmeticError, TypeError, ValueError):
        return UNKNOWN


def _compare(operation: ast.cmpop, left: Any, right: Any) -> Any:
    """Return the result of one comparison, such as `<`, `is` or `in`, or UNKNOWN if it cannot be told."""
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
    """Evaluates the syntax nodes of expressions without running the script's code or changing its objects."""

    def __init__(self, tally: Tally, memory: Memory, call: CallFunction, folder: str, fuel: int) -> None:
        """`call` interprets one of the user's functions. `fuel` is how many syntax nodes may be visited."""
        self._tally = tally
        self._memory = memory
        self._call_function = call
        self._folder = folder
        self._fuel = fuel
        self._visitors: dict[type, Callable[[Any, Scope], Any]] = {
            ast.Constant: lambda node, scope: node.value,
            ast.Name: lambda node, scope: memory.variable(node.id, scope),
            ast.Attribute: self._attribute,
            ast.Subscript: self._subscript,
            ast.BinOp: self._binary_operation,
            ast.UnaryOp: self._unary_operation,
            ast.BoolOp: self._and_or,
            ast.Compare: self._comparison,
            ast.IfExp: self._conditional,
            ast.NamedExpr: self._walrus,
            ast.Tuple: self._sequence,
            ast.List: self._sequence,
            ast.Dict: self._dictionary,
            ast.ListComp: self._comprehension,
            ast.GeneratorExp: self._comprehension,
            ast.Call: self._call,
        }

    def use_fuel(self) -> None:
        """Count one visited syntax node, and raise OutOfFuel at the limit, so that every dry run ends."""
        self._fuel -= 1
        if self._fuel < 0:
            raise OutOfFuel

    def value_of(self, node: ast.expr, scope: Scope) -> Any:
        """Return the value of an expression, or UNKNOWN if that would take running the script's code."""
        self.use_fuel()
        visit = self._visitors.get(type(node))
        if visit is None:
            return UNKNOWN
        return visit(node, scope)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        """Assign a value to a variable, attribute, item or tuple, in the dry run only.

        The script's real objects do not change.
        """
        if isinstance(target, ast.Name):
            self._memory.set_variable(target.id, value, scope)
        elif isinstance(target, ast.Attribute):
            owner = self.value_of(target.value, scope)
            self._memory.set_member(owner, target.attr, value, is_item=False)
        elif isinstance(target, ast.Subscript):
            key = self.value_of(target.slice, scope)
            owner = self.value_of(target.value, scope)
            self._memory.set_member(owner, key, value, is_item=True)
        elif isinstance(target, ast.Tuple | ast.List):
            values = _unpacked(value, len(target.elts))
            for part, part_value in zip(target.elts, values, strict=True):
                self.assign(part, part_value, scope)

    def items_of(self, value: Any) -> Iterator[Any] | None:
        """Return an iterator over what a loop over this value would get, or None if that is unknown.

        A DataLoader is not really read. Its iterator yields placeholders, and counts them as batches.
        """
        if isinstance(value, Items):
            return value.items
        if isinstance(value, range | StandIn):
            return iter(value)
        if type(value) in _CONTAINERS:
            if len(value) > _MOST_ITEMS:
                return None
            return iter(list(value))
        if isinstance(value, Opaque) or type(value) in PLAIN:
            return None
        stand_in = self._tally.stand_in_for(value)
        if stand_in is None:
            return None
        return iter(stand_in)

    def _attribute(self, node: ast.Attribute, scope: Scope) -> Any:
        """Evaluate `owner.name`."""
        owner = self.value_of(node.value, scope)
        return self._attribute_of(owner, node.attr)

    def _attribute_of(self, owner: Any, name: str) -> Any:
        """Return an attribute's value at this point of the dry run, which may have assigned it.

        A property that the user wrote is interpreted too, since it may build a loader or count its calls.
        """
        descriptor = getattr(type(owner), name, None)
        getter = None
        if isinstance(descriptor, property):
            getter = descriptor.fget
        elif isinstance(descriptor, functools.cached_property) and name not in vars(owner):
            getter = descriptor.func
        if _is_the_users(getter):
            return self._call_function(getter, [owner], {})
        return self._memory.member(owner, name, is_item=False)

    def _subscript(self, node: ast.Subscript, scope: Scope) -> Any:
        """Evaluate `owner[key]`.

        The result is UNKNOWN where indexing could read a sample or have an effect.
        """
        owner = self.value_of(node.value, scope)
        key = self.value_of(node.slice, scope)
        getter = getattr(type(owner), "__getitem__", None)
        if _is_the_users(getter):
            if isinstance(owner, Dataset):
                return UNKNOWN
            return self._call_function(getter, [owner, key], {})
        # Indexing anything else might read a sample, and a defaultdict would gain the key.
        is_safe = type(owner) in (list, tuple) or (hasattr(type(owner), "keys") and not _has_default(owner))
        if not is_safe:
            return UNKNOWN
        return self._memory.member(owner, key, is_item=True)

    def _binary_operation(self, node: ast.BinOp, scope: Scope) -> Any:
        """Evaluate an expression such as `left + right`."""
        left = self.value_of(node.left, scope)
        right = self.value_of(node.right, scope)
        return operate(node.op, left, right)

    def _unary_operation(self, node: ast.UnaryOp, scope: Scope) -> Any:
        """Evaluate `not operand` or `-operand`."""
        operand = self.value_of(node.operand, scope)
        if not isinstance(node.op, ast.Not):
            return operate(node.op, operand)
        truth = truth_of(operand)
        if truth is None:
            return UNKNOWN
        return not truth

    def _and_or(self, node: ast.BoolOp, scope: Scope) -> Any:
        """Evaluate `and` or `or`, stopping early as Python does.

        A part that decides the result, such as a false one in `and`, does so even after an unknown part.
        """
        deciding_truth = isinstance(node.op, ast.Or)
        has_an_unknown_part = False
        value: Any = UNKNOWN
        for part in node.values:
            value = self.value_of(part, scope)
            truth = truth_of(value)
            if truth is None:
                has_an_unknown_part = True
            elif truth is deciding_truth:
                return deciding_truth if has_an_unknown_part else value
        return UNKNOWN if has_an_unknown_part else value

    def _comparison(self, node: ast.Compare, scope: Scope) -> Any:
        """Evaluate a chain such as `a < b <= c`, up to the first comparison that is false or unknown."""
        left = self.value_of(node.left, scope)
        for operation, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value_of(operand, scope)
            outcome = _compare(operation, left, right)
            if outcome is not True:
                return outcome
            left = right
        return True

    def _conditional(self, node: ast.IfExp, scope: Scope) -> Any:
        """Evaluate `a if condition else b`.

        With an unknown condition, the result is `a` if that is a loader or an iterator, so that its batches
        are still counted. Otherwise it is UNKNOWN.
        """
        truth = truth_of(self.value_of(node.test, scope))
        if truth is not None:
            chosen = node.body if truth else node.orelse
            return self.value_of(chosen, scope)
        # With `tqdm(loader) if is_main() else loader`, either side will do.
        value = self.value_of(node.body, scope)
        if isinstance(value, StandIn | Items) or is_a_real_loader(value):
            return value
        return UNKNOWN

    def _walrus(self, node: ast.NamedExpr, scope: Scope) -> Any:
        """Evaluate `name := value`, which assigns the value and returns it."""
        value = self.value_of(node.value, scope)
        self.assign(node.target, value, scope)
        return value

    def _sequence(self, node: ast.Tuple | ast.List, scope: Scope) -> Any:
        """Evaluate a list or tuple display as a tuple. One that is empty or unpacks with `*` is UNKNOWN."""
        if not node.elts or any(isinstance(part, ast.Starred) for part in node.elts):
            return UNKNOWN  # An empty list is there to be filled, which a rehearsal does not follow.
        return tuple(self.value_of(part, scope) for part in node.elts)

    def _dictionary(self, node: ast.Dict, scope: Scope) -> Any:
        """Evaluate a dict display, such as `{"train": loader}`.

        It is UNKNOWN if any key is not a known number, string, boolean or None. An empty dict is UNKNOWN too,
        since code that the dry run does not follow will probably fill it.
        """
        keys: list[Any] = []
        for key_node in node.keys:
            if key_node is None:  # This entry is `**mapping`.
                keys.append(UNKNOWN)
            else:
                keys.append(self.value_of(key_node, scope))
        values = [self.value_of(value, scope) for value in node.values]
        if not keys or any(type(key) not in PLAIN for key in keys):
            return UNKNOWN
        return dict(zip(keys, values, strict=True))

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, scope: Scope) -> Any:
        """Go through a comprehension's first loop, so that any batches it reads are counted.

        Return UNKNOWN.
        """
        loop = node.generators[0]
        inner = Scope(scope.file, dict(scope.local), scope.globals)
        iterable = self.value_of(loop.iter, scope)
        for item in self.items_of(iterable) or ():
            self.assign(loop.target, item, inner)
            self.value_of(node.elt, inner)
        return UNKNOWN

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        """Evaluate a call without really making it, unless it is to a harmless built-in.

        A call that builds a loader gives a fake loader that only counts its batches, and a progress bar gives
        the iterable that it wraps. The user's own functions are interpreted from their source.
        """
        name = name_of(node.func)
        arguments = [self.value_of(argument, scope) for argument in node.args]
        keywords = {}
        for keyword in node.keywords:
            if keyword.arg:
                keywords[keyword.arg] = self.value_of(keyword.value, scope)
        if isinstance(node.func, ast.Attribute):
            owner = self.value_of(node.func.value, scope)
            outcome = self._call_known_method(owner, name, arguments)
            if outcome is not UNKNOWN:
                return outcome
            function = self._attribute_of(owner, name)
        else:
            function = self.value_of(node.func, scope)

        built = self._loader_built_at(node, scope)
        if built is not None:
            return built
        if name in _PROGRESS_BARS:
            if arguments:
                return arguments[0]
            return keywords.get("iterable", UNKNOWN)
        if name == "trange":
            return self._call_built_in(range, arguments, {})
        return self._call_value(function, name, arguments, keywords)

    def _call_value(self, function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Return what calling `function` would give, without running any of the script's code.

        One of the user's functions is interpreted from its source, and a harmless built-in is really called.
        For any other, we guess from its `name` what it does with a loader among its arguments.
        """
        if type(function) is MethodType:
            arguments = [function.__self__, *arguments]
            function = function.__func__
        if type(function) is FunctionType:
            function = inspect.unwrap(function)

        if not _is_the_users(function):
            outcome = self._call_built_in(function, arguments, keywords)
            if outcome is not UNKNOWN:
                return outcome
        elif not inspect.isgeneratorfunction(function):
            return self._call_function(function, arguments, keywords)
        return self._guess_use_of_a_loader(function, name, [*arguments, *keywords.values()])

    def _call_known_method(self, owner: Any, name: str, arguments: list[Any]) -> Any:
        """Return the result of a prefetcher's `next()`, or of a dict's `get`, `items`, `values` or `keys`.

        The result of any other method is UNKNOWN.
        """
        if name == "next" and not arguments and not isinstance(owner, Opaque):
            stand_in = owner if isinstance(owner, StandIn) else self._tally.stand_in_for(owner)
            if isinstance(stand_in, StandIn):
                return stand_in.next_or_none()
            return self._next(owner)
        if name == "get" and arguments and hasattr(type(owner), "keys") and type(arguments[0]) in PLAIN:
            key, *default = arguments
            if key not in owner:
                return default[0] if default else None
            return self._memory.member(owner, key, is_item=True)
        if name in ("items", "values", "keys") and type(owner) is dict:
            method = getattr(owner, name)
            return tuple(method())
        return UNKNOWN

    def _loader_built_at(self, node: ast.Call, scope: Scope) -> StandIn | None:
        """Return a fake loader that only counts batches if this call builds a loader, and otherwise None.

        The build is counted too, which shows whether the script makes a new loader for each epoch or fold.
        """
        if "loader" not in name_of(node.func).lower():
            return None
        place = f"{source.shortened(scope.file, self._folder)}:{node.lineno}"
        built_here = []
        for seen_loader in self._tally.loaders:
            if place == seen_loader.site.place or place in seen_loader.site.callers:
                built_here.append(seen_loader)
        if len(built_here) == 1:
            stand_in = StandIn(self._tally, built_here[0])
        elif _BUILDS_A_LOADER.fullmatch(name_of(node.func)):
            stand_in = StandIn(self._tally, place)
        else:
            return None
        self._tally.reads[stand_in.key].builds += 1
        return stand_in

    def _call_built_in(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Return the result of a harmless built-in such as `range`, `len` or `zip`, and otherwise UNKNOWN."""
        if _is_among(function, _ON_NUMBERS) and all(type(value) in PLAIN for value in arguments):
            value = _attempt(function, *arguments)
            return Items(value) if type(value) is itertools.count else value
        if not arguments:
            return UNKNOWN
        if function is len:
            return self._length(arguments[0])
        if function is next:
            return self._next(*arguments[:2])
        if function is getattr and len(arguments) > 1 and type(arguments[1]) is str:
            return self._getattr(*arguments)
        if _is_among(function, _ON_ITERABLES):
            return self._call_on_iterables(function, arguments, keywords)
        if _is_among(function, _READ_IT_ALL) and type(arguments[0]) not in _CONTAINERS:
            self._read_all_of(arguments[0])
        return UNKNOWN

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        """Evaluate `getattr`. The default is returned only if the attribute is known to be missing."""
        value = self._attribute_of(owner, name)
        is_missing = value is UNKNOWN and not isinstance(owner, Opaque) and name not in dir(owner)
        if default and is_missing:
            return default[0]
        return value

    def _call_on_iterables(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Really call a function like `zip` or `enumerate`, but on our own iterators over its arguments.

        That way none of the script's iterators is advanced, and no real batch is loaded.
        """
        safe_arguments = []
        for argument in arguments:
            if type(argument) in PLAIN:
                safe_arguments.append(argument)
            else:
                safe_arguments.append(self.items_of(argument) or UNKNOWN)
        safe_keywords = {}
        if "start" in keywords:
            safe_keywords["start"] = keywords["start"]
        items = _attempt(function, *safe_arguments, **safe_keywords)
        if items is UNKNOWN:
            return UNKNOWN
        return Items(items)

    def _length(self, value: Any) -> Any:
        """Evaluate `len(value)`. It is UNKNOWN for an empty container, which the real script may yet fill."""
        if isinstance(value, Opaque | Items):
            return UNKNOWN
        if type(value) in (list, set, dict) and not value:
            return UNKNOWN
        try:
            return len(value)
        except Exception:  # The script's own objects may raise anything when they are looked into.
            return UNKNOWN

    def _next(self, iterator: Any, *default: Any) -> Any:
        """Evaluate `next(iterator, *default)`, and raise StopIteration where the script's own call would."""
        if isinstance(iterator, Items):
            return next(iterator.items, *default)
        if isinstance(iterator, Opaque):
            return UNKNOWN
        stand_in = self._tally.stand_in_for(iterator)
        if isinstance(stand_in, GeneratorType):
            return next(stand_in)
        prefetcher = iterator if isinstance(iterator, StandIn) else stand_in
        if not isinstance(prefetcher, StandIn):
            return UNKNOWN

        batch = prefetcher.next_or_none()
        if batch is not None:
            return batch
        if default:
            return default[0]
        return prefetcher.next_or_none()  # The pass is over, so this begins the next one.

    def _read_all_of(self, value: Any) -> None:
        """Iterate over a value to its end, so that a loader in it is counted as having been read in full."""
        for _ in self.items_of(value) or ():
            self.use_fuel()

    def _guess_use_of_a_loader(self, function: Any, name: str, arguments: list[Any]) -> Any:
        """Guess the result of a call that we do not interpret, if exactly one argument is a loader.

        A function with a name like `evaluate` reads one whole pass. Any other is taken to return a wrapper
        around the loader, which is endless if it is a generator with a `while True`.
        """
        given = [value for value in arguments if isinstance(value, StandIn) or is_a_real_loader(value)]
        if len(given) != 1:
            return UNKNOWN
        stand_in = given[0]
        if not isinstance(stand_in, StandIn):
            stand_in = self._tally.stand_in_for(stand_in)
        if not isinstance(stand_in, StandIn):
            return UNKNOWN
        self._tally.events += 1
        if inspect.isgeneratorfunction(function) and _loops_for_ever(function):
            return Items(stand_in.endlessly())
        if _READS_ITS_ARGUMENT.fullmatch(name) and not inspect.isgeneratorfunction(function):
            self._read_all_of(stand_in)
            return UNKNOWN
        return StandIn(self._tally, stand_in.key)


def _unpacked(value: Any, count: int) -> list[Any]:
    """Return the `count` values that unpacking a value gives. The parts of a batch count as batches."""
    if type(value) in (tuple, list) and len(value) == count:
        return list(value)
    if value is None or value is BATCH:
        return [value] * count
    return [UNKNOWN] * count


def _is_the_users(function: Any) -> TypeGuard[FunctionType]:
    """Return True if this is a Python function that is defined in one of the user's own files."""
    return type(function) is FunctionType and not is_library(function.__code__.co_filename)


def _is_among(function: Any, functions: tuple[Any, ...]) -> bool:
    """Return True if `function` is one of `functions`. The `in` operator would run the script's `__eq__`."""
    return any(function is other for other in functions)


def _has_default(mapping: Any) -> bool:
    """Return True for a mapping like defaultdict, in which looking up a missing key adds it."""
    return hasattr(type(mapping), "__missing__")


def _loops_for_ever(function: FunctionType) -> bool:
    """Return True if the function's source has an endless `while` loop."""
    for definition in definitions_of(function.__code__):
        for node in ast.walk(definition):
            if isinstance(node, ast.While) and never_ends(node):
                return True
    return False
