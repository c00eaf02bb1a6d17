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
        """The record that stands for all of them where figures cannot be added up."""
        return max(self.records, key=lambda record: record.batches + record.background_batches)

    @property
    def seconds(self) -> float:
        return sum(record.seconds for record in self.records)

    @property
    def boundary_seconds(self) -> float:
        return sum(record.boundary_seconds for record in self.records)

    @property
    def batches(self) -> int:
        return sum(record.batches for record in self.records)

    @property
    def epochs(self) -> int:
        return sum(record.epochs for record in self.records)

    @property
    def background_seconds(self) -> float:
        return sum(record.background_seconds for record in self.records)

    @property
    def background_batches(self) -> int:
        return sum(record.background_batches for record in self.records)


@dataclass
class Rank:
    """The records of one training process, or of several that had the same rank one after another."""

    number: int
    records: list[Record] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(record.seconds for record in self.records)

    @property
    def background_seconds(self) -> float:
        return sum(record.background_seconds for record in self.records)

    @property
    def first_used_at(self) -> float:
        return min(record.first_used_at for record in self.records)

    @property
    def last_used_at(self) -> float:
        return max(record.last_used_at for record in self.records)

    def loaders(self) -> list[LoaderTotal]:
        """Returns a total for each loader, with the longest wait first."""
        totals: dict[Identity, LoaderTotal] = {}
        for record in self.records:
            total = totals.setdefault(record.description.identity, LoaderTotal([]))
            total.records.append(record)
        return sorted(totals.values(), key=lambda total: total.seconds, reverse=True)


def ranks_of(run: Run) -> list[Rank]:
    """Groups the records by rank, and returns the rank that waited longest first."""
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
    """Returns a rank of the same number that had finished loading before this record's process began to."""
    for rank in ranks:
        if rank.number == first_record.description.rank and rank.last_used_at <= first_record.first_used_at:
            return rank
    return None


def trend_of(record: Record) -> list[float]:
    """Returns the share of time spent waiting in each equal part, from a loader's first use to its last."""
    points = [(record.first_used_at, 0.0), *record.readings, (record.last_used_at, record.seconds)]
    part_seconds = (record.last_used_at - record.first_used_at) / PARTS_OF_A_TREND
    totals = []
    for part in range(PARTS_OF_A_TREND + 1):
        totals.append(_waited_until(record.first_used_at + part * part_seconds, points))
    return [(after - before) / part_seconds for before, after in itertools.pairwise(totals)]


def _waited_until(moment: float, points: list[tuple[float, float]]) -> float:
    """Returns the total waiting up to a moment, on a straight line between the readings around it."""
    index = bisect.bisect_right(points, moment, key=lambda point: point[0])
    if index == len(points):
        return points[-1][1]
    earlier_moment, earlier_total = points[index - 1]
    later_moment, later_total = points[index]
    fraction = (moment - earlier_moment) / (later_moment - earlier_moment)
    return earlier_total + fraction * (later_total - earlier_total)
