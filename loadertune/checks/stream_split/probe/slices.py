"""Reads the position of a running `itertools.islice`.

Python 3.14 has removed `islice.__reduce__`, which was the only official way to learn it. So this module reads
the object's memory, after checking on a slice with known numbers that the layout is the expected one.
"""

import ctypes
import functools
import itertools
from typing import Any, NamedTuple

_NO_STOP = -1  # CPython stores this for `stop=None`.


class SliceState(NamedTuple):
    """The numbers of a running `islice`."""

    taken: int  # It has taken this many items from its input, including those that it skipped.
    stop: int | None
    step: int


class _Fields(ctypes.Structure):
    """The fields of CPython's `isliceobject`, which follow the header that every object has."""

    _fields_ = (
        ("input", ctypes.c_void_p),
        ("next", ctypes.c_ssize_t),
        ("stop", ctypes.c_ssize_t),
        ("step", ctypes.c_ssize_t),
        ("taken", ctypes.c_ssize_t),
    )


def state_of(iterator: "itertools.islice[Any]") -> SliceState | None:
    """Returns a running `islice`'s position, stop and step, or None if this Python's layout is unknown."""
    if not _layout_is_known():
        return None
    return _read(iterator)


def _read(iterator: "itertools.islice[Any]") -> SliceState:
    """Returns an `islice`'s position, stop and step from its memory, assuming the layout of `_Fields`."""
    fields = _Fields.from_address(id(iterator) + object.__basicsize__)
    stop = None if fields.stop == _NO_STOP else fields.stop
    return SliceState(fields.taken, stop, fields.step)


@functools.cache
def _layout_is_known() -> bool:
    """Returns True if this Python lays out an `islice` in memory as expected, judging by one example."""
    if itertools.islice.__basicsize__ != object.__basicsize__ + ctypes.sizeof(_Fields):
        return False
    example = itertools.islice(range(100), 10, 70, 3)
    next(example)
    return _read(example) == SliceState(taken=11, stop=70, step=3)
