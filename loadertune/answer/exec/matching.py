"""Tells which tuned loader, if any, the script is building.

An answer must reach only a loader whose data was checked. So a new loader is recognised by the user's call
that is building it and by its dataset's class. Then its sample code, which is the user's code that makes its
samples, is compared with the code that the data checks ran.

This module never reads the locals of the user's frames, since Python would then keep their values alive.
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

# These are the values of local variables in a framework's code, each with the framework that it is in.
FrameworkLocals = list[tuple[Framework, Any]]


def framework_locals() -> FrameworkLocals:
    """Returns the local variables of any framework's code that the user's innermost call is now running.

    A framework that builds a loader has the objects that it builds from among them, such as a trainer or the
    loader that it is copying.
    """
    found: FrameworkLocals = []
    for frame in source.frames():
        if source.is_users_code(frame):
            break
        framework = frameworks.of_package(source.package_of(frame))
        if framework is frameworks.PLAIN:
            continue
        for value in list(frame.f_locals.values()):
            found.append((framework, value))
    return found


def batch_size_of(loader: Loader) -> int | None:
    """Returns the loader's batch size, or that of its batch sampler, or None if neither has one."""
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def candidates_for(
    loader: Loader, tuned_loaders: tuple[TunedLoader, ...], in_frameworks: FrameworkLocals
) -> list[TunedLoader]:
    """Returns the tuned loaders that this new one may be, with the likeliest first.

    They were built by the same call in the user's source, from the same classes of dataset. `in_frameworks`
    has the local variables of any framework that is building the loader. This reads the stack, so the
    loader's constructor must be running.
    """
    users_frames = [frame for frame in source.frames() if source.is_users_code(frame)]
    users_frames = sites.outside_our_wrapper(users_frames)
    dataset = sites.dataset_name(loader.dataset)
    if users_frames:
        caller = users_frames[0]
        filename = caller.f_code.co_filename
        logger.debug("A loader of %s is being built at %s:%s.", dataset, filename, caller.f_lineno)

    candidates = []
    for tuned in tuned_loaders:
        place = tuned.site.place
        if not _is_running_the_call_of(tuned, users_frames, in_frameworks):
            logger.debug(
                "It is not the one tuned at %s, since another call builds it or that call changed.", place
            )
        elif not tuned.site.has_dataset(dataset, length_of(loader.dataset)):
            logger.debug("It is not the one tuned at %s, whose dataset was %s.", place, tuned.site.dataset)
        else:
            candidates.append(tuned)
    return sorted(candidates, key=lambda tuned: _similarity(tuned, loader), reverse=True)


def difference(code: SampleCode | None, tuned: TunedLoader) -> str | None:
    """Returns a phrase on how the code that makes a new loader's samples differs from the checked code.

    It returns None if there is no difference, so that the tuned settings are safe for the loader. `code` is
    None if the new loader's dataset could not be inspected.
    """
    checked = tuned.site.checked
    if checked is None:
        return None  # The result is from an earlier release, and command.py has compared whole files.
    if code is None:
        return "its dataset cannot be inspected"
    unchecked = unchecked_code(code, checked, tuned)
    if unchecked:
        return unchecked

    # A makeup is the names of the dataset's classes, its transforms and its collate function.
    (makeup,) = code.makeups
    if makeup in checked.makeups:
        return None
    differences = [set(makeup).symmetric_difference(other) for other in checked.makeups]
    smallest_difference = min(differences, key=len, default=makeup)
    names = sorted(smallest_difference)
    return f"it differs from the checked one in {listed(names, most=3)}"


