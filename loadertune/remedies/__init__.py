"""Remedies: pasteable code that removes a cost no keyword reaches. Each has a folder of its own."""

import functools
import sys

from loadertune.model.registry import instances
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Workload

_ALL: tuple[Remedy, ...] = instances(  # their code runs in this order, so the last wrapper is the outermost
    __name__,
    "all_cores:AllCores",
    "by_value:ByValue",
    "kept_memory:KeptMemory",
    "one_thread:OneThread",
    "preload:Preload",
    "private_descriptors:PrivateDescriptors",
    "reseed:Reseed",
    "reused_buffers:ReusedBuffers",
    "batched_indexing:BatchedIndexing",
    "sample_cache:SampleCache",
    "threads:Threads",
    "parallel_start:ParallelStart",
)
REMEDIES = {remedy.name: remedy for kind in _ALL for remedy in kind.strengths()}


def used_by(settings: Settings) -> tuple[Remedy, ...]:
    return _named(settings.remedies)


@functools.cache
def _named(names: tuple[str, ...]) -> tuple[Remedy, ...]:
    return tuple(remedy for name, remedy in REMEDIES.items() if name in names)


def changing_loading(settings: Settings) -> tuple[str, ...]:
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "loading")


def changing_start(settings: Settings) -> tuple[str, ...]:
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "start")


def without_speed_ups(settings: Settings) -> Settings:
    return settings.but(remedies=tuple(r.name for r in used_by(settings) if not r.is_speed_up))


def wraps(settings: Settings) -> bool:
    return any(remedy.flag for remedy in used_by(settings))


def could_change_the_data(settings: Settings) -> bool:
    return settings.num_workers > 0 or wraps(settings)


def changes_the_training_process(settings: Settings) -> bool:
    return not settings.num_workers and any(remedy.changes_the_process for remedy in used_by(settings))


def warm_share(settings: Settings, workload: Workload) -> float:
    """Returns the fraction of a later epoch's samples that the remedies serve without loading them again."""
    shares = [remedy.warm_share(workload) for remedy in used_by(settings)]
    return max(shares, default=0.0)


cached_share = warm_share


def cure_for(code: str) -> Remedy | None:
    return next((remedy for remedy in REMEDIES.values() if remedy.cures == code), None)


def imported_libraries() -> tuple[str, ...]:
    return tuple(name for remedy in REMEDIES.values() for name in remedy.libraries if name in sys.modules)


def is_offered(remedy: Remedy, settings: Settings, workload: Workload) -> bool:
    """Whether the options ask for it, and it suits this dataset."""
    is_asked_for = {None: True, "--wrap": workload.wraps, "--cache": workload.cache_bytes > 0}
    has_a_place = settings.num_workers > 0 or not remedy.needs_workers
    suits = remedy.suits(settings, workload) and not remedy.objection(workload)
    return is_asked_for[remedy.flag] and has_a_place and suits


def usable(name: str, settings: Settings, workload: Workload, platform: str) -> bool:
    """Whether the remedy is safe and printable beside these settings."""
    remedy = REMEDIES[name]
    if workload.trainer_keywords or not is_offered(remedy, settings, workload):
        return False
    needs_init = any(code.in_worker for code in remedy.code(settings, workload))
    unpickles = settings.multiprocessing_context not in (None, "fork")
    if workload.interactive and unpickles and (needs_init or remedy.flag):
        return False  # these workers cannot import from a cell
    if needs_init and workload.has_worker_init and not workload.worker_init:
        return False  # ours would replace a function that it cannot call
    return remedy.is_safe(settings, platform)
