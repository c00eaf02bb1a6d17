"""A remedy is pasteable code that removes a cost which no DataLoader keyword reaches.

Each remedy has a folder:

    __init__.py   says when it is offered, and what it would gain. `base.Remedy` describes every member.
    printed.py    is the code that goes into the snippet. It is a real file, so that ruff and mypy check it.
    probe.py      looks at the dataset in a trial process. Only a `wrappers.ProbedWrapper` has one.

This module lists the remedies, and answers questions about those that a `Settings` names.
"""

import functools
import sys
from collections.abc import Iterator

from loadertune.remedies.all_cores import AllCores
from loadertune.remedies.base import Remedy
from loadertune.remedies.batched_indexing import BatchedIndexing
from loadertune.remedies.by_value import ByValue
from loadertune.remedies.byte_table import ByteTable
from loadertune.remedies.caching.base import Cache
from loadertune.remedies.costs import Costs
from loadertune.remedies.decoder_cache import DecoderCache
from loadertune.remedies.guard import GuardTraits
from loadertune.remedies.kept_memory import KeptMemory
from loadertune.remedies.one_thread import OneThread
from loadertune.remedies.own_files import OwnFiles
from loadertune.remedies.parallel_start import ParallelStart
from loadertune.remedies.preload import Preload
from loadertune.remedies.private_descriptors import PrivateDescriptors
from loadertune.remedies.reseed import Reseed
from loadertune.remedies.reused_buffers import ReusedBuffers
from loadertune.remedies.sample_cache import SampleCache
from loadertune.remedies.threads import Threads
from loadertune.remedies.wrappers import ProbedWrapper
from loadertune.results import Estimate, Finding, Settings, Workload
from loadertune.results.codec import decode

# Their code runs in this order, so the last wrapper is the outermost.
# Remedies that share a study parameter are listed weakest first.
_ALL: tuple[Remedy, ...] = (
    AllCores(),
    ByValue(),
    KeptMemory(),
    OneThread(),
    OwnFiles(),
    Preload(),
    PrivateDescriptors(),
    Reseed(),
    ReusedBuffers(),
    BatchedIndexing(),
    DecoderCache(),
    SampleCache(),
    ByteTable(),
    *Threads.of_every_count(),
    ParallelStart(),
)
REMEDIES = {remedy.name: remedy for remedy in _ALL}

# The thread counts share a study parameter and a probe, so one of them stands for all here.
_ONE_FOR_EACH_PARAMETER = {remedy.parameter: remedy for remedy in _ALL}.values()
PROBED_WRAPPERS = tuple(remedy for remedy in _ONE_FOR_EACH_PARAMETER if isinstance(remedy, ProbedWrapper))
_FLAGS_WITH_REPEATS = [remedy.flag for remedy in _ALL if remedy.flag is not None]
FLAGS = tuple(dict.fromkeys(_FLAGS_WITH_REPEATS))


def used_by(settings: Settings) -> tuple[Remedy, ...]:
    """Returns the remedies that these settings name, in the order in which their code runs."""
    return _named(settings.remedies)


@functools.cache
def _named(names: tuple[str, ...]) -> tuple[Remedy, ...]:
    """Returns the remedies with these names, in the order in which their code runs."""
    return tuple(remedy for remedy in _ALL if remedy.name in names)


def changing_loading(settings: Settings) -> tuple[str, ...]:
    """Returns the names of these settings' remedies that change how batches are made or sent."""
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "loading")


def changing_start(settings: Settings) -> tuple[str, ...]:
    """Returns the names of these settings' remedies that act on how workers start."""
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "start")


def without_speed_ups(settings: Settings) -> Settings:
    """Returns these settings without the optional speed-ups, keeping the remedies that fix a problem."""
    kept = tuple(remedy.name for remedy in used_by(settings) if not remedy.is_speed_up)
    return settings.but(remedies=kept)


def tested_on(platform: str, settings: Settings) -> Settings:
    """Returns these settings without the remedies that are untested on this `sys.platform`.

    Such a remedy might change the data there.
    """
    for remedy in used_by(settings):
        if remedy.tested_platforms is not None and platform not in remedy.tested_platforms:
            settings = settings.without(remedy.name)
    return settings


def wraps(settings: Settings) -> bool:
    """Returns True if a remedy in these settings wraps the dataset, so the snippet has `wrap_dataset`."""
    return any(remedy.flag is not None for remedy in used_by(settings))


def could_change_the_data(settings: Settings) -> bool:
    """Returns True if these settings use workers or wrap the dataset, either of which may change samples."""
    return settings.num_workers > 0 or wraps(settings)


def changes_the_training_process(settings: Settings) -> bool:
    """Returns True if these settings leave a lasting change in the process that builds the loader.

    Without workers, a remedy's set-up code runs in that process. Some of it, such as a change to malloc's
    options, cannot be undone.
    """
    if settings.num_workers > 0:
        return False
    return any(remedy.changes_the_process for remedy in used_by(settings))


def cache_of(settings: Settings) -> Remedy | None:
    """Returns the cache among these settings' remedies, or None. Settings have at most one."""
    for remedy in used_by(settings):
        if isinstance(remedy, Cache):
            return remedy
    return None


