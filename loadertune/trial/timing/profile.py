"""Which functions and transforms a batch's time goes to."""

import cProfile
import itertools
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

_MOST = 3
_BLANK_LEVELS = 16  # so plain an image says nothing about the others


def time_spent(built: BuiltLoader, seconds: float, offset: int) -> TimeSpent:
    loader = LoaderFactory(built.loader).real(lambda: built.indices.starting_at(offset))
    functions, timer = _hotspots(loader, seconds), TransformTimer(loader.dataset)
    with timer.timing():
        batch = next(iter(loader))
    return TimeSpent(functions, timer.seconds_each(), tuple(_widened(batch)))


def _widened(batch: Any) -> Iterator[tuple[str, int]]:
    """Images of floats in which no channel has more values than a byte does."""
    for path, images in fields.fields_of(batch):
        if isinstance(images, torch.Tensor) and images.is_floating_point() and images.ndim >= 4:
            image = images[0]
            channels = next((axis for axis in (0, -1, 1) if image.shape[axis] in (1, 3, 4)), None)
            levels = [0] if channels is None else [len(torch.unique(c)) for c in image.unbind(channels)]
            if _BLANK_LEVELS < max(levels) <= 256:
                yield f"batch{path}", images.nbytes - images.numel()


def _hotspots(loader: Loader, seconds: float) -> tuple[Hotspot, ...]:
    deadline = time.perf_counter() + seconds
    with cProfile.Profile() as profiler:
        for _ in itertools.takewhile(lambda _: time.perf_counter() < deadline, loader):
            pass
    entries = sorted(profiler.getstats(), key=lambda entry: -entry.inlinetime)
    total = sum(entry.inlinetime for entry in entries)
    spots = [Hotspot(_name(entry.code), entry.inlinetime / total) for entry in entries[:_MOST]]
    return tuple(spot for spot in spots if spot.share >= 0.05)


def _name(code: str | CodeType) -> str:
    if isinstance(code, str):
        if method := re.fullmatch(r"<method '(\w+)' of '(?:.*\.)?(\w+)' objects>", code):
            return f"{method[2]}.{method[1]}"
        return code.strip("<>").removeprefix("built-in method ")
    return f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"
