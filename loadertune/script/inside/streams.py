"""Gives a script the standard streams that it would have had under plain Python.

A trial process starts with our pipes as its input and output, and Python has built `sys.stdin` and
`sys.stdout` for those. The user's real input comes through another descriptor. The supervisor writes to that
only on request, as ../standard_input.py explains, so a read that would block first asks for more input.
"""

import builtins
import io
import os
import select
import sys
from typing import Any

from loadertune.protocol.messages import InputWanted
from loadertune.script.inside.listener import Listener
from loadertune.trial import patches
from loadertune.trial.channel import Channel

_NAMES_OF_THE_INPUT = (0, "/dev/stdin", "/dev/fd/0")


class Streams(Listener):
    """Sets up the script's standard input and output, and asks the supervisor for input when it is read."""

    def __init__(self, channel: Channel, input_descriptor: int | None) -> None:
        self._channel = channel
        self._input_descriptor = input_descriptor
        self._pid = os.getpid()

    def install(self) -> None:
        """Make the output line-buffered on a terminal, and make the user's input the script's `sys.stdin`."""
        if os.isatty(1) and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        if self._input_descriptor is None:
            return
        os.dup2(self._input_descriptor, 0)
        os.close(self._input_descriptor)
        stream: Any = io.TextIOWrapper(
            io.BufferedReader(_RawInput(self)),
            sys.stdin.encoding,
            sys.stdin.errors,
            newline="\n",
            line_buffering=os.isatty(0),
        )
        stream.mode = "r"
        vars(sys).update(stdin=stream, __stdin__=stream)
        if os.isatty(0):
            patches.replace(builtins, "input", _input, "to pass the script's questions on to the user")

    def opening(self, file: Any, flags: int) -> None:
        """Ask for input if the script opens its standard input as a file, which bypasses `sys.stdin`."""
        if isinstance(file, int | str) and file in _NAMES_OF_THE_INPUT:
            self.ask_for_input()

    def ask_for_input(self) -> None:
        """Ask loadertune's main process to forward more of the user's standard input to this one.

        It does so only on request. Nothing is asked if input is already waiting, or in a forked child.
        """
        if self._input_descriptor is None or os.getpid() != self._pid:
            return
        readable, _, _ = select.select([0], [], [], 0)
        if not readable:
            self._channel.send(InputWanted())


class _RawInput(io.FileIO):
    """The raw file under the script's `sys.stdin`, which has the user's input forwarded before each read."""

    def __init__(self, streams: Streams) -> None:
        super().__init__(0, closefd=False)
        self.name = "<stdin>"
        self._streams = streams

    def readinto(self, buffer: Any, /) -> int:
        self._streams.ask_for_input()
        return super().readinto(buffer)

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)  # Unlike FileIO's own, this one reads piece by piece.

    def read(self, size: int | None = -1, /) -> bytes:
        """Read up to `size` bytes, or everything, after asking loadertune to forward the user's input."""
        if size is None or size < 0:
            return self.readall()
        self._streams.ask_for_input()
        return super().read(size)


def _input(prompt: object = "", /) -> str:
    """Replace the built-in `input`, which bypasses `sys.stdin` on a terminal, with one that reads it."""
    print(prompt, end="", flush=True)
    line = sys.stdin.readline()
    if not line:
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")
