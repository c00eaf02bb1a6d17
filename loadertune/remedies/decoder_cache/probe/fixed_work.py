"""Finds the lines at the start of the user's `__getitem__` that run before any random draw, and times them.

They probably give the same in every epoch. That cannot be shown from outside, and rewriting the method would
give code that nobody could review. So the lines are only named, and the user decides.
"""

import os
import sys
import time
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

from loadertune.analysis.source import is_library
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes

_MOST_SAMPLES = 8
_LEAST_SHARE_OF_A_LINE = 0.05  # A line is named if it takes this share of the fixed work.


class _LineTimer:
    """Times each line of one function, and records the lines that draw a random number."""

    def __init__(self, code: CodeType, generators: dict[str, Any]) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self.drawing_lines: set[int] = set()
        self._code = code
        self._generators = generators
        self._frame: FrameType | None = None
        self._line = 0
        self._began = 0.0
        self._state: Any = None

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Serves as the hook for `sys.settrace`, and traces only the timed function's outermost call."""
        if frame.f_code is not self._code or self._frame is not None:
            return None
        self._frame = frame
        self._line = 0
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Adds the elapsed time to the line that has just ended, and records if it drew a random number."""
        seconds = time.perf_counter() - self._began
        state = seeds.fingerprint(), attributes.state_in(self._generators.items())
        if self._line:
            self.seconds[self._line] += seconds
            if state != self._state:
                self.drawing_lines.add(self._line)
        if event == "return":
            self._frame = None
        self._line = frame.f_lineno
        self._state = state
        self._began = time.perf_counter()
        return self._on_line


def fixed_work_of(reader: Any, dataset: Any, keys: list[Any], seed: int) -> tuple[str, float]:
    """Finds the lines of the user's `__getitem__` that run before its first random draw.

    They probably give the same in every epoch, so the user may be advised to cache them. It returns their
    place, such as "data.py:12-14", and their share of a read's time. The place is empty if the method is a
    library's, or if it draws first or never. Samples are read through `reader`, which wraps `dataset`.
    """
    code = _users_getitem(dataset)
    if code is None:
        return "", 0.0
    generators = attributes.generators_in(attributes.walk(dataset))
    timer = _LineTimer(code, generators)
    users_tracer = sys.gettrace()
    with seeds.seeded(seed), attributes.generators_rewound(dataset):
        sys.settrace(timer.on_call)
        try:
            for key in keys[:_MOST_SAMPLES]:
                reader[key]
        finally:
            sys.settrace(users_tracer)
    if not timer.drawing_lines:
        return "", 0.0

    first_draw = min(timer.drawing_lines)
    fixed = {line: seconds for line, seconds in timer.seconds.items() if line < first_draw}
    if not fixed:
        return "", 0.0
    share = sum(fixed.values()) / sum(timer.seconds.values())
    return _place_of_slow_lines(code, fixed), share


def _place_of_slow_lines(code: CodeType, seconds_by_line: dict[int, float]) -> str:
    """Returns a text such as "data.py:12-14", which spans those of these lines that take much time."""
    least_seconds = _LEAST_SHARE_OF_A_LINE * sum(seconds_by_line.values())
    lines = [line for line, seconds in seconds_by_line.items() if seconds >= least_seconds]
    if not lines:
        lines = list(seconds_by_line)
    place = f"{os.path.basename(code.co_filename)}:{min(lines)}"
    if len(lines) > 1:
        place += f"-{max(lines)}"
    return place


def _users_getitem(dataset: Any) -> CodeType | None:
    """Returns the code of the outermost `__getitem__` in the dataset that the user wrote."""
    for _, part in attributes.walk(dataset):
        method = getattr(type(part), "__getitem__", None)
        code = getattr(method, "__code__", None)
        if isinstance(code, CodeType) and not is_library(code.co_filename):
            return code
    return None
