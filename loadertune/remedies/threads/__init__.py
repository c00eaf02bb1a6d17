"""Reads the samples of a batch on several threads. Each count is a remedy of its own."""

import math
from collections.abc import Iterator
from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import BatchCost, Costs
from loadertune.remedies.base import Remedy
from loadertune.results import Finding, Settings, Workload

_COUNTS = 2, 4, 8, 16, 32, 64
_SECONDS_A_TASK = 40e-6


class Threads(Remedy):
    changes = "loading"
    flag = "--wrap"
    is_speed_up = True
    needs_workers = False

    def __init__(self, count: int = _COUNTS[0]) -> None:
        self.count, self.name = count, f"{self.parameter}-{count}"
        self.does = f"reads the samples of a batch on {count} threads"

    @property
    def parameter(self) -> str:
        return "threads"

    @property
    def strength(self) -> int:
        return self.count

    def strengths(self) -> list[Remedy]:
        return [Threads(count) for count in _COUNTS]

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        return [printed_code(__name__).with_arguments(threads=self.count)]

    def suits(self, settings: Settings, workload: Workload) -> bool:
        traits = workload.traits
        return traits is not None and not traits.batch_seconds and self.count < 2 * workload.batch_samples

    def objection(self, workload: Workload) -> str:
        why = workload.traits.against_threads if workload.traits else ""
        return why and f"No threads: {why}."

    def is_comparable(self, workload: Workload) -> bool:
        return not (workload.traits and workload.traits.draws)

    def notes(self, workload: Workload) -> Iterator[Finding]:
        if not self.is_comparable(workload):
            message = "Threads draw random numbers in no fixed order, so a seeded run is not repeatable."
            yield Finding("not-repeatable", message)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        size = workload.batch_samples
        share = math.ceil(size / self.count) / size
        gain = workload.traits.thread_gain if workload.traits else 1.0
        paused = costs.pause / costs.pause_every if costs.pause else 0.0  # a batch waits for its slowest

        def threaded(cost: BatchCost) -> BatchCost:
            if settings.num_workers and cost.storage_wait < cost.cpu / 2:
                return cost  # the workers fill the cores already
            cpu, busy = cost.cpu + size * _SECONDS_A_TASK, min(cost.cpu, cost.seconds)
            if not settings.num_workers and cost.storage_wait < cost.cpu:
                busy /= max(1.0, min(self.count, cores, gain))
            waiting = max(0.0, cost.seconds - cost.cpu - paused) * share + paused
            return replace(cost, seconds=busy + waiting + size * _SECONDS_A_TASK, cpu=cpu)

        return replace(costs, cold=threaded(costs.cold), warm=threaded(costs.warm))