def costs_with(costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
    """Returns the predicted costs of a batch once all of these settings' remedies are applied.

    A cache replaces the cost of a later epoch's batch outright, so it is applied first. The other remedies'
    savings then come off what is left.
    """
    cache = cache_of(settings)
    if cache is not None:
        costs = cache.costs(costs, settings, workload, cores)
    for remedy in used_by(settings):
        if remedy is not cache:
            costs = remedy.costs(costs, settings, workload, cores)
    return costs


def advice(answer: Estimate, workload: Workload, platform: str) -> Iterator[Finding]:
    """Yields notes on work in the dataset that the user could cache by editing their own code.

    A cache gives its advice only if every other cache is ruled out, since one of those could otherwise do
    that work for the user.
    """
    caches = [remedy for remedy in _ALL if isinstance(remedy, Cache)]
    for cache in caches:
        if not cache.is_safe(answer.settings, platform):
            continue
        others = [other for other in caches if other is not cache]
        if all(other.objection(workload) for other in others):
            is_used = cache is cache_of(answer.settings)
            yield from cache.advice(workload, answer, is_used)


def warm_share(settings: Settings, workload: Workload) -> float:
    """Returns the fraction of samples that a cache in these settings serves after the first epoch."""
    shares = [remedy.warm_share(workload) for remedy in used_by(settings)]
    return max(shares, default=0.0)


def for_data_checks(settings: Settings, workload: Workload) -> tuple[Settings, Workload]:
    """Returns the settings and the workload with which the data checks build their loader.

    A remedy whose samples cannot be compared one by one is left out. Others may adjust the workload, as a
    cache does to take less memory.
    """
    for remedy in used_by(settings):
        adjusted = remedy.for_data_checks(workload)
        if adjusted is None:
            settings = settings.without(remedy.name)
        else:
            workload = adjusted
    return settings, workload


def cure_for(code: str) -> Remedy | None:
    """Returns the remedy that fixes the problem with this finding code, such as "slow-shutdown", or None."""
    for remedy in _ALL:
        if remedy.cures == code:
            return remedy
    return None


def imported_libraries() -> tuple[str, ...]:
    """Returns the libraries that this process has imported, among those that change a remedy's code.

    The remedy that limits threads, for example, prints a line for OpenCV only if `cv2` is among them.
    """
    imported = []
    for remedy in _ALL:
        for name in remedy.libraries:
            if name in sys.modules:
                imported.append(name)
    return tuple(imported)


def validate_traits(workload: Workload) -> None:
    """Raises ValueError, naming the field, if a value in a loaded `workload.traits` has the wrong type.

    The traits are the facts about the dataset that decide which wrappers are safe. A result file holds them
    as an untyped mapping, so reading the file does not check them.
    """
    classes: list[type] = [GuardTraits]
    for wrapper in PROBED_WRAPPERS:
        classes.append(wrapper.traits_class)
    for traits_class in classes:
        try:
            decode(traits_class, workload.traits or {})
        except ValueError as error:
            # The message gives the field's path from the traits. Make it the path in the result file.
            message = str(error).replace("`$.", "`$.workload.traits.")
            raise ValueError(message) from None


def is_offered(remedy: Remedy, settings: Settings, workload: Workload) -> bool:
    """Returns True if the user's options allow the remedy, and it could help without changing the data."""
    return _why_not_offered(remedy, settings, workload) is None


def usable(name: str, settings: Settings, workload: Workload, platform: str) -> bool:
    """Returns True if the remedy of this name can be added to these settings."""
    return why_unusable(REMEDIES[name], settings, workload, platform) is None


def why_unusable(remedy: Remedy, settings: Settings, workload: Workload, platform: str) -> str | None:
    """Returns the reason that the remedy cannot be added to these settings, or None if it can."""
    if not workload.accepts_code:
        return "the framework takes only keywords"
    reason = _why_not_offered(remedy, settings, workload)
    if reason is not None:
        return reason

    needs_worker_init = any(code.in_worker for code in remedy.code(settings, workload))
    workers_need_its_code = needs_worker_init or remedy.flag is not None
    workers_import = settings.multiprocessing_context not in (None, "fork")
    if workload.interactive and workers_import and workers_need_its_code:
        return "workers that are not forked cannot import its code from a notebook's cell"
    if needs_worker_init and workload.has_worker_init and not workload.worker_init:
        return "it would replace a worker_init_fn that it cannot import, and so cannot call"
    if not remedy.is_safe(settings, platform):
        return f"it is not safe or has no effect with those keywords on {platform}"
    return None


def _why_not_offered(remedy: Remedy, settings: Settings, workload: Workload) -> str | None:
    """Returns the reason that the options or the dataset rule the remedy out, or None if they do not."""
    if remedy.flag is not None and not remedy.flag.is_given(workload):
        return "the option that allows it was not given"
    if isinstance(remedy, Cache) and cache_of(settings) not in (None, remedy):
        return "the settings have another cache"
    if isinstance(remedy, ProbedWrapper):
        for other in PROBED_WRAPPERS:
            if other.parameter != remedy.parameter and other.excludes_other_wrappers(workload):
                return f"{other.name} leaves it nothing to gain"
    return remedy.why_useless(settings, workload) or remedy.objection(workload)
