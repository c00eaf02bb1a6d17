"""Which functions a batch's time goes to."""

import cProfile
import itertools
import re
import time
from pathlib import Path
from types import CodeType

from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.model.reading import Hotspot

_MOST = 3


def hotspots(built: BuiltLoader, seconds: float, offset: int) -> list[Hotspot]:
    loader = LoaderFactory(built.loader).real(lambda: built.indices.starting_at(offset))
    deadline = time.perf_counter() + seconds
    with cProfile.Profile() as profiler:
        for _ in itertools.takewhile(lambda _: time.perf_counter() < deadline, loader):
            pass
    entries = sorted(profiler.getstats(), key=lambda entry: -entry.inlinetime)
    total = sum(entry.inlinetime for entry in entries)
    spots = [Hotspot(_name(entry.code), entry.inlinetime / total) for entry in entries[:_MOST]]
    return [spot for spot in spots if spot.share >= 0.05]


def _name(code: str | CodeType) -> str:
    if isinstance(code, str):
        if method := re.fullmatch(r"<method '(\w+)' of '(?:.*\.)?(\w+)' objects>", code):
            return f"{method[2]}.{method[1]}"
        return code.removeprefix("<built-in method ").removesuffix(">")
    return f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"
