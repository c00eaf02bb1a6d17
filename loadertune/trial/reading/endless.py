"""Tells from a stream's running generators that it draws for ever, which no amount of reading could.

It follows each iterator to those that it draws from. The stream is endless if one of them counts or cycles
without end, or is a generator that is paused inside a `while True` with no way out.
"""

import ast
import gc
import itertools
import operator
import types
from typing import Any

from loadertune.analysis import source

_FOR_EVER = 10**12  # A range with more rounds never ends in practice. webdataset counts to sys.maxsize.
RANGE_ITERATORS = (type(iter(range(1))), type(iter(range(1 << 64))))
_PASSING_ON = (map, filter, enumerate, itertools.islice)  # These pass on another iterator's items.


def is_endless(iterator: Any) -> bool:
    """Returns True if a running iterator, or one that it draws from, counts or loops for ever.

    Reading could never show that of an iterable dataset. Code further out may still cut it short.
    """
    waiting = [iterator]
    seen = set()
    for current in waiting:
        if id(current) in seen:
            continue
        seen.add(id(current))
        if _never_ends(current):
            return True
        waiting += _sources_of(current)
    return False


def _never_ends(iterator: Any) -> bool:
    """Returns True if this iterator itself counts or loops for ever, whatever it draws from."""
    if isinstance(iterator, itertools.count | itertools.cycle):
        return True
    if isinstance(iterator, RANGE_ITERATORS):
        return operator.length_hint(iterator) > _FOR_EVER
    return any(source.never_ends(loop) for loop in _running_loops(iterator))


def _running_loops(iterator: Any) -> list[source.LoopNode]:
    """Returns the loops inside which a generator is paused. Any other iterator has none."""
    if isinstance(iterator, types.GeneratorType) and iterator.gi_frame:
        return source.loops_around(iterator.gi_code, iterator.gi_frame.f_lineno)
    return []


def _sources_of(iterator: Any) -> list[Any]:
    """Returns the objects that an iterator may be drawing its items from."""
    if isinstance(iterator, types.GeneratorType) and iterator.gi_frame:
        return _sources_of_generator(iterator, iterator.gi_frame)
    sources: list[Any] = []
    if isinstance(iterator, _PASSING_ON):
        for held in gc.get_referents(iterator):
            if type(held) is tuple:  # A map keeps its iterators in a tuple.
                sources += held
            else:
                sources.append(held)
    return sources


def _sources_of_generator(generator: Any, frame: types.FrameType) -> list[Any]:
    """Returns the objects that a paused generator loops over or yields from."""
    for_loops = [loop for loop in _running_loops(generator) if isinstance(loop, ast.For)]
    looped_over = {".0"}  # This is Python's name for the input of a generator expression.
    for loop in for_loops:
        if isinstance(loop.iter, ast.Name):
            looped_over.add(loop.iter.id)
    # A generator that is only held in a variable, such as one of seeds, is not the source of the samples.
    only_held = {id(value) for name, value in frame.f_locals.items() if name not in looped_over}
    sources = [held for held in gc.get_referents(generator) if id(held) not in only_held]
    sources.append(generator.gi_yieldfrom)
    if any(source.has_a_way_out(loop) for loop in for_loops):
        # `for number in itertools.count():` with a `break` is a common way to write a loop that does end.
        return [held for held in sources if not isinstance(held, itertools.count)]
    return sources
