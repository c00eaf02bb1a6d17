"""Calls the C library, for the system calls that Python does not wrap."""

import ctypes
import functools
import os
from typing import Any

_NO_NEW_PRIVILEGES = 38  # This is the option PR_SET_NO_NEW_PRIVS of `prctl`.


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Call the C library's function of this name, and return its result. Raise OSError if it fails."""
    function = getattr(_library(), name)
    c_arguments = [_as_c_takes_it(argument) for argument in arguments]
    result: int = function(*c_arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _as_c_takes_it(argument: Any) -> Any:
    """Convert an argument for a C function: a string to bytes, and an integer to a C long."""
    if isinstance(argument, str):
        return os.fsencode(argument)
    if isinstance(argument, int):
        return ctypes.c_long(argument)  # A plain int would fill only half of a register.
    return argument


def forgo_privileges() -> None:
    """Promise Linux that no program which this process starts will gain privileges, as through setuid.

    Linux requires that before a process may restrict itself with Landlock or seccomp.
    """
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
