"""Runs in a fresh copy of the dataset: reads a few groups of samples, and sees what that changes.

    round      reads                                   what it shows
    -----      -----                                   -------------
    warm-up    one group                               which generators and files are made on first use
    first      the other groups, until time is up      what reading changes at all
    second     those groups, with another seed         what a cache's hits give
    third      the second round again                  what keeps changing, as a counter does

A second copy may then read the same groups backwards, so that each has another history.
"""

import contextlib
import numbers
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loadertune.checks.changing_state.probe import sorting
from loadertune.checks.changing_state.probe.files import FileWatcher
from loadertune.checks.changing_state.probe.reads import STREAM_GROUPS, Hashes, Read, Reader
from loadertune.checks.changing_state.probe.snapshots import Holder, Snapshot
from loadertune.checks.changing_state.probe.sorting import Moved
from loadertune.protocol.reading import FakeWorker
from loadertune.trial.inspecting.sample_state import SampleState

FIRST_SEED = 1
SECOND_SEED = 2
_FEWEST_GROUPS = 3  # One is each copy's warm-up, which leaves one that both read for the first time.
_LATER_COUNTS = (9, 10, 99, 100, 999, 1000, 9999, 10_000, 99_999, 100_000, 1_000_003, 123_456_789)
_MOST_COUNTERS = 4


@dataclass(frozen=True)
class Plan:
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    groups: list[Any]  # This is empty for a stream.
    seconds: float  # The first round ends after this long.
    count: int | None = None  # If this is given, that many groups are read, however long they take.


@dataclass
class Watched:
    count: int = 0  # The number of groups that were read.
    hashes: dict[Read, Hashes] = field(default_factory=dict)  # These are from the first two rounds.
    third_round: dict[Read, Hashes] = field(default_factory=dict)
    # The fields that the third round, or a counter that was set ahead, gave other values for.
    unrepeatable: set[str] = field(default_factory=set)
    something_advances: bool = False  # True if the third round changed anything, be it a library's.
    moved: list[Moved] = field(default_factory=list)
    rewritten_files: dict[str, str] = field(default_factory=dict)  # Each has the line that names it.
    # False if a generator was made so late that some reads had it unseeded.
    is_comparable: bool = True


class _Copy:
    def __init__(self, plan: Plan, dataset: Any) -> None:
        self.plan = plan
        self.reader = Reader(dataset, plan.collate_fn, plan.is_batched, plan.groups)
        self.state = SampleState(dataset, plan.collate_fn)
        self._dataset = dataset
        self._indices = _whole_numbers_in(plan.groups, plan.is_batched)
        self._length = len(dataset) if self._indices and hasattr(dataset, "__len__") else None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state, self._indices if self._length else [], self._length)

    def warm_up(self, group: int) -> None:
        dict(self.reader.read([Read(group, FIRST_SEED)]))

    def look_again(self) -> Snapshot:
        """Takes in the transforms and the generators that the first read has made."""
        self.state = SampleState(self._dataset, self.plan.collate_fn)
        snapshot = self.snapshot()
        self.reader.generators = snapshot.generators
        return snapshot


