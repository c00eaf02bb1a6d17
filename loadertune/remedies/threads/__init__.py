"""Reads the samples of a batch on several threads.

Each count is a remedy with a name of its own, such as `threads-8`. Together they are one parameter of a
study. probe.py finds out whether threads may share the dataset.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import BatchCost, Costs
from loadertune.remedies.wrappers import ProbedWrapper
from loadertune.results import Finding, FindingKind, Section, Settings, Workload

_COUNTS = 2, 4, 8, 16, 32, 64
_SECONDS_A_TASK = 40e-6  # A thread pool takes this long to hand out one sample and collect it.

NOT_REPEATABLE = FindingKind(
    code="not-repeatable",
    section=Section.NOTE,
    meaning="The answer's threads draw random numbers in no fixed order, so a seeded run is not repeatable.",
)


@dataclass(frozen=True)
class ThreadTraits:
    """What the probe found out about reading the dataset on several threads."""

    against_threads: str = ""  # The reason that threads would change the data, if they would.
    thread_gain: float = 1.0  # How many times faster a few threads read, or 1 if that was not timed.
    draws: bool = False  # True if reading a sample draws random numbers.


class Threads(ProbedWrapper[ThreadTraits]):
    """Reads the samples of each batch on a pool of `count` threads, which overlaps their waits."""

    noun = "threads"
    traits_class = ThreadTraits
    kinds = (NOT_REPEATABLE,)

    def __init__(self, count: int) -> None:
        self.count = count
        self.name = f"threads-{count}"
        self.does = f"reads the samples of a batch on {count} threads"

    @classmethod
    def of_every_count(cls) -> list["Threads"]:
        """Returns one remedy for each thread count that the search may try."""
        return [cls(count) for count in _COUNTS]

    @property
    def parameter(self) -> str:
        return "threads"

    @property
    def strength(self) -> int:
        return self.count

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if self.count >= 2 * workload.batch_samples:
            return "half as many threads already read all the samples of a batch at once"
        return super().why_useless(settings, workload)

    def objection(self, workload: Workload) -> str | None:
        """Returns a sentence on why threads would change the data, if inspecting the dataset found one."""
        return self.ruled_out(self.traits(workload).against_threads)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Predicts a batch's costs when threads overlap its waits for storage, and some of its computing."""
        samples = workload.batch_samples
        share_of_one_thread = math.ceil(samples / self.count) / samples
        overhead = samples * _SECONDS_A_TASK
        computing_gain = max(1.0, min(self.count, cores, self.traits(workload).thread_gain))
        # A batch waits for its slowest sample, so threads do not shorten a rare long pause.
        paused = 0.0
        if costs.pause:
            paused = costs.pause / costs.pause_every

        def on_threads(cost: BatchCost) -> BatchCost:
            """Returns the cost of a batch on threads, given its cost when samples are read in turn."""
            if settings.num_workers > 0 and cost.storage_wait < cost.cpu / 2:
                return cost  # The workers fill the cores already.
            computing = min(cost.cpu, cost.seconds)
            if settings.num_workers == 0 and cost.storage_wait < cost.cpu:
                computing /= computing_gain
            waiting_in_turn = max(0.0, cost.seconds - cost.cpu - paused)
            waiting = waiting_in_turn * share_of_one_thread + paused
            return replace(cost, seconds=computing + waiting + overhead, cpu=cost.cpu + overhead)

        return replace(costs, cold=on_threads(costs.cold), warm=on_threads(costs.warm))

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        return [printed_code(__name__).with_arguments(threads=self.count)]

    def for_data_checks(self, workload: Workload) -> Workload | None:
        """Returns None, to be left out of the data checks, if the dataset draws random numbers.

        Threads draw in no fixed order, so such samples would differ even though nothing is wrong.
        """
        if self.traits(workload).draws:
            return None
        return workload

    def notes(self, workload: Workload) -> Iterator[Finding]:
        """Yields a warning that seeded runs will differ, if the dataset draws random numbers."""
        if self.traits(workload).draws:
            message = "Threads draw random numbers in no fixed order, so a seeded run is not repeatable."
            yield NOT_REPEATABLE.finding(message)
