"""Tells which tuned loader, if any, is being built. It never reads the locals of the user's frames, since
Python would then keep their values alive.
"""

import itertools
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

from loadertune import frameworks
from loadertune.execution.trial_process import sampling
from loadertune.execution.trial_process.internals import Loader
from loadertune.frameworks.base import Framework
from loadertune.results import CallSite
from loadertune.script import calls, sites, source
from loadertune.script.executing.plan import TunedLoader
from loadertune.script.loaders import length_of


def held_by_frameworks() -> Iterator[tuple[Framework, Any]]:
    """The variables of any framework between the user's code and the loader."""
    for frame in itertools.takewhile(lambda frame: not source.is_theirs(frame), source.frames()):
        if (framework := frameworks.of_package(source.package_of(frame))).name:
            yield from ((framework, value) for value in list(frame.f_locals.values()))


def batch_size_of(loader: Loader) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def match(loader: Loader, tuned: tuple[TunedLoader, ...]) -> TunedLoader | None:
    theirs = list(filter(source.is_theirs, source.frames()))
    makers = {framework.name for framework, _ in held_by_frameworks() if framework.keyword_prefix}
    constructors = itertools.takewhile(lambda frame: frame.f_code.co_name == "__init__", theirs)
    callers = theirs[: len(list(constructors)) + 1]  # a subclass's constructor may be in between

    def is_built_here(one: TunedLoader) -> bool:
        if frameworks.named(one.framework).keyword_prefix:
            return one.framework in makers and any(_is_in_the_file(frame, one.site) for frame in theirs)
        return any(_is_in_the_file(frame, one.site) and _is_at(frame, one.site) for frame in callers)

    def has_the_dataset(one: TunedLoader) -> bool:
        return one.site.has_dataset(sites.dataset_name(loader.dataset), length_of(loader.dataset))

    def likeness(one: TunedLoader) -> tuple[bool, ...]:
        is_as_long, is_shuffled = one.samples == length_of(loader.dataset), sampling.is_shuffled(loader)
        return is_as_long, one.shuffled == is_shuffled, one.batch_size == batch_size_of(loader)

    return max(
        (one for one in tuned if is_built_here(one) and has_the_dataset(one)), key=likeness, default=None
    )


def _is_in_the_file(frame: FrameType, site: CallSite) -> bool:
    """Windows and macOS find a file by its name in any case."""
    file = os.path.normpath(frame.f_code.co_filename)
    path, wanted = (name.replace("\\", "/").casefold() for name in (file, site.file))
    if f"/{path}".endswith(f"/{wanted.lstrip('/')}"):
        return True
    has_its_name = os.path.basename(path) == os.path.basename(wanted)
    return has_its_name and calls.digest_of(file) == dict(site.sources).get(site.file)


def _is_at(frame: FrameType, site: CallSite) -> bool:
    call = sites.call_at(frame)
    if not site.fingerprint:
        return site.place.endswith((f":{frame.f_lineno}", f":{call.lineno if call else ''}"))
    named = calls.named(sites.calls_in(frame.f_code.co_filename), site.call)
    alike = [other for other in named if calls.fingerprint_of(other) == site.fingerprint]
    return call in alike and (len(alike) == 1 or named.index(call) == site.nth)
