"""How long a script trains, from its framework, its loops, its variables or its arguments."""

import ast
import contextlib
import itertools
import linecache
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any

from loadertune import frameworks
from loadertune.frameworks.base import Framework
from loadertune.model.found import RunLength
from loadertune.script import source
from loadertune.script.loops import Loop, Stack

_EPOCHS = re.compile(r"(num_|n_|nb_|max_|total_|num_train_|train_)?epochs|(max|num|n)_epoch")
_STEPS = re.compile(r"(max|total|num)_(train_|training_)?(steps|iters?|iterations)")
_HOLDERS = ("self", "args", "opt", "opts", "options", "cfg", "config", "hparams")
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def trainer_in(stack: Stack) -> tuple[Framework, Any] | None:
    objects = (frame.f_locals.get("self") for frame, _ in stack)
    return next(((f, thing) for thing in objects for f in frameworks.FRAMEWORKS if f.trains(thing)), None)


def run_length(stack: Stack, loops: list[Loop], arguments: Sequence[str], folder: str) -> RunLength:
    """`stack` and `loops` are from the moment that a training batch was asked for."""
    if trainer := trainer_in(stack):
        return trainer[0].run_length(trainer[1])
    length = _from_loops(loops, _takes_next(stack, loops), folder)
    numbers = [*_variables(stack, loops), *_flags(arguments)]
    for field, pattern in (("epochs", _EPOCHS), ("steps", _STEPS)):
        named = ((shown, value) for name, shown, value in numbers if pattern.fullmatch(name.lower()))
        if not (getattr(length, field) or length.steps) and (found := next(named, None)):
            counts: dict[str, Any] = {field: found[1], "counts_updates": field == "steps"}
            length = replace(length, **counts, source=length.source or f"`{found[0]}`")
    return length


def _takes_next(stack: Stack, loops: list[Loop]) -> bool:
    """Whether the script calls next() for each batch, and does not go over the loader."""
    for frame, line in stack if loops and loops[0].in_body else ():
        is_its_own = not frame.f_code.co_flags & CO_GENERATOR and frame.f_code.co_name != "__next__"
        if is_its_own and re.search(r"next_*\(", linecache.getline(frame.f_code.co_filename, line)):
            return True
        if frame is loops[0].frame:
            break
    return False


def _from_loops(loops: list[Loop], takes_next: bool, folder: str) -> RunLength:
    if not loops:
        return RunLength()
    innermost = loops[0]
    is_one_line = innermost.node.lineno == innermost.node.body[0].lineno and not _turns(innermost)
    is_over_batches = takes_next or not innermost.in_body or is_one_line  # or else a comprehension is
    outer = loops[1:] if is_over_batches else loops
    epochs = next((loop for loop in outer if "epoch" in loop.header.lower()), None)
    if epochs is None and not takes_next:
        epochs = next(filter(_turns, outer), None)
    loop = epochs or loops[-1]
    place = f"the loop at {source.shortened(loop.frame.f_code.co_filename, folder)}:{loop.node.lineno}"
    inner = loops[: loops.index(epochs)] if epochs else loops
    batches = math.prod(_turns(loop) or 0 for loop in inner) if takes_next else 0
    if epochs:
        return RunLength(_turns(epochs), batches or None, source=place) if _turns(epochs) else RunLength()
    if takes_next:
        return RunLength(steps=batches, source=place) if batches else RunLength()
    return RunLength() if outer else RunLength(1, source=place)


def _turns(loop: Loop) -> int | None:
    node = loop.node
    with contextlib.suppress(Exception):  # the script's own objects are looked into
        if isinstance(node, ast.For):
            items = value_of(node.iter, variables_of(loop.frame))
            return len(items) if isinstance(items, range) else None
        if isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Lt | ast.LtE):
            first, last = (
                value_of(side, variables_of(loop.frame))
                for side in (node.test.left, node.test.comparators[0])
            )
            return max(1, operator.index(last - first) + isinstance(node.test.ops[0], ast.LtE))
    return None


def variables_of(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}


def value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Of names, attributes, items, sums and ranges. None of the script's functions is called."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return _unwrapped(variables[name])
        case ast.Attribute(value=owner, attr=name):
            return getattr(value_of(owner, variables), name)
        case ast.Subscript(value=owner, slice=key):
            return value_of(owner, variables)[value_of(key, variables)]
        case ast.BinOp(left=left, op=op, right=right):
            return _ARITHMETIC[type(op)](value_of(left, variables), value_of(right, variables))
        case ast.NamedExpr(value=value):
            return value_of(value, variables)
        case ast.Call(func=function, args=arguments):
            name, values = (
                ast.unparse(function).rpartition(".")[2],
                [value_of(a, variables) for a in arguments],
            )
            if name in ("range", "trange"):
                return range(*values)
            if name in ("int", "tqdm", "track", "enumerate"):
                return int(values[0]) if name == "int" else values[0]
    raise ValueError(node)


def _unwrapped(thing: Any) -> Any:
    return thing.iterable if type(thing).__module__.startswith("tqdm") else thing


def _variables(stack: Stack, loops: list[Loop]) -> Iterator[tuple[str, str, int]]:
    """Each positive whole number's name, how to show that, and its value."""
    for frame, _ in stack:
        is_theirs = source.is_theirs(frame)
        if is_theirs or any(loop.frame is frame for loop in loops):
            yield from _numbers({**(frame.f_globals if is_theirs else {}), **frame.f_locals}, "", depth=2)


def _numbers(names: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, str, int]]:
    items = [(str(name), value) for name, value in list(names.items())]
    yield from ((name, prefix + name, value) for name, value in items if type(value) is int and value > 0)
    for name, value in items:
        if depth and name.lower() in _HOLDERS:
            inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _numbers(inside, f"{prefix}{name}.", depth - 1)


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str, int]]:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for flag, value in itertools.pairwise(words):
        if value.isdecimal() and int(value):
            yield flag.lstrip("-+").replace("-", "_").rpartition(".")[2], flag, int(value)
