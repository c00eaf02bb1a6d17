"""Calls the C library, for the system calls that Python does not wrap."""

import ctypes
import functools
import os
from typing import Any

_NO_NEW_PRIVILEGES = 38


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Raises OSError if the function fails."""
    result: int = getattr(_library(), name)(*map(_as_c_takes_it, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _as_c_takes_it(argument: Any) -> Any:
    if isinstance(argument, str):
        return os.fsencode(argument)
    if isinstance(argument, int):
        return ctypes.c_long(argument)  # A plain int would fill only half of a register.
    return argument


def forgo_privileges() -> None:
    """Linux lets a process restrict itself only once no program that it starts could gain privileges."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
