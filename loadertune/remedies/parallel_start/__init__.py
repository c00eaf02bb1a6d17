"""Lets spawned workers do their imports side by side, though the pickled dataset outgrows a pipe."""

from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import StartCost
from loadertune.remedies.base import Remedy
from loadertune.results import PICKLING, Settings, Workload

_HELD_UP = 0.3  # seconds for each worker
_HOPED_SHARE = 0.05  # of that, which is the pickling itself


class ParallelStart(Remedy):
    name = "parallel-start"
    does = "lets new workers do their imports side by side"
    changes = "start"
    flag = "--wrap"

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        return [printed_code(__name__, "printed_stream" if workload.stream else "printed")]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return settings.multiprocessing_context in PICKLING

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        return start.serial > _HELD_UP

    def start_cost(self, start: StartCost, workload: Workload) -> StartCost:
        serial = start.serial * _HOPED_SHARE
        return replace(start, serial=serial, parallel=start.parallel + start.serial - serial)
