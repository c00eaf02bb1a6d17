"""Adds up the records of a run.

Processes that train at the same time, such as the ranks of DDP, wait for each other. So their waiting is
not added up: the slowest one decides. Processes that follow one another, as after a restart, are added up.
"""

import bisect
import itertools
from dataclasses import dataclass, field

from loadertune.answer.watch.records import Identity, Record

PARTS_OF_A_TREND = 4


@dataclass
class Run:
    """What is known once the script has ended."""

    seconds: float  # The time from the start of the script to its end.
    records: list[Record]


@dataclass
class LoaderTotal:
    """One loader's figures on one rank. It has several records if that rank was several processes in turn."""

    records: list[Record]

    @property
    def with_most_batches(self) -> Record:
        """The record of the process that fetched the most batches from this loader, on any thread.

        There is one record for each process, and so several if the rank was restarted. This one stands for
        all of them where figures cannot be added up, as with the worker count.
        """
        return max(self.records, key=lambda record: record.batches + record.background_batches)

    @property
    def seconds(self) -> float:
        """The time that the training thread waited for this loader, over all of the rank's processes."""
        return sum(record.seconds for record in self.records)

    @property
    def boundary_seconds(self) -> float:
        """The part of the waiting that went to starting and ending epochs."""
        return sum(record.boundary_seconds for record in self.records)

    @property
    def batches(self) -> int:
        """The number of batches that the training thread itself fetched."""
        return sum(record.batches for record in self.records)

    @property
    def epochs(self) -> int:
        return sum(record.epochs for record in self.records)

    @property
    def background_seconds(self) -> float:
        """The time that other threads spent fetching from this loader, while training may have gone on."""
        return sum(record.background_seconds for record in self.records)

    @property
    def background_batches(self) -> int:
        """The number of batches that threads other than the training thread fetched, to read ahead.

        Each record has the count of one process. There are several if the rank was restarted.
        """
        return sum(record.background_batches for record in self.records)


@dataclass
class Rank:
    """The records of one training process, or of several that had the same rank one after another."""

    number: int
    records: list[Record] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The time that this rank's training thread waited for all its loaders."""
        return sum(record.seconds for record in self.records)

    @property
    def background_seconds(self) -> float:
        """The time that this rank's other threads spent fetching batches, to read ahead."""
        return sum(record.background_seconds for record in self.records)

    @property
    def first_used_at(self) -> float:
        """The value of `time.perf_counter` when this rank first read from any loader."""
        return min(record.first_used_at for record in self.records)

    @property
    def last_used_at(self) -> float:
        """The value of `time.perf_counter` when this rank last read from any loader."""
        return max(record.last_used_at for record in self.records)

    def loaders(self) -> list[LoaderTotal]:
        """Returns a total for each loader, with the longest wait first.

        A record covers one loader in one process, so a loader has several if the rank was restarted.
        """
        totals: dict[Identity, LoaderTotal] = {}
        for record in self.records:
            total = totals.setdefault(record.description.identity, LoaderTotal([]))
            total.records.append(record)
        return sorted(totals.values(), key=lambda total: total.seconds, reverse=True)


def ranks_of(run: Run) -> list[Rank]:
    """Groups a run's records by rank, and returns the rank that waited longest first.

    A record covers one loader in one process. Processes with the same rank number count as one rank only if
    they ran one after another, as after a restart.
    """
    processes: dict[int, list[Record]] = {}
    for record in sorted(run.records, key=lambda record: record.first_used_at):
        processes.setdefault(record.description.pid, []).append(record)

    ranks: list[Rank] = []
    for records in processes.values():
        rank = _rank_continued_by(records[0], ranks)
        if rank is None:
            rank = Rank(records[0].description.rank)
            ranks.append(rank)
        rank.records += records
    return sorted(ranks, key=lambda rank: rank.seconds, reverse=True)


def _rank_continued_by(first_record: Record, ranks: list[Rank]) -> Rank | None:
    """Returns the rank that a new process takes over, as after a restart, or None if it is a new rank.

    `first_record` is for the first loader that the process read. The rank must have the same number, and have
    finished loading by then.
    """
    for rank in ranks:
        if rank.number == first_record.description.rank and rank.last_used_at <= first_record.first_used_at:
            return rank
    return None


def trend_of(record: Record) -> list[float]:
    """Returns the share of time that training waited for a loader, in each of a few equal parts of its use.

    The parts run from the loader's first use to its last. `record.readings` are pairs of a moment and the
    total waiting up to it.
    """
    points = [(record.first_used_at, 0.0), *record.readings, (record.last_used_at, record.seconds)]
    part_seconds = (record.last_used_at - record.first_used_at) / PARTS_OF_A_TREND
    totals = []
    for part in range(PARTS_OF_A_TREND + 1):
        totals.append(_waited_until(record.first_used_at + part * part_seconds, points))
    return [(after - before) / part_seconds for before, after in itertools.pairwise(totals)]


def _waited_until(moment: float, points: list[tuple[float, float]]) -> float:
    """Returns the total waiting up to a moment, interpolated between `points` of (moment, total so far)."""
    index = bisect.bisect_right(points, moment, key=lambda point: point[0])
    if index == len(points):
        return points[-1][1]
    earlier_moment, earlier_total = points[index - 1]
    later_moment, later_total = points[index]
    fraction = (moment - earlier_moment) / (later_moment - earlier_moment)
    return earlier_total + fraction * (later_total - earlier_total)
