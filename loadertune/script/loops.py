"""The loops that a running script is in, from its stack and its source."""

import ast
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any

from loadertune.script import source

Stack = list[tuple[FrameType, int]]  # with the line that each frame was at, innermost first


@dataclass(frozen=True)
class Loop:
    frame: FrameType
    node: ast.For | ast.While
    in_body: bool  # and not at its first line, taking the next item

    @property
    def header(self) -> str:
        node = self.node
        if isinstance(node, ast.While):
            return f"while {ast.unparse(node.test)}"
        return f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"

    def holds(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or 0)


def current_stack() -> Stack:
    """From the script's own top level down."""
    stack = [(f, f.f_lineno) for f in source.frames() if source.package_of(f) != "loadertune"]
    return [(frame, line) for frame, line in stack if frame.f_globals.get("__name__") != "runpy"]


def loops_in(stack: Stack, but_not: Collection[ast.AST] = ()) -> list[Loop]:
    """Innermost first. A generator's loops only pass batches on."""
    found = []
    for frame, line in stack:
        if not frame.f_code.co_flags & CO_GENERATOR:
            nodes = source.loops_of(frame.f_code.co_filename)
            own = (
                node for node in nodes if node.lineno >= frame.f_code.co_firstlineno and node not in but_not
            )
            loops = (Loop(frame, node, line >= node.body[0].lineno) for node in own)
            found += sorted((loop for loop in loops if loop.holds(line)), key=lambda loop: -loop.node.lineno)
    return found


class TrainingLoop:
    """The outermost loop around the step. What follows it saves, evaluates and publishes the final model."""

    def __init__(self, loops: list[Loop]) -> None:
        self.depth = len(loops)
        self._loop, self._thread = loops[-1], threading.get_ident()

    def has_ended(self) -> bool:
        frame = self._loop.frame
        top = sys._current_frames().get(self._thread)
        is_running = top is not None and any(other is frame for other in source.frames(top))
        return not is_running or (frame.f_lineno is not None and not self._loop.holds(frame.f_lineno))

    def trace(self, at_its_end: Callable[[], None]) -> None:
        def in_its_frame(frame: FrameType, event: str, _: object) -> Any:
            if event == "return" or (event == "line" and not self._loop.holds(frame.f_lineno)):
                at_its_end()
            return in_its_frame

        self._loop.frame.f_trace = in_its_frame
        sys.settrace(lambda *_: None)  # a frame's own tracer is called only while there is a global one
