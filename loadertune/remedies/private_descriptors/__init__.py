"""Keeps torch_shm_manager from inheriting the pipe that signals a spawned worker's exit."""

from dataclasses import replace

from loadertune.findings.failures import SLOW_SHUTDOWN
from loadertune.remedies.base import Remedy
from loadertune.remedies.costs import StartCost
from loadertune.results import Settings, Trial, Workload


class PrivateDescriptors(Remedy):
    """Makes a worker's descriptors non-inheritable, so that torch_shm_manager cannot delay its exit."""

    name = "private-descriptors"
    does = "keeps torch_shm_manager from delaying each worker's exit by 5 s"
    changes = "shutdown"
    cures = SLOW_SHUTDOWN.code

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return settings.multiprocessing_context == "spawn" and platform != "win32"

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if workers' exits were seen to hang when their start was timed."""
        return start.stall > 0

    def symptom_shows_in(self, trial: Trial, in_process: Trial | None) -> bool:
        """Returns True if a worker's exit hung in this trial."""
        return trial.stalled_workers > 0

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        """Predicts that workers' exits no longer hang."""
        return replace(start, stall=0.0)
