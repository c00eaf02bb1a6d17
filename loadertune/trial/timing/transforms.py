"""Times each step of a dataset's transform pipelines, without touching them."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

from loadertune.analysis import objects
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.walking import is_part


def _steps_of(thing: Any) -> list[Any]:
    """Returns a pipeline's steps, as torchvision, albumentations and MONAI hold them, or any callables."""
    if isinstance(thing, list | tuple):
        if all(map(_is_a_step, objects.stored_values(thing))):
            return list(objects.stored_values(thing))
    elif type(thing).__name__ == "Sequential" and all(map(callable, thing)):
        return list(thing)
    return []


def _is_a_step(thing: Any) -> bool:
    """A sample of PyG's is callable too, but is not a part."""
    return callable(thing) and (is_part(thing) or isinstance(thing, type))


class TransformTimer:
    def __init__(self, dataset: Any) -> None:
        steps = [step for _, part in attributes.walk(dataset) for step in _steps_of(part)]
        # A function is known by its code, and an object by being a method's `self`.
        self._names = {id(getattr(s, "__code__", s)): getattr(s, "__name__", type(s).__name__) for s in steps}
        self._seconds: dict[int, list[float]] = defaultdict(list)
        self._running: tuple[FrameType, int, float] | None = None

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        profiler = sys.getprofile()
        sys.setprofile(self._note if self._names else profiler)
        try:
            yield
        finally:
            sys.setprofile(profiler)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if self._running:
            outermost, step, began = self._running
            if event == "return" and frame is outermost:
                self._seconds[step].append(time.perf_counter() - began)
                self._running = None
        elif event == "call":
            code = frame.f_code
            is_a_call = code.co_argcount and code.co_name in ("__call__", "forward")
            for known in (code, frame.f_locals.get(code.co_varnames[0]) if is_a_call else None):
                if id(known) in self._names:
                    self._running = frame, id(known), time.perf_counter()

    def seconds_each(self) -> tuple[tuple[str, float], ...]:
        """In the order in which they ran. One that runs only now and then counts as often as the others."""
        samples = max(map(len, self._seconds.values()), default=1)
        return tuple((self._names[step], sum(calls) / samples) for step, calls in self._seconds.items())
