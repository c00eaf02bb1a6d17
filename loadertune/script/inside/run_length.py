"""Works out how long a script trains, at the moment when it asks for a training batch.

The first of these that gives an answer is used: the framework that runs the loop, the number of iterations of
the loops around that moment, a variable with a name like `epochs` or `max_steps`, and a flag with such a
name.
"""

import ast
import itertools
import linecache
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import CO_GENERATOR
from typing import Any, NamedTuple

from loadertune import frameworks
from loadertune.analysis.evaluate import Evaluator, variables_of
from loadertune.analysis.source import mentions_epochs, name_of, nodes_of
from loadertune.frameworks.base import Framework
from loadertune.protocol.found import RunLength
from loadertune.script.inside import source
from loadertune.script.inside.loops import Loop, Stack

_EPOCHS = re.compile(r"(num_|n_|nb_|max_|max_num_|total_|num_train_|train_)?epochs|(max|num|n)_epoch")
_STEPS = re.compile(r"(max|max_num|total|num)_(train_|training_)?(steps|iters?|iterations)")
_HOLDERS = ("self", "args", "opt", "opts", "options", "cfg", "config", "hparams")
_CALLS_NEXT = re.compile(r"next_*\(")


class _Number(NamedTuple):
    """A positive whole number in a variable or a flag."""

    name: str  # This is the bare name, such as `epochs`.
    shown: str  # This is how the user wrote it, such as `args.epochs` or `--epochs`.
    value: int


def framework_loop_in(stack: Stack) -> tuple[Framework, Any] | None:
    """Return the framework that runs the training loop and its trainer object, or None if none does."""
    for frame, _ in stack:
        owner = frame.f_locals.get("self")
        for framework in frameworks.FRAMEWORKS:
            if framework.trains(owner):
                return framework, owner
    return None


def run_length(
    stack: Stack, loops: list[Loop], arguments: Sequence[str], folder: str, by_names: bool = True
) -> RunLength:
    """Return the epochs or steps that the script would run, as far as they can be found.

    `stack` and `loops` are from the moment when a batch was asked for, and `arguments` is the command line.
    With `by_names`, variables and flags with names like `epochs` are used too. It is False for a script that
    only evaluates, which may still have an `args.epochs`.
    """
    running = framework_loop_in(stack)
    if running:
        framework, owner = running
        return framework.run_length(owner)
    takes_next = _takes_next(stack, loops)
    length = _from_loops(loops, takes_next, folder)
    if length.steps or not by_names:
        return length
    counters = _counted_up_in(stack)
    numbers = [number for number in _numbers_in_variables(stack, loops) if number.name not in counters]
    numbers += _numbers_in_flags(arguments)
    epochs = _first_named(_EPOCHS, numbers)
    if epochs and not length.epochs:
        place = length.source or f"`{epochs.shown}`"
        length = replace(length, epochs=epochs.value, counts_updates=False, source=place)
    steps = _first_named(_STEPS, numbers)
    if steps:
        place = length.source or f"`{steps.shown}`"
        length = replace(length, steps=steps.value, counts_updates=True, source=place)
    return length


def _counted_up_in(stack: Stack) -> set[str]:
    """Return names such as `total_steps` in `total_steps += 1`, which say how far the run has come.

    Such a variable is a counter, and must not be mistaken for the limit that its name suggests.
    """
    names = set()
    users_files = {frame.f_code.co_filename for frame, _ in stack if source.is_users_code(frame)}
    for file in users_files:
        for node in nodes_of(file):
            if isinstance(node, ast.AugAssign) and ast.unparse(node.value) == "1":
                names.add(name_of(node.target))
    return names


def _first_named(pattern: re.Pattern[str], numbers: list[_Number]) -> _Number | None:
    """Return the first of these numbers whose name, in lower case, matches the pattern."""
    for number in numbers:
        if pattern.fullmatch(number.name.lower()):
            return number
    return None


def _takes_next(stack: Stack, loops: list[Loop]) -> bool:
    """Return True if the script calls next() for each batch, and does not loop over the loader."""
    if not loops or not loops[0].in_body:
        return False
    frames = [frame for frame, _ in stack]
    loops_depth = frames.index(loops[0].frame)
    return calls_next(stack[: loops_depth + 1])


def calls_next(stack: Stack) -> bool:
    """Return True if one of these frames is at a call of next(), and is not itself an iterator."""
    for frame, line in stack:
        code = frame.f_code
        passes_batches_on = code.co_flags & CO_GENERATOR or code.co_name == "__next__"
        if not passes_batches_on and _CALLS_NEXT.search(linecache.getline(code.co_filename, line)):
            return True
    return False


def goes_on_fetching(loop: Loop) -> bool:
    """Return True if a loop calls next() itself, as one over a prefetcher does after its first batch."""
    return bool(_CALLS_NEXT.search(ast.unparse(loop.node)))


