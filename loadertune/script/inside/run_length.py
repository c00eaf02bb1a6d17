"""Works out how long a script trains, at the moment that it asks for a training batch.

The first of these that gives an answer is used: the framework that runs the loop, the number of turns of the
loops around that moment, a variable with a name like `epochs` or `max_steps`, and a flag with such a name.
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

    name: str  # Such as `epochs`.
    shown: str  # Such as `args.epochs` or `--epochs`.
    value: int


def framework_loop_in(stack: Stack) -> tuple[Framework, Any] | None:
    """Returns the framework whose object runs the training loop, and that object."""
    for frame, _ in stack:
        owner = frame.f_locals.get("self")
        for framework in frameworks.FRAMEWORKS:
            if framework.trains(owner):
                return framework, owner
    return None


def run_length(
    stack: Stack, loops: list[Loop], arguments: Sequence[str], folder: str, by_names: bool = True
) -> RunLength:
    """`stack` and `loops` are from the moment that a batch was asked for.

    A script that only evaluates may still have an `args.epochs`, so `by_names` is False for it.
    """
    running = framework_loop_in(stack)
    if running:
        framework, owner = running
        return framework.run_length(owner)
    length = _from_loops(loops, _takes_next(stack, loops), folder)
    if length.steps or not by_names:
        return length
    counters = _counted_up_in(stack)
    numbers = [number for number in _variables(stack, loops) if number.name not in counters]
    numbers += _flags(arguments)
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
    """Returns names such as `total_steps` in `total_steps += 1`, which say how far the run has come."""
    names = set()
    for file in {frame.f_code.co_filename for frame, _ in stack if source.is_theirs(frame)}:
        for node in nodes_of(file):
            if isinstance(node, ast.AugAssign) and ast.unparse(node.value) == "1":
                names.add(name_of(node.target))
    return names


def _first_named(pattern: re.Pattern[str], numbers: list[_Number]) -> _Number | None:
    for number in numbers:
        if pattern.fullmatch(number.name.lower()):
            return number
    return None


def _takes_next(stack: Stack, loops: list[Loop]) -> bool:
    """Returns True if the script calls next() for each batch, and does not loop over the loader."""
    if not loops or not loops[0].in_body:
        return False
    frames = [frame for frame, _ in stack]
    return calls_next(stack[: frames.index(loops[0].frame) + 1])


def calls_next(stack: Stack) -> bool:
    """Returns True if one of these frames is at a call of next(), and is not itself an iterator."""
    for frame, line in stack:
        code = frame.f_code
        passes_batches_on = code.co_flags & CO_GENERATOR or code.co_name == "__next__"
        if not passes_batches_on and _CALLS_NEXT.search(linecache.getline(code.co_filename, line)):
            return True
    return False


def goes_on_fetching(loop: Loop) -> bool:
    """Returns True if a loop calls next() itself, as one over a prefetcher does after its first batch."""
    return bool(_CALLS_NEXT.search(ast.unparse(loop.node)))


def _from_loops(loops: list[Loop], takes_next: bool, folder: str) -> RunLength:
    if not loops:
        return RunLength()
    outer_loops = loops[1:] if takes_next or _is_over_batches(loops[0]) else loops
    epoch_loop = next((loop for loop in outer_loops if mentions_epochs(loop.node)), None)
    if epoch_loop is None and not takes_next:
        epoch_loop = next((loop for loop in outer_loops if _turns(loop)), None)

    if epoch_loop:
        epochs = _turns(epoch_loop)
        if not epochs:
            return RunLength()
        inner_loops = loops[: loops.index(epoch_loop)]
        batches = _turns_in_all(inner_loops) if takes_next and inner_loops else None
        return RunLength(epochs, batches, source=_place_of(epoch_loop, folder))
    if takes_next:
        steps = _turns_in_all(loops)
        return RunLength(steps=steps, source=_place_of(loops[-1], folder)) if steps else RunLength()
    if outer_loops:
        return RunLength()
    return RunLength(1, source=_place_of(loops[-1], folder))


def _is_over_batches(innermost: Loop) -> bool:
    """Returns False if it is a comprehension in the loop's body that goes over the batches."""
    if not innermost.in_body:
        return True
    # In a loop on a single line, the line does not tell the header from the body.
    is_one_line = innermost.node.lineno == innermost.node.body[0].lineno
    return is_one_line and not _turns(innermost)


def _place_of(loop: Loop, folder: str) -> str:
    return f"the loop at {source.shortened(loop.frame.f_code.co_filename, folder)}:{loop.node.lineno}"


def _turns_in_all(nested_loops: list[Loop]) -> int | None:
    return math.prod(_turns(loop) or 0 for loop in nested_loops) or None


def _turns(loop: Loop) -> int | None:
    """Returns the number of turns of a loop over a range, or those left in a `while step < limit`."""
    node = loop.node
    evaluator = Evaluator(variables_of(loop.frame))
    try:
        if isinstance(node, ast.For):
            items = evaluator.value_of(node.iter)
            return len(items) if isinstance(items, range) else None
        test = node.test
        if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Lt | ast.LtE):
            return None
        turns = operator.index(evaluator.value_of(test.comparators[0]) - evaluator.value_of(test.left))
    except Exception:  # The values may be unknown, or may be anything but whole numbers.
        return None
    if isinstance(test.ops[0], ast.LtE):
        turns += 1
    return max(1, turns)


def _variables(stack: Stack, loops: list[Loop]) -> Iterator[_Number]:
    for frame, _ in stack:
        if source.is_theirs(frame):
            yield from _numbers(variables_of(frame), prefix="", depth=2)
        elif any(loop.frame is frame for loop in loops):
            yield from _numbers(frame.f_locals, prefix="", depth=2)


def _numbers(names: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[_Number]:
    """Yields the numbers among some variables, and then those inside objects such as `args`."""
    items = [(str(name), value) for name, value in list(names.items())]
    for name, value in items:
        if type(value) is int and value > 0:
            yield _Number(name, prefix + name, value)
    for name, value in items:
        if depth > 0 and name.lower() in _HOLDERS:
            inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _numbers(inside, f"{prefix}{name}.", depth - 1)


def _flags(arguments: Sequence[str]) -> Iterator[_Number]:
    words = []
    for argument in arguments:
        words += argument.split("=", 1)
    for flag, value in itertools.pairwise(words):
        if value.isdecimal() and int(value) > 0:
            name = flag.lstrip("-+").replace("-", "_").rpartition(".")[2]
            yield _Number(name, flag, int(value))
