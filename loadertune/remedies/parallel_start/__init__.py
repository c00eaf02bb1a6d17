"""Lets spawned workers do their imports side by side, though the pickled dataset outgrows a pipe."""

from dataclasses import replace

from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import StartCost
from loadertune.remedies.flags import WRAP
from loadertune.results import PICKLING, Settings, Workload

_HELD_UP = 0.3  # The remedy is tried if each worker holds up the next one for this many seconds.
_HOPED_SHARE = 0.05  # This share of that time is the pickling itself, which stays.


class ParallelStart(Remedy):
    """Sends a large dataset to spawned workers through shared memory, so that they start in parallel."""

    name = "parallel-start"
    does = "lets new workers do their imports side by side"
    changes = "start"
    flag = WRAP

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the wrapper for an IterableDataset or for a map-style one, as the workload needs."""
        module = "printed_stream" if workload.stream else "printed"
        return [printed_code(__name__, module)]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        """Returns True for the start methods that pickle the dataset: spawn and forkserver."""
        return settings.multiprocessing_context in PICKLING

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if each worker's start holds up the next one for a noticeable time."""
        return start.serial > _HELD_UP

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        """Predicts that workers, which started one after another, now do most of their start at once."""
        serial = start.serial * _HOPED_SHARE
        return replace(start, serial=serial, parallel=start.parallel + start.serial - serial)