def _from_loops(loops: list[Loop], takes_next: bool, folder: str) -> RunLength:
    """Return the run's length as the loops around a fetch show it. They are given innermost first.

    `takes_next` is True if the script calls next() for each batch, so that its loops count batches.
    """
    if not loops:
        return RunLength()
    outer_loops = loops
    if takes_next or _is_over_batches(loops[0]):
        outer_loops = loops[1:]

    epoch_loop = _epoch_loop_among(outer_loops, takes_next)
    if epoch_loop:
        epochs = _iterations_of(epoch_loop)
        if not epochs:
            return RunLength()
        inner_loops = loops[: loops.index(epoch_loop)]
        batches = None
        if takes_next and inner_loops:
            batches = _iterations_in_all(inner_loops)
        return RunLength(epochs, batches, source=_place_of(epoch_loop, folder))

    if takes_next:
        steps = _iterations_in_all(loops)
        if not steps:
            return RunLength()
        return RunLength(steps=steps, source=_place_of(loops[-1], folder))
    if outer_loops:
        return RunLength()
    return RunLength(1, source=_place_of(loops[-1], folder))


def _epoch_loop_among(outer_loops: list[Loop], takes_next: bool) -> Loop | None:
    """Return the innermost loop that mentions epochs, or else the innermost whose length is known.

    Where the script calls next() for each batch, a loop of known length counts steps, so it is not used.
    """
    for loop in outer_loops:
        if mentions_epochs(loop.node):
            return loop
    if takes_next:
        return None
    for loop in outer_loops:
        if _iterations_of(loop):
            return loop
    return None


def _is_over_batches(innermost: Loop) -> bool:
    """Return True if the innermost loop around a fetch is the one that iterates over the loader.

    It is not if a comprehension in the loop's body goes over the batches.
    """
    if not innermost.in_body:
        return True
    # In a loop on a single line, the line does not tell the header from the body.
    is_one_line = innermost.node.lineno == innermost.node.body[0].lineno
    return is_one_line and not _iterations_of(innermost)


def _place_of(loop: Loop, folder: str) -> str:
    """Return a phrase for the user such as "the loop at train.py:12"."""
    file = source.shortened(loop.frame.f_code.co_filename, folder)
    return f"the loop at {file}:{loop.node.lineno}"


def _iterations_in_all(nested_loops: list[Loop]) -> int | None:
    """Return the product of the iterations of nested loops, or None if any of them is unknown."""
    counts = [_iterations_of(loop) or 0 for loop in nested_loops]
    return math.prod(counts) or None


def _iterations_of(loop: Loop) -> int | None:
    """Return the iterations of a `for` over a range, or those left in a `while step < limit`.

    The result is None for any other loop, and where the values cannot be worked out.
    """
    node = loop.node
    evaluator = Evaluator(variables_of(loop.frame))
    try:
        if isinstance(node, ast.For):
            items = evaluator.value_of(node.iter)
            return len(items) if isinstance(items, range) else None
        test = node.test
        if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Lt | ast.LtE):
            return None
        limit = evaluator.value_of(test.comparators[0])
        counter = evaluator.value_of(test.left)
        iterations = operator.index(limit - counter)
    except Exception:  # The values may be unknown, or may be anything but whole numbers.
        return None
    if isinstance(test.ops[0], ast.LtE):
        iterations += 1
    return max(1, iterations)


def _numbers_in_variables(stack: Stack, loops: list[Loop]) -> Iterator[_Number]:
    """Yield the positive whole numbers in the user's frames, and in library frames that run a loop."""
    for frame, _ in stack:
        if source.is_users_code(frame):
            yield from _numbers_among(variables_of(frame), prefix="", depth=2)
        elif any(loop.frame is frame for loop in loops):
            yield from _numbers_among(frame.f_locals, prefix="", depth=2)


def _numbers_among(names: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[_Number]:
    """Yield the positive whole numbers among some variables, and then those inside objects such as `args`.

    `prefix` goes before the names that are shown, and `depth` limits how many objects deep we look.
    """
    items = [(str(name), value) for name, value in list(names.items())]
    for name, value in items:
        if type(value) is int and value > 0:
            yield _Number(name, prefix + name, value)
    for name, value in items:
        if depth > 0 and name.lower() in _HOLDERS:
            inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _numbers_among(inside, f"{prefix}{name}.", depth - 1)


def _numbers_in_flags(arguments: Sequence[str]) -> Iterator[_Number]:
    """Yield the positive whole numbers on a command line, each named after the flag or key before it."""
    words = []
    for argument in arguments:
        words += argument.split("=", 1)
    for flag, value in itertools.pairwise(words):
        if value.isdecimal() and int(value) > 0:
            dotted_name = flag.lstrip("-+").replace("-", "_")
            name = dotted_name.rpartition(".")[2]
            yield _Number(name, flag, int(value))
