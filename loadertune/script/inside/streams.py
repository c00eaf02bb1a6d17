"""Makes a script's standard streams what Python would have made of the user's.

A trial process starts with our pipes as its input and output, and Python has built `sys.stdin` and
`sys.stdout` for those. The real input comes as another descriptor. The supervisor fills that only on request,
as ../standard_input.py explains, so a read that would have to wait first asks for more.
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
    def __init__(self, channel: Channel, input_descriptor: int | None) -> None:
        self._channel = channel
        self._input_descriptor = input_descriptor
        self._pid = os.getpid()

    def install(self) -> None:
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
        if isinstance(file, int | str) and file in _NAMES_OF_THE_INPUT:
            self.ask_for_input()

    def ask_for_input(self) -> None:
        if self._input_descriptor is None or os.getpid() != self._pid:
            return
        readable, _, _ = select.select([0], [], [], 0)
        if not readable:
            self._channel.send(InputWanted())


class _RawInput(io.FileIO):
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
        if size is None or size < 0:
            return self.readall()
        self._streams.ask_for_input()
        return super().read(size)


def _input(prompt: object = "", /) -> str:
    """On a terminal, Python's own `input` would bypass `sys.stdin`."""
    print(prompt, end="", flush=True)
    line = sys.stdin.readline()
    if not line:
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")
