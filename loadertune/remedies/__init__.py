"""Remedies: a few pasteable lines that remove a cost no keyword reaches. Each has a folder of its own."""

import sys

from loadertune.model.registry import instances
from loadertune.model.workload import Workload
from loadertune.remedies.base import Remedy
from loadertune.results import Settings

_ALL: tuple[Remedy, ...] = instances(
    __name__,
    "preload:Preload",
    "private_descriptors:PrivateDescriptors",
    "one_thread:OneThread",
    "by_value:ByValue",
    "reseed:Reseed",
    "all_cores:AllCores",
)
REMEDIES = {remedy.name: remedy for remedy in _ALL}


def used_by(settings: Settings) -> list[Remedy]:
    return [REMEDIES[name] for name in settings.remedies]


def changing_loading(settings: Settings) -> tuple[str, ...]:
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "loading")


def changing_start(settings: Settings) -> tuple[str, ...]:
    return tuple(remedy.name for remedy in used_by(settings) if remedy.changes == "start")


def cure_for(code: str) -> Remedy | None:
    return next((remedy for remedy in REMEDIES.values() if remedy.cures == code), None)


def imported_libraries() -> tuple[str, ...]:
    return tuple(name for remedy in REMEDIES.values() for name in remedy.libraries if name in sys.modules)


def usable(name: str, settings: Settings, workload: Workload, platform: str) -> bool:
    """Whether the remedy is safe and printable beside these settings."""
    remedy, destination = REMEDIES[name], workload.destination
    if any(code.in_worker for code in remedy.code(workload)):
        if destination.interactive and settings.multiprocessing_context != "fork":
            return False  # these workers cannot import a function from a cell
        if workload.own.has_worker_init and not workload.own.worker_init:
            return False  # ours would replace a function that it cannot call
    return not destination.keywords and remedy.is_safe(settings, platform)
