"""Tells from a stream's running generators that it draws for ever, which no amount of reading could."""

import ast
import functools
import gc
import itertools
import linecache
import operator
import types
from typing import Any

_FOR_EVER = 10**12  # rounds; webdataset counts to sys.maxsize
_DEEPEST = 24
_RANGES = type(iter(range(1))), type(iter(range(1 << 64)))
_PASSING_ON = map, filter, enumerate, itertools.islice
_Loop = ast.For | ast.While


def is_endless(iterator: Any, depth: int = _DEEPEST) -> bool:
    """Of its source: something further out may still cut it to a length."""
    if isinstance(iterator, itertools.count | itertools.cycle):
        return True
    if isinstance(iterator, _RANGES):
        return operator.length_hint(iterator) > _FOR_EVER
    if isinstance(iterator, _PASSING_ON):
        sources = [
            p for part in gc.get_referents(iterator) for p in (part if type(part) is tuple else [part])
        ]
    elif isinstance(iterator, types.GeneratorType) and (frame := iterator.gi_frame):
        loops = _loops_around(frame)
        if any(map(_never_ends, loops)):
            return True
        # A generator that is only held in a variable, such as one of seeds, is not the source of the samples.
        named = {n.id for o in loops if isinstance(o, ast.For) for n in [o.iter] if isinstance(n, ast.Name)}
        aside = {id(value) for name, value in frame.f_locals.items() if name not in {*named, ".0"}}
        leaves = any(isinstance(loop, ast.For) and _has_a_way_out(loop) for loop in loops)
        sources = [part for part in gc.get_referents(iterator) if id(part) not in aside] + [
            iterator.gi_yieldfrom
        ]
        sources = [part for part in sources if not (leaves and isinstance(part, itertools.count))]
    else:
        return False
    return depth > 0 and any(is_endless(source, depth - 1) for source in sources)


@functools.cache
def _tree(filename: str) -> ast.AST:
    return ast.parse("".join(linecache.getlines(filename)))


def _loops_around(frame: types.FrameType) -> list[_Loop]:
    code, line = frame.f_code, frame.f_lineno
    loops = (node for node in ast.walk(_tree(code.co_filename)) if isinstance(node, _Loop))
    return [loop for loop in loops if code.co_firstlineno <= loop.lineno <= line <= (loop.end_lineno or 0)]


def _never_ends(loop: _Loop) -> bool:
    is_for_ever = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
    return is_for_ever and not _has_a_way_out(loop)


def _has_a_way_out(node: ast.AST, is_nested: bool = False) -> bool:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not is_nested):
            return True
        if not isinstance(child, ast.FunctionDef) and _has_a_way_out(
            child, is_nested or isinstance(child, _Loop)
        ):
            return True
    return False
