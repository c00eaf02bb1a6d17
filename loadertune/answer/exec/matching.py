"""Tells which tuned loader, if any, is being built.

A loader is recognised by the user's call that is building it and by its dataset. This module never reads the
locals of the user's frames, since Python would then keep their values alive.
"""

import logging
import os
from types import FrameType
from typing import Any

from loadertune import frameworks
from loadertune.analysis import definitions
from loadertune.answer import call_names
from loadertune.answer.exec.plan import TunedLoader
from loadertune.frameworks.base import Framework
from loadertune.results import CallSite, SampleCode
from loadertune.script.inside import sites, source
from loadertune.script.inside.loaders import length_of
from loadertune.trial import sampling
from loadertune.trial.internals import Loader
from loadertune.units import listed

logger = logging.getLogger(__name__)

# The variables of the frameworks' code between the user's call and the loader, each with its framework.
Held = list[tuple[Framework, Any]]


def held_by_frameworks() -> Held:
    held: Held = []
    for frame in source.frames():
        if source.is_theirs(frame):
            break
        framework = frameworks.of_package(source.package_of(frame))
        if framework is not frameworks.PLAIN:
            held += [(framework, value) for value in list(frame.f_locals.values())]
    return held


def batch_size_of(loader: Loader) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def matches(loader: Loader, tuned_loaders: tuple[TunedLoader, ...], held: Held) -> list[TunedLoader]:
    """Returns the tuned loaders that this one may be, likeliest first. It must be under construction now."""
    frames = [frame for frame in source.frames() if source.is_theirs(frame)]
    dataset = sites.dataset_name(loader.dataset)
    if frames:
        logger.debug(
            "A loader of %s is being built at %s:%s.",
            dataset,
            frames[0].f_code.co_filename,
            frames[0].f_lineno,
        )
    candidates = []
    for tuned in tuned_loaders:
        place = tuned.site.place
        if not _is_built_by_its_call(tuned, frames, held):
            logger.debug(
                "It is not the one tuned at %s, since another call builds it or that call changed.", place
            )
        elif not tuned.site.has_dataset(dataset, length_of(loader.dataset)):
            logger.debug("It is not the one tuned at %s, whose dataset was %s.", place, tuned.site.dataset)
        else:
            candidates.append(tuned)
    return sorted(candidates, key=lambda tuned: _likeness(tuned, loader), reverse=True)


def difference(code: SampleCode | None, tuned: TunedLoader) -> str | None:
    """Says how a new loader's sample code differs from the one that was checked, if it does."""
    checked = tuned.site.checked
    if checked is None:
        return None  # The command has compared whole files instead.
    if code is None:
        return "its dataset cannot be inspected"
    unchecked = unchecked_code(code, checked, tuned)
    (makeup,) = code.makeups
    if unchecked or makeup in checked.makeups:
        return unchecked
    differences = [set(makeup).symmetric_difference(other) for other in checked.makeups]
    names = sorted(min(differences, key=len, default=makeup))
    return f"it differs from the checked one in {listed(names, most=3)}"


def unchecked_code(code: SampleCode, checked: SampleCode, tuned: TunedLoader) -> str | None:
    """Names something in a loader's sample code that the checks did not see, if there is any."""
    digests = {(known.name, known.digest) for known in checked.definitions}
    names = {known.name for known in checked.definitions}
    unknown = [used for used in code.definitions if (used.name, used.digest) not in digests]
    for used in unknown:
        if used.name in names:
            return f"`{definitions.shown(used.name)}` in {used.file} has changed since the tuning"
    new = [part for part in code.parts if part not in checked.parts]
    new = new or [f"`{definitions.shown(used.name)}` in {used.file}" for used in unknown]
    if new:
        return f"the data checks did not see {listed(new, most=3)}"
    opened = [name for name in code.lazy_parts if name not in checked.lazy_parts]
    if opened and tuned.is_unsafe_after_a_read:
        return f"the script has read a sample, and forked workers would share `{opened[0]}`"
    return None


def _likeness(tuned: TunedLoader, loader: Loader) -> tuple[bool, ...]:
    """Ranks the loaders of one call whose datasets are of the same class."""
    return (
        tuned.samples == length_of(loader.dataset),
        tuned.shuffled == sampling.is_shuffled(loader),
        tuned.batch_size == batch_size_of(loader),
    )


def _is_built_by_its_call(tuned: TunedLoader, frames: list[FrameType], held: Held) -> bool:
    """`frames` are the user's, with the innermost first."""
    framework = frameworks.named(tuned.framework)
    if framework.has_settings_object:
        # The call that made the settings returned long ago, so only its file can be recognised.
        is_building = any(holder is framework for holder, _ in held)
        return is_building and any(_is_in_the_file(frame, tuned.site) for frame in frames)
    for frame in frames:
        if _is_in_the_file(frame, tuned.site) and _is_at_the_call(frame, tuned.site):
            return True
        if frame.f_code.co_name != "__init__":
            break  # Only the constructors of subclasses may stand between the call and the loader.
    return False


def _is_in_the_file(frame: FrameType, site: CallSite) -> bool:
    file = os.path.normpath(frame.f_code.co_filename)
    path = _comparable(file)
    wanted = _comparable(site.file)
    if f"/{path}".endswith(f"/{wanted.lstrip('/')}"):
        return True
    # A file in another folder counts if it has the same name and content.
    has_its_name = os.path.basename(path) == os.path.basename(wanted)
    return has_its_name and call_names.digest_of(file) == dict(site.sources).get(site.file)


def _comparable(path: str) -> str:
    """Windows and macOS find a file by its name in any case."""
    return path.replace("\\", "/").casefold()


def _is_at_the_call(frame: FrameType, site: CallSite) -> bool:
    call = sites.call_at(frame)
    if not site.fingerprint:
        # The tuning could not tell which call it was, as with two on one line, so only the line is known.
        lines = [frame.f_lineno]
        if call:
            lines.append(call.lineno)
        return any(site.place.endswith(f":{line}") for line in lines)
    namesakes = call_names.named(sites.calls_in(frame.f_code.co_filename), site.call)
    identical = [other for other in namesakes if call_names.is_as_tuned(other, site)]
    if call not in identical:
        return False
    return len(identical) == 1 or call is call_names.call_of(site, namesakes)
