"""Gives a script a terminal like the user's, without letting it write to the user's own."""

import atexit
import functools
import os
import sys
from typing import NamedTuple

_LONGEST_LINE = 4096
# These are indices into the list that `termios.tcgetattr` returns.
_OUTPUT_MODES = 1
_LOCAL_MODES = 3


class PseudoTerminal(NamedTuple):
    """The two file descriptors of a pseudo-terminal."""

    ours: int  # What the script writes is read here, and what is written here is typed for it.
    theirs: int  # The script gets this end as its terminal.


def like(descriptor: int) -> PseudoTerminal | None:
    """Returns a new pseudo-terminal of the same size as the terminal at this descriptor.

    It returns None if the descriptor is not a terminal, or if the platform cannot make one.
    """
    if sys.platform == "win32":
        return None
    import fcntl  # Windows has neither of these modules.
    import termios

    if not os.isatty(descriptor):
        return None
    try:
        terminal = PseudoTerminal(*os.openpty())
    except OSError:
        return None  # Some containers have none to give.
    size = fcntl.ioctl(descriptor, termios.TIOCGWINSZ, bytes(8))
    fcntl.ioctl(terminal.theirs, termios.TIOCSWINSZ, size)
    modes = termios.tcgetattr(terminal.theirs)
    modes[_OUTPUT_MODES] &= ~termios.OPOST  # Lines then end as they do in a pipe, with no carriage return.
    termios.tcsetattr(terminal.theirs, termios.TCSANOW, modes)
    return terminal


def for_output() -> PseudoTerminal | None:
    """Returns a pseudo-terminal for a script's output, or None if the user's output is not a terminal.

    Standard error counts too, since users often redirect our standard output to save the answer.
    """
    return like(1) or like(2)


def shows_typing(descriptor: int) -> bool:
    """Returns True if the terminal echoes what is typed. It does not while a program asks for a password."""
    if sys.platform == "win32":
        return True
    import termios

    modes = termios.tcgetattr(descriptor)
    return bool(modes[_LOCAL_MODES] & termios.ECHO)


def read_a_secret(descriptor: int) -> bytes:
    """Reads a line that the terminal does not show as it is typed."""
    if sys.platform == "win32":
        return b""
    import termios

    usual = termios.tcgetattr(descriptor)
    silent = termios.tcgetattr(descriptor)
    silent[_LOCAL_MODES] &= ~termios.ECHO
    # This runs in a thread that Ctrl-C would abandon, so the terminal is restored at exit too.
    restore = functools.partial(termios.tcsetattr, descriptor, termios.TCSANOW, usual)
    atexit.register(restore)
    termios.tcsetattr(descriptor, termios.TCSANOW, silent)
    try:
        return os.read(descriptor, _LONGEST_LINE)
    finally:
        restore()
        atexit.unregister(restore)
