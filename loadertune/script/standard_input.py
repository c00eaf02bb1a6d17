"""Gives every run of a script the same standard input, though the user supplies it only once.

A file is opened again for each run. A pipe or a terminal is read only when the script reads, because its
contents may be meant for a later command. What was read is kept in memory, and replayed to the later runs.
inside/streams.py is the script's end of this.
"""

import contextlib
import itertools
import os
import select
import stat
import sys
import threading
from collections.abc import Callable

from loadertune.supervisor.processes import terminal

_CHUNK_BYTES = 1 << 16
_END_OF_TYPING = b"\x04"  # This is Ctrl-D.
_ASKS = "The script waits for an answer, which its later runs will get too. It printed:"


class StandardInput:
    """Our own standard input, which is remembered so that every run of the script reads the same."""

    def __init__(self) -> None:
        self.tell: Callable[[str], None] = lambda text: None  # This shows the script's question.
        self._chunks: list[bytes] = []
        self._reading = threading.Lock()
        self._file_offset: int | None = None

    def for_a_run(self) -> "Supply":
        """Return the input for a new run of the script. It is a file, a terminal or a pipe, as ours is."""
        if sys.platform == "win32":
            return Supply(None)  # A child there cannot be handed a fourth descriptor.
        try:
            mode = os.fstat(0).st_mode
            if stat.S_ISREG(mode):
                return Supply(self._open_the_file_again())
        except OSError:
            return Supply(None)
        typed_into = terminal.like(0)
        if typed_into:
            return _Typing(self, typed_into)
        is_a_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        if is_a_stream and (self._chunks or not _has_ended()):
            return _Piping(self)
        return Supply(None)

    def _open_the_file_again(self) -> int:
        """Return a new descriptor for the file that is our input, at the position where we found it."""
        if self._file_offset is None:
            self._file_offset = os.lseek(0, 0, os.SEEK_CUR)
        descriptor = os.open("/dev/fd/0", os.O_RDONLY)
        os.lseek(descriptor, self._file_offset, os.SEEK_SET)
        return descriptor

    def chunk(self, number: int, read: Callable[[], bytes]) -> bytes:
        """Return the piece of input with this number. Call `read` if no earlier run has read it."""
        if number >= len(self._chunks):
            with self._reading:
                if number >= len(self._chunks):
                    self._chunks.append(read())
        return self._chunks[number]


def _has_ended() -> bool:
    """Return True if our input is an empty, closed pipe. Only Linux can tell that without a read."""
    if sys.platform != "linux":
        return False
    poll = select.poll()
    poll.register(0, select.POLLIN)
    return poll.poll(0) == [(0, select.POLLHUP)]


class Supply:
    """The standard input of one run of the script. This base class serves a file, or no input at all."""

    def __init__(self, descriptor: int | None) -> None:
        self.descriptor = descriptor  # The trial process inherits this, and we then close our copy.

    def wanted(self, printed: Callable[[], str]) -> None:
        """React to the script's waiting for input. `printed` returns the last lines that it printed."""

    def close(self) -> None:
        """Release our end of the input. For a file, or for no input, there is nothing to release."""


class _Piping(Supply):
    """Passes our piped input on to one run of the script, through a pipe of its own."""

    def __init__(self, source: StandardInput) -> None:
        theirs, self._ours = os.pipe()
        super().__init__(theirs)
        self._source = source
        self._has_begun = False

    def wanted(self, printed: Callable[[], str]) -> None:
        """Start passing the input on, in a thread, when the script first asks for some."""
        if not self._has_begun:
            self._has_begun = True
            threading.Thread(target=self._pass_everything_on, daemon=True).start()

    def _pass_everything_on(self) -> None:
        """Copy all of our input into the script's pipe, from its start, until either of them ends."""
        with contextlib.suppress(OSError), open(self._ours, "wb") as pipe:
            for number in itertools.count():
                chunk = self._source.chunk(number, lambda: os.read(0, _CHUNK_BYTES))
                if not chunk:
                    break
                pipe.write(chunk)
                pipe.flush()

    def close(self) -> None:
        """Close our end of the pipe, unless the copying thread has started, which closes it itself."""
        if not self._has_begun:
            self._has_begun = True
            os.close(self._ours)


class _Typing(Supply):
    """Passes what the user types on to one run of the script, through a pseudo-terminal."""

    def __init__(self, source: StandardInput, typed_into: terminal.PseudoTerminal) -> None:
        super().__init__(typed_into.theirs)
        self._source = source
        self._keyboard = os.fdopen(typed_into.ours, "wb", buffering=0)
        self._lines_wanted = 0

    def wanted(self, printed: Callable[[], str]) -> None:
        """Send the script its next line of input, from a thread, since the user may take long to type it."""
        threading.Thread(target=self._type_a_line, args=(self._lines_wanted, printed), daemon=True).start()
        self._lines_wanted += 1

    def _type_a_line(self, number: int, printed: Callable[[], str]) -> None:
        """Type the line with this number into the script's terminal. Only the first run asks the user."""
        with contextlib.suppress(OSError, ValueError):  # The run may have ended meanwhile.
            line = self._source.chunk(number, lambda: self._ask_the_user(printed()))
            if not line.endswith(b"\n"):
                line += _END_OF_TYPING  # The user ended the line with Ctrl-D, so the script gets that too.
            self._keyboard.write(line)

    def _ask_the_user(self, question: str) -> bytes:
        """Show the script's question and read the answer, hiding it if the script turned echo off."""
        self._source.tell(f"{_ASKS}\n{question}")
        if terminal.shows_typing(self._keyboard.fileno()):
            return os.read(0, _CHUNK_BYTES)
        return terminal.read_a_secret(0)

    def close(self) -> None:
        self._keyboard.close()
