"""Finds out which functions and transforms the time of loading a batch goes to."""

import cProfile
import re
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from loadertune.protocol.reading import Hotspot, TimeSpent
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.internals import Loader
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading import fields
from loadertune.trial.timing.transforms import TransformTimer

_MOST_HOTSPOTS = 3
_LEAST_SHARE = 0.05  # A function that takes a smaller fraction of the time is not reported.
_BLANK_LEVELS = 16  # An image with so few distinct values is too plain to say anything about the others.
_LEVELS_IN_A_BYTE = 256


def time_spent(built: BuiltLoader, seconds: float, offset: int) -> TimeSpent:
    """Profiles loading without workers for about `seconds`, and then times the transforms on one batch.

    The report uses this to tell the user what is slow. It skips `offset` batches, which were read before.
    """
    loader = LoaderFactory(built.loader).real(lambda: built.indices.starting_at(offset))
    functions = _hotspots(loader, seconds)
    timer = TransformTimer(loader.dataset)
    with timer.timing():
        batch = next(iter(loader))
    return TimeSpent(functions, timer.seconds_each(), tuple(_floats_that_fit_in_uint8(batch)))


def _floats_that_fit_in_uint8(batch: Any) -> Iterator[tuple[str, int]]:
    """Yields the path of each batch of float images that uint8 could hold, and the bytes that it would save.

    Such images were converted from bytes, so no channel has more than 256 distinct values.
    """
    for path, images in fields.fields_of(batch):
        if not isinstance(images, torch.Tensor) or not images.is_floating_point() or images.ndim < 4:
            continue
        levels = _most_levels_in_a_channel(images[0])
        if _BLANK_LEVELS < levels <= _LEVELS_IN_A_BYTE:
            yield f"batch{path}", images.nbytes - images.numel()


def _most_levels_in_a_channel(image: torch.Tensor) -> int:
    """Returns the largest number of distinct values in any channel, or 0 if no axis looks like channels."""
    for axis in (0, -1, 1):
        if image.shape[axis] in (1, 3, 4):  # The image is grey, RGB or RGBA.
            return max(len(torch.unique(channel)) for channel in image.unbind(axis))
    return 0


def _hotspots(loader: Loader, seconds: float) -> tuple[Hotspot, ...]:
    """Reads the loader under cProfile for about `seconds`, and returns the functions that took the most."""
    deadline = time.perf_counter() + seconds
    with cProfile.Profile() as profiler:
        for _ in loader:
            if time.perf_counter() >= deadline:
                break
    # An entry's inline time leaves out the functions that it called.
    entries = sorted(profiler.getstats(), key=lambda entry: entry.inlinetime, reverse=True)
    total_seconds = sum(entry.inlinetime for entry in entries)
    hotspots = []
    for entry in entries[:_MOST_HOTSPOTS]:
        share = entry.inlinetime / total_seconds
        if share >= _LEAST_SHARE:
            hotspots.append(Hotspot(_function_name(entry.code), share))
    return tuple(hotspots)


def _function_name(code: str | CodeType) -> str:
    """Returns a readable name for a profiled function. cProfile gives a string for one written in C."""
    if not isinstance(code, str):
        file_name = Path(code.co_filename).name
        return f"{code.co_name} ({file_name}:{code.co_firstlineno})"
    method = re.fullmatch(r"<method '(\w+)' of '(?:.*\.)?(\w+)' objects>", code)
    if method:
        method_name, class_name = method.groups()
        return f"{class_name}.{method_name}"
    return code.strip("<>").removeprefix("built-in method ")