def unchecked_code(code: SampleCode, checked: SampleCode, tuned: TunedLoader) -> str | None:
    """Returns a phrase that names something in `code` that the data checks did not see, or None.

    `code` and `checked` record what makes a loader's samples, now and during the tuning. The phrase may name
    an edited function or class, a new one, or a file or the like that reading a sample opened.
    """
    checked_versions = {(known.name, known.digest) for known in checked.definitions}
    checked_names = {known.name for known in checked.definitions}
    new_definitions = []
    for definition in code.definitions:
        if (definition.name, definition.digest) in checked_versions:
            continue
        described = f"`{definitions.shown(definition.name)}` in {definition.file}"
        if definition.name in checked_names:
            return f"{described} has changed since the tuning"
        new_definitions.append(described)

    new_parts = [part for part in code.parts if part not in checked.parts]
    unseen = new_parts or new_definitions
    if unseen:
        return f"the data checks did not see {listed(unseen, most=3)}"

    opened = [name for name in code.lazy_parts if name not in checked.lazy_parts]
    if opened and tuned.is_unsafe_after_a_read:
        return f"the script has read a sample, and forked workers would share `{opened[0]}`"
    return None


def _similarity(tuned: TunedLoader, loader: Loader) -> tuple[bool, ...]:
    """Returns a sort key that is larger for a tuned loader that is more like this one.

    It tells apart the loaders that one call builds from datasets of one class, such as two splits.
    """
    return (
        tuned.samples == length_of(loader.dataset),
        tuned.shuffled == sampling.is_shuffled(loader),
        tuned.batch_size == batch_size_of(loader),
    )


def _is_running_the_call_of(
    tuned: TunedLoader, users_frames: list[FrameType], in_frameworks: FrameworkLocals
) -> bool:
    """Returns True if the script is now in the call that built this loader during the tuning.

    `users_frames` are the stack's frames in the user's own files, the innermost first. `in_frameworks` has
    the local variables of any framework's code that is running inside them.
    """
    framework = frameworks.named(tuned.framework)
    if framework.has_settings_object:
        # The tuned call made an object of settings and returned long ago, so only its file can be recognised.
        is_building = any(running is framework for running, _ in in_frameworks)
        return is_building and any(_is_in_the_file(frame, tuned.site) for frame in users_frames)
    for frame in users_frames:
        if _is_in_the_file(frame, tuned.site) and _is_at_the_call(frame, tuned.site):
            return True
        if frame.f_code.co_name != "__init__":
            break  # Only the constructors of subclasses may stand between the call and the loader.
    return False


def _is_in_the_file(frame: FrameType, site: CallSite) -> bool:
    """Returns True if the frame runs the file that built the tuned loader, even if the project has moved."""
    file = os.path.normpath(frame.f_code.co_filename)
    path = _comparable(file)
    tuned_path = _comparable(site.file)
    # The leading slashes make only whole names match, so that pretrain.py is not taken for train.py.
    tuned_ending = "/" + tuned_path.lstrip("/")
    if f"/{path}".endswith(tuned_ending):
        return True

    # A file in another folder counts if it has the same name and content.
    if os.path.basename(path) != os.path.basename(tuned_path):
        return False
    tuned_digest = dict(site.sources).get(site.file)
    return call_names.digest_of(file) == tuned_digest


def _comparable(path: str) -> str:
    """Returns a path with forward slashes and in lower case, since Windows and macOS ignore a name's case."""
    return path.replace("\\", "/").casefold()


def _is_at_the_call(frame: FrameType, site: CallSite) -> bool:
    """Returns True if the frame is in the call that built the tuned loader, even if its line has moved."""
    call = sites.call_at(frame)
    if not site.fingerprint:
        # The tuning could not tell which call it was, as with two on one line, so only the line is known.
        lines = [frame.f_lineno]
        if call:
            lines.append(call.lineno)
        return any(site.place.endswith(f":{line}") for line in lines)

    calls_in_the_file = sites.calls_in(frame.f_code.co_filename)
    with_the_same_name = call_names.named(calls_in_the_file, site.call)
    with_the_same_text = [other for other in with_the_same_name if call_names.is_as_tuned(other, site)]
    if call not in with_the_same_text:
        return False
    if len(with_the_same_text) == 1:
        return True
    # Several calls have the same text, so their order in the file decides.
    return call is call_names.call_of(site, with_the_same_name)
