"""Imports torch in the forkserver, so that the workers that it forks need not."""

from dataclasses import replace

from loadertune.remedies.base import Remedy
from loadertune.remedies.costs import FORK_START, Sharing, StartCost
from loadertune.results import Settings, Workload


class Preload(Remedy):
    """Has the forkserver import torch once, so that each worker starts without importing it."""

    name = "preload"
    does = "imports torch once in the forkserver, not in every worker"
    changes = "start"

    def is_safe(self, settings: Settings, platform: str) -> bool:
        # On macOS it may trip Objective-C's check against forking.
        return settings.multiprocessing_context == "forkserver" and platform != "darwin"

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True, since importing torch slows down every worker that the forkserver starts."""
        return True

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        """Moves the time of importing torch out of each worker's start, into a cost that is paid once."""

        def without_the_import(seconds: float) -> float:
            """Returns this time less that of importing torch, but no less than a plain fork takes."""
            return max(FORK_START.serial, seconds - workload.import_seconds)

        return replace(
            start,
            once=workload.reimport_seconds,
            serial=without_the_import(start.serial),
            parallel=without_the_import(start.parallel),
            parallel_cpu=without_the_import(start.parallel_cpu),
        )

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Records that workers share the memory of torch's import with the forkserver."""
        return replace(sharing, shares_imports=True)
