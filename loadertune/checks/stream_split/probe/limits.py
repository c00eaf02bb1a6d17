"""Finds the limits that will end a running stream, such as `islice(rows, max_samples)` or a `break`.

A limit of a million samples cannot be reached by reading, but it shows in the paused generators. Only the
outermost loop of each generator is followed, since an inner one ends no more than a file.
"""

import ast
import contextlib
import gc
import itertools
import math
import numbers
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from loadertune.analysis import source
from loadertune.analysis.evaluate import Evaluator, Unknown, variables_of
from loadertune.checks.stream_split.probe import slices
from loadertune.trial.reading.endless import RANGE_ITERATORS

_DEEPEST = 32  # At most this many nested iterators are followed.


class Bound(NamedTuple):
    """Two numbers that are compared to end a loop.

    The source does not say which of them is the counter, so each comparison gives a bound for both orders.
    The wrong one is dropped later, since its `limit` moves.
    """

    counter: int
    limit: int
    place: str
    is_a_slice: bool = False


class Stage(NamedTuple):
    """One iterator in the chain through which all of a stream's rows pass, with the limits that end it."""

    iterator: Any
    place: str  # This is the line of the nearest generator, counting from the stream's end.
    bounds: list[Bound]


def bounds_of(iterator: Any) -> dict[str, Bound]:
    """Returns every counter and limit that could end this running stream, such as an `islice`'s `stop`.

    Each is keyed by its position in the chain of iterators, which is the same at all times and in every
    worker.
    """
    bounds: dict[str, Bound] = {}
    for depth, stage in enumerate(stages_of(iterator)):
        for number, bound in enumerate(stage.bounds):
            bounds[f"{depth}.{number}"] = bound
    return bounds


def stages_of(iterator: Any) -> Iterator[Stage]:
    """Yields each iterator in the chain that feeds a running stream, outermost first, with its limits.

    It follows generators, `islice`, `map`, `filter`, `enumerate` and `zip`, and stops at anything else.
    """
    place = ""
    for _ in range(_DEEPEST):
        outer = iterator
        found: list[Bound] = []
        if isinstance(iterator, types.GeneratorType) and iterator.gi_frame:
            loops = source.loops_around(iterator.gi_code, iterator.gi_frame.f_lineno)
            line = iterator.gi_frame.f_lineno
            if loops:
                line = loops[-1].lineno
            place = source.place_of(iterator.gi_code.co_filename, line)
            iterator, found = _step_into_generator(iterator, loops, place)
        elif isinstance(iterator, itertools.islice):
            found = list(_bounds_of_slice(iterator, place))
            iterator = _first_iterator(gc.get_referents(iterator))
        elif isinstance(iterator, map | filter | enumerate | zip):
            inputs = _inputs_of(iterator)
            ranges = [one for one in inputs if isinstance(one, RANGE_ITERATORS)]
            others = [one for one in inputs if not isinstance(one, RANGE_ITERATORS)]
            found = [_bound_of_range(one, place) for one in ranges]
            iterator = _first_iterator(others)
        else:
            return
        yield Stage(outer, place, found)


def _step_into_generator(generator: Any, loops: list[source.LoopNode], place: str) -> tuple[Any, list[Bound]]:
    """Returns the iterator that a paused generator's outermost loop goes over, and that loop's limits.

    `loops` are the loops around the line at which it is paused, innermost first.
    """
    frame = generator.gi_frame
    if ".0" in frame.f_locals:  # This is Python's name for the input of a generator expression.
        return frame.f_locals[".0"], []
    if not loops:
        return generator.gi_yieldfrom, []

    outermost = loops[-1]
    evaluator = _Arithmetic(variables_of(frame))
    bounds: list[Bound] = []
    for test in _tests_that_end(outermost):
        bounds += _bounds_in(test, evaluator, generator.gi_code.co_filename)
    if isinstance(outermost, ast.While):
        return None, bounds

    looped_over = frame.f_locals.get(source.name_of(outermost.iter))
    if not isinstance(looped_over, Iterator):
        # No variable names the loop's iterator, so it is only on the paused generator's stack.
        in_variables = {id(value) for value in frame.f_locals.values()}
        on_the_stack = [held for held in gc.get_referents(generator) if id(held) not in in_variables]
        looped_over = _first_iterator(on_the_stack)
    if isinstance(looped_over, RANGE_ITERATORS) and len(loops) == 1:
        bounds.append(_bound_of_range(looped_over, place))
    return looped_over, bounds


class _Arithmetic(Evaluator):
    """An evaluator of expressions that also understands calls of `len`."""

    def call(self, call: ast.Call) -> Any:
        """Returns the value of a call of `len`, or of any call that `Evaluator` knows."""
        if source.name_of(call.func) == "len":
            return len(self.value_of(call.args[0]))
        return super().call(call)


def _tests_that_end(loop: source.LoopNode) -> Iterator[ast.expr]:
    """Yields the conditions that can end a loop: a `while` test, and each `if` that breaks or returns."""
    if isinstance(loop, ast.While):
        yield loop.test
    inner_loops = [node for node in ast.walk(loop) if isinstance(node, source.LoopNode) and node is not loop]
    for node in ast.walk(loop):
        if isinstance(node, ast.If):
            exits: tuple[type[ast.stmt], ...] = (ast.Return, ast.Break)
            if any(source.is_in_loop(node.lineno, inner) for inner in inner_loops):
                exits = (ast.Return,)  # A `break` there ends only the inner loop.
            if any(isinstance(statement, exits) for statement in node.body):
                yield node.test


def _bounds_in(test: ast.expr, evaluator: Evaluator, file: str) -> Iterator[Bound]:
    """Yields the present values of the numbers that a loop's exit condition compares, as counter and limit.

    Either side of a comparison may be the limit, so each comparison is yielded in both orders.
    """
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and len(node.comparators) == 1:
            with contextlib.suppress(Unknown):
                left = _as_a_count(evaluator.value_of(node.left))
                right = _as_a_count(evaluator.value_of(node.comparators[0]))
                if left is not None and right is not None:
                    place = source.place_of(file, node.lineno)
                    yield Bound(left, right, place)
                    yield Bound(right, left, place)


def _as_a_count(value: Any) -> int | None:
    """Returns a counter or a limit, such as `1e6` or `0.8 * rows`, as an int. Anything else gives None."""
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return math.ceil(float(value))
    return None


def _bounds_of_slice(iterator: Any, place: str) -> Iterator[Bound]:
    """Yields the position and the `stop` of a running `itertools.islice`, if it has a `stop`."""
    state = slices.state_of(iterator)
    if state is not None and state.stop is not None:
        yield Bound(state.taken, state.stop, place, is_a_slice=True)


def _bound_of_range(iterator: Any, place: str) -> Bound:
    """Returns the position and the `stop` of a running iterator over a `range`."""
    _, (whole,), *_ = iterator.__reduce__()
    remaining = operator.length_hint(iterator)
    position = whole.stop - remaining * whole.step
    return Bound(position, whole.stop, place)


def _inputs_of(iterator: Any) -> list[Any]:
    """Returns the objects that a `map`, `filter`, `enumerate` or `zip` holds, which include its inputs."""
    inputs: list[Any] = []
    for held in gc.get_referents(iterator):
        if type(held) is tuple:  # A map or a zip keeps its iterators in a tuple.
            inputs += held
        else:
            inputs.append(held)
    return inputs


def _first_iterator(things: list[Any]) -> Any:
    for thing in things:
        if isinstance(thing, Iterator):
            return thing
    return None
