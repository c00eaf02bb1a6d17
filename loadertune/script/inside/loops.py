"""Finds the loops that a running script is in, from its stack and its source."""

import ast
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any

from loadertune.analysis.source import LoopNode, is_in_loop, loops_around
from loadertune.script.inside import source

Stack = list[tuple[FrameType, int]]  # This has each frame with the line that it was at, innermost first.


@dataclass(frozen=True)
class Loop:
    """A `for` or `while` loop that is running in one of the script's frames."""

    frame: FrameType
    node: LoopNode
    in_body: bool  # False if the loop is at its first line, taking the next item.

    def holds(self, line: int) -> bool:
        """Return True if this line of the source is part of the loop."""
        return is_in_loop(line, self.node)


def current_stack() -> Stack:
    """Return the frames of the script and of its libraries, without those that started it."""
    stack = []
    for frame in source.frames():
        if not _starts_the_script(frame):
            stack.append((frame, frame.f_lineno))
    return stack


def _starts_the_script(frame: FrameType) -> bool:
    """Return True if this frame belongs to loadertune or to runpy, and not to the script or a library."""
    code = frame.f_code
    # Our own start-up file shares the globals of `__main__` with the script, so only its file name differs.
    is_first = frame.f_back is None and code.co_name == "<module>"
    if is_first and code.co_filename != frame.f_globals.get("__file__"):
        return True
    return source.package_of(frame) == "loadertune" or frame.f_globals.get("__name__") == "runpy"


def users_part_of(stack: Stack) -> Stack:
    """Return the entries of a stack that run the user's own code, and not a library's."""
    return [(frame, line) for frame, line in stack if source.is_users_code(frame)]


def loops_in(stack: Stack, but_not: Collection[ast.AST] = ()) -> list[Loop]:
    """Return the loops that the stack is in, innermost first."""
    found = []
    for frame, line in stack:
        if frame.f_code.co_flags & CO_GENERATOR:
            continue  # A generator's loops only pass batches on.
        for node in loops_around(frame.f_code, line):
            if node not in but_not:
                found.append(Loop(frame, node, in_body=line >= node.body[0].lineno))
    return found


class TrainingLoop:
    """The outermost loop around the training step.

    We watch for its end, because the code after it saves, evaluates and publishes the final model.
    """

    def __init__(self, loops: list[Loop]) -> None:
        self.depth = len(loops)
        self._loop = loops[-1]
        self._thread = threading.get_ident()

    def has_ended(self) -> bool:
        """Return True if the training thread is no longer inside this loop. Any thread may call this."""
        frame = self._loop.frame
        innermost = sys._current_frames().get(self._thread)
        if innermost is None or frame not in source.frames(innermost):
            return True
        return frame.f_lineno is not None and not self._loop.holds(frame.f_lineno)

    def trace(self, at_its_end: Callable[[], None]) -> None:
        """Use `sys.settrace` to call `at_its_end` as soon as the script leaves its training loop.

        That lets us stop it before the next line, which may save or publish the model.
        """

        def in_its_frame(frame: FrameType, event: str, _: object) -> Any:
            if event == "return" or (event == "line" and not self._loop.holds(frame.f_lineno)):
                at_its_end()
            return in_its_frame

        self._loop.frame.f_trace = in_its_frame
        sys.settrace(lambda *_: None)  # A frame's own tracer is called only while there is a global one.