def watch_forwards(plan: Plan, worker: FakeWorker, start_worker: Callable[[], Any]) -> Watched:
    copy = _Copy(plan, start_worker())
    watched = Watched()
    files = FileWatcher()
    fresh = copy.snapshot()
    copy.reader.generators = fresh.generators
    used_values = [holder.value for holder in fresh.holders() if _is_used(holder, copy.state)]
    began = time.perf_counter()
    with files.noting_names(used_values):
        copy.warm_up(0)
    is_slow = time.perf_counter() - began > 2 * plan.seconds
    warm = copy.look_again()
    if is_slow and not warm.changed_since(fresh) and not files.has_seen_a_write:
        watched.moved = sorting.never_seen_to_move(warm, copy.state, seen=[])
        return watched

    watched.count = _read_first_round(copy, watched)
    again = [Read(group, SECOND_SEED) for group in range(1, watched.count)]
    with files.noting_names():
        watched.hashes.update(copy.reader.read(again))
    after_second = copy.snapshot()
    watched.third_round = dict(files.watching(copy.reader.read(again)))
    watched.rewritten_files = files.rewritten()
    after_third = copy.snapshot()
    watched.is_comparable = len(after_third.generators) <= len(warm.generators)
    for read, hashes in watched.third_round.items():
        watched.unrepeatable |= differing_fields(hashes, watched.hashes.get(read, {}))

    movement = sorting.Movement(
        at_all=[*warm.changed_since(fresh), *after_third.changed_since(warm)],
        on_repeats=after_third.advanced_since(after_second),
        shrinking=after_third.shrunk_since(after_second) + after_second.shrunk_since(warm),
    )
    watched.something_advances = bool(movement.on_repeats)
    if movement.at_all:
        _note_changes_between_groups(copy, again, movement)
    watched.moved = sorting.sort_changes(movement, after_third, copy.state, copy.reader.is_a_stream)
    if again and not watched.unrepeatable:
        for moved in [moved for moved in watched.moved if moved.may_feed_samples][:_MOST_COUNTERS]:
            holder = after_third.holder_of(moved.path)
            if holder is not None and type(holder.value) is int:
                watched.unrepeatable |= _changed_by_counting_on(copy, holder, again[0], watched)
    return watched


def watch_backwards(plan: Plan, worker: FakeWorker, start_worker: Callable[[], Any]) -> Watched:
    """Every other group gets the seed of the second round, so that a miss can be compared with a hit."""
    assert plan.count is not None
    copy = _Copy(plan, start_worker())
    copy.reader.generators = copy.snapshot().generators
    # A stream would have to read all the groups to reach the last.
    copy.warm_up(0 if copy.reader.is_a_stream else plan.count - 1)
    copy.look_again()
    reads = []
    for group in reversed(range(1, plan.count - 1)):
        reads.append(Read(group, FIRST_SEED if group % 2 else SECOND_SEED))
    return Watched(plan.count, dict(copy.reader.read(reads)))


def differing_fields(one: Hashes, other: Hashes) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def _is_used(holder: Holder, state: SampleState) -> bool:
    return holder.variable is not None or holder.name in state.names


def _read_first_round(copy: _Copy, watched: Watched) -> int:
    """Returns the number of groups that have been read, the warm-up's included."""
    plan = copy.plan
    available = STREAM_GROUPS if copy.reader.is_a_stream else len(plan.groups)
    reads = [Read(group, FIRST_SEED) for group in range(1, plan.count or available)]
    deadline = time.perf_counter() + plan.seconds
    count = 1
    for read, hashes in copy.reader.read(reads):
        watched.hashes[read] = hashes
        count += 1
        if plan.count is None and count >= _FEWEST_GROUPS and time.perf_counter() > deadline:
            break
    return count


def _note_changes_between_groups(copy: _Copy, reads: list[Read], movement: sorting.Movement) -> None:
    """Notes what differs from one group to the next, although both have been read before."""
    snapshots = [copy.snapshot() for _ in copy.reader.read(reads[:2])]
    if len(snapshots) < 2:
        return
    earlier, later = snapshots
    movement.between_groups = later.changed_since(earlier)
    for path in movement.between_groups:
        if path in later.things and later.things[path] is earlier.things.get(path):
            movement.overwritten.append(path)


def _changed_by_counting_on(copy: _Copy, counter: Holder, read: Read, watched: Watched) -> set[str]:
    """Sets a counter to values that it would reach later in the run, and returns the fields that change."""
    for count in _counts_while_time_lasts(2 * copy.plan.seconds):
        counter.assign(count)
        # It may be a position, which must not lie past the end.
        with contextlib.suppress(Exception):
            for _, hashes in copy.reader.read([read]):
                changed = differing_fields(hashes, watched.hashes[read])
                if changed:
                    return changed
    return set()


def _counts_while_time_lasts(seconds: float) -> Iterator[int]:
    """The largest comes first, since it is past every threshold."""
    deadline = time.perf_counter() + seconds
    for count in reversed(_LATER_COUNTS):
        yield count
        if time.perf_counter() > deadline:
            return


def _whole_numbers_in(groups: list[Any], is_batched: bool) -> list[int]:
    indices = []
    for group in groups:
        for index in group if is_batched else [group]:
            if isinstance(index, numbers.Integral):
                indices.append(int(index))
    return indices
