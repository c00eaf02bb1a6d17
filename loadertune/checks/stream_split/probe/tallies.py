"""Finds the counters and collections in which a running stream keeps track of the rows so far.

A stream may skip its first rows, drop the rows that it has seen, or change its samples as a count of rows
grows. Such a use is a *habit*, and the variable's present count is a *tally*. A habit is correct before the
split, where every worker sees all rows. After the split, each worker keeps a tally of its own, so the data
depends on the number of workers.

The source shows which variables are used in those ways, and the paused generators show their values.
totals.py then compares the values between workers.
"""

import ast
import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from loadertune.analysis import flow, source
from loadertune.analysis.evaluate import Evaluator, Unknown, variables_of
from loadertune.checks.stream_split.probe import slices
from loadertune.checks.stream_split.probe.limits import stages_of
from loadertune.protocol.split import Habit, OwnTally

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_DECIDE_ON_ROWS = (ast.Yield, ast.YieldFrom, ast.Continue, ast.Break, ast.Return)


class Tally(NamedTuple):
    """A variable in which a stream keeps track of its rows, and its present count or length."""

    description: OwnTally
    amount: int


def tallies_of(iterator: Any) -> dict[str, Tally]:
    """Returns the counters and collections with which a running stream keeps track of its rows.

    Each has a key that is the same at all times and in every worker.
    """
    tallies = {}
    for depth, stage in enumerate(stages_of(iterator)):
        found: list[Tally] = []
        if isinstance(stage.iterator, itertools.islice):
            found = list(_skipped_by_a_slice(stage.iterator, stage.place))
        elif isinstance(stage.iterator, types.GeneratorType) and stage.iterator.gi_frame:
            found = list(_kept_by_a_generator(stage.iterator.gi_frame))
        for tally in found:
            tallies[f"{depth}.{tally.description}"] = tally
    return tallies


def _skipped_by_a_slice(iterator: Any, place: str) -> Iterator[Tally]:
    """Yields the position of an `islice(rows, start, None)`, which only skips the first rows."""
    state = slices.state_of(iterator)
    if state is not None and state.stop is None and state.step == 1:
        yield Tally(OwnTally(Habit.SKIPS, "islice", place), state.taken)


def _kept_by_a_generator(frame: types.FrameType) -> Iterator[Tally]:
    """Yields the present size of each row counter or set of seen rows in a paused generator of the user's."""
    code = frame.f_code
    loops = source.loops_around(code, frame.f_lineno)
    if not loops or source.is_library(code.co_filename):
        return
    evaluator = Evaluator(variables_of(frame))
    for habit, variable in habits_in(loops[-1], code):
        with contextlib.suppress(Unknown):
            value = evaluator.value_of(variable)
            amount = value
            if isinstance(value, set | dict | list):
                amount = len(value)
            if type(amount) is int:
                place = source.place_of(code.co_filename, variable.lineno)
                yield Tally(OwnTally(habit, source.name_of(variable), place), amount)


@functools.cache
def habits_in(loop: source.LoopNode, code: types.CodeType) -> list[tuple[Habit, ast.expr]]:
    """Returns the variables by which a loop skips rows, drops repeats or changes samples, with each use.

    Only a variable that keeps its value throughout the loop counts. `code` is the loop's generator function.
    """
    counters = _counters_of(loop)
    collections = _collections_of(loop)
    habits: list[tuple[Habit, ast.expr]] = []
    for node in ast.walk(loop):
        if isinstance(node, ast.If):
            habits += _habits_of_a_test(node, counters, collections, code)
        elif isinstance(node, ast.Yield | ast.Assign):
            for counter in _scheduled_by(node, counters):
                if isinstance(node, ast.Yield) or _assigns_to_a_sample(node, code):
                    habits.append((Habit.SCHEDULES, counter))
    return habits


