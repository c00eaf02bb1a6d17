"""Times each step of a dataset's transform pipelines, without changing them.

Wrapping the steps would change the user's objects. Instead, a profile function sees every Python call, and
times those that belong to a step.
"""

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
    """Returns the steps of a transform pipeline, or an empty list if the object is not one.

    A pipeline is a `Sequential`, or a list of callables as torchvision, albumentations and MONAI hold them.
    """
    if isinstance(thing, list | tuple):
        if all(_is_a_step(item) for item in objects.stored_values(thing)):
            return list(objects.stored_values(thing))
    elif type(thing).__name__ == "Sequential" and all(callable(layer) for layer in thing):
        return list(thing)
    return []


def _is_a_step(thing: Any) -> bool:
    """Returns True for a callable that could be a transform. A PyG graph is callable, but is only data."""
    return callable(thing) and (is_part(thing) or isinstance(thing, type))


class TransformTimer:
    """Times the transforms of a dataset, for the samples that are read inside `timing()`."""

    def __init__(self, dataset: Any) -> None:
        # A function is recognised by the id of its code, and an object by that of its method's `self`.
        self._names: dict[int, str] = {}
        for _, part in attributes.walk(dataset):
            for step in _steps_of(part):
                step_id = id(getattr(step, "__code__", step))
                self._names[step_id] = getattr(step, "__name__", type(step).__name__)
        self._seconds: dict[int, list[float]] = defaultdict(list)  # These are the times of each step's calls.
        # While a step runs, this has its frame, its id and the time at which it began.
        self._running: tuple[FrameType, int, float] | None = None

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Times the transforms that this thread calls within the block."""
        profiler = sys.getprofile()
        if self._names:
            sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(profiler)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        """The profile function. It starts a clock when a transform is called, and stops it at the return.

        A transform that another one calls counts as a part of the outer one.
        """
        if self._running:
            outermost, step_id, began = self._running
            if event == "return" and frame is outermost:
                self._seconds[step_id].append(time.perf_counter() - began)
                self._running = None
        elif event == "call":
            code = frame.f_code
            called_object = None
            if code.co_argcount and code.co_name in ("__call__", "forward"):
                called_object = frame.f_locals.get(code.co_varnames[0])
            for candidate in (code, called_object):
                if id(candidate) in self._names:
                    self._running = frame, id(candidate), time.perf_counter()

    def seconds_each(self) -> tuple[tuple[str, float], ...]:
        """Returns each transform's name and its seconds for a sample, in the order in which they first ran.

        The time of a transform that runs only now and then is spread over all the samples.
        """
        samples = max((len(calls) for calls in self._seconds.values()), default=1)
        timings = []
        for step_id, calls in self._seconds.items():
            timings.append((self._names[step_id], sum(calls) / samples))
        return tuple(timings)
