"""Gives a script a terminal like the user's, without letting it write to the user's own."""

import atexit
import functools
import os
import sys
from typing import NamedTuple

_LONGEST_LINE = 4096


class PseudoTerminal(NamedTuple):
    ours: int  # What the script writes is read here, and what is written here is typed for it.
    theirs: int


def like(descriptor: int) -> PseudoTerminal | None:
    """Returns a new terminal of the same size, or None unless the descriptor is a terminal."""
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
    modes[1] &= ~termios.OPOST  # Lines then end as they do in a pipe, with no carriage return.
    termios.tcsetattr(terminal.theirs, termios.TCSANOW, modes)
    return terminal


def for_output() -> PseudoTerminal | None:
    """Either of our outputs counts, since users send the answer to a file where a script would print."""
    return like(1) or like(2)


def shows_typing(descriptor: int) -> bool:
    """Returns False while a program asks for a password."""
    if sys.platform == "win32":
        return True
    import termios

    return bool(termios.tcgetattr(descriptor)[3] & termios.ECHO)


def read_a_secret(descriptor: int) -> bytes:
    """Reads a line that the terminal does not show as it is typed."""
    if sys.platform == "win32":
        return b""
    import termios

    usual = termios.tcgetattr(descriptor)
    silent = termios.tcgetattr(descriptor)
    silent[3] &= ~termios.ECHO
    # This runs in a thread that Ctrl-C would abandon, so the terminal is restored at exit too.
    restore = functools.partial(termios.tcsetattr, descriptor, termios.TCSANOW, usual)
    atexit.register(restore)
    termios.tcsetattr(descriptor, termios.TCSANOW, silent)
    try:
        return os.read(descriptor, _LONGEST_LINE)
    finally:
        restore()
        atexit.unregister(restore)