def _habits_of_a_test(
    test: ast.If, counters: set[str], collections: set[str], code: types.CodeType
) -> Iterator[tuple[Habit, ast.expr]]:
    """Yields each counter or collection by which an `if` skips rows, drops repeats or changes a sample."""
    if any(isinstance(node, _DECIDE_ON_ROWS) for node in ast.walk(test)):
        if _drops_rows(test):
            for collection in _looked_up_in(test.test, collections):
                yield Habit.DROPS_REPEATS, collection
        only_skips = all(isinstance(statement, ast.Continue | ast.AugAssign) for statement in test.body)
        if only_skips:
            for counter in _scheduled_by(test.test, counters):
                yield Habit.SKIPS, counter
        return
    for counter in _scheduled_by(test.test, counters):
        if any(_assigns_to_a_sample(node, code) for node in ast.walk(test)):
            yield Habit.SCHEDULES, counter


def _drops_rows(test: ast.If) -> bool:
    """Returns True if one branch of this `if` yields no row. A cache yields on both a hit and a miss."""
    branches = (test.body, test.orelse)
    skipping = [branch for branch in branches if _contains(branch, ast.Continue)]
    if skipping:
        return not all(_contains(branch, ast.Yield) for branch in skipping)
    return _contains(test.body, ast.Yield) != _contains(test.orelse, ast.Yield)


def _contains(block: list[ast.stmt], kind: type[ast.AST]) -> bool:
    """Returns True if the statements contain a node of this type, at any depth."""
    for statement in block:
        for node in ast.walk(statement):
            if isinstance(node, kind):
                return True
    return False


def _counters_of(loop: source.LoopNode) -> set[str]:
    """Returns the variables that the loop counts up or down, and never sets."""
    counters = set()
    match loop:
        case ast.For(target=ast.Tuple(elts=[number, _]), iter=ast.Call(func=ast.Name(id="enumerate"))):
            counters.add(ast.unparse(number))
    for node in ast.walk(loop):
        if isinstance(node, ast.AugAssign):
            counters.add(ast.unparse(node.target))
    return counters - _assigned_in(loop)


def _collections_of(loop: source.LoopNode) -> set[str]:
    """Returns the collections that the loop adds to, and never replaces or empties.

    A set of the rows seen so far is such a collection.
    """
    collections = set()
    emptied = set()
    for node in ast.walk(loop):
        match node:
            case ast.Call(func=ast.Attribute(value=collection, attr="add" | "append")):
                collections.add(ast.unparse(collection))
            case ast.Subscript(value=collection, ctx=ast.Store()):
                collections.add(ast.unparse(collection))
            case ast.Call(func=ast.Attribute(value=collection, attr="clear" | "pop")):
                emptied.add(ast.unparse(collection))
    return collections - emptied - _assigned_in(loop)


def _assigned_in(loop: source.LoopNode) -> set[str]:
    """Returns the source text of every target of a plain assignment in the loop."""
    variables: set[str] = set()
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                variables.update(map(ast.unparse, parts))
    return variables


def _looked_up_in(test: ast.expr, collections: set[str]) -> Iterator[ast.expr]:
    """Yields each of these collections that the condition searches with `in` or `not in`."""
    for node in ast.walk(test):
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[collection]):
                if ast.unparse(collection) in collections:
                    yield collection


def _scheduled_by(node: ast.AST, counters: set[str]) -> Iterator[ast.expr]:
    """Yields the counters that this code compares or divides, as in `step > 1000` or `step / total`.

    Such a use makes the code behave differently as the count grows.
    """
    operands: list[ast.expr] = []
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv):
        operands = [node.left]
    for operand in operands:
        if ast.unparse(operand) in counters:
            yield operand

    for child in ast.iter_child_nodes(node):
        # In `blocks[row // size]`, the counter is only a position.
        is_a_position = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice)
        if not is_a_position:
            yield from _scheduled_by(child, counters)


def _assigns_to_a_sample(node: ast.AST, code: types.CodeType) -> bool:
    """Returns True if the node is an assignment whose value can end up in a sample that `code` yields."""
    if isinstance(node, ast.Assign):
        return flow.assignment_reaches_samples(node.targets[0], code)
    return False
