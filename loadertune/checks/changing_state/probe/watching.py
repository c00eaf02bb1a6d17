"""Runs in a fresh copy of the dataset: reads a few groups of samples, and sees what that changes.

    round      reads                                   what it shows
    -----      -----                                   -------------
    warm-up    one group                               which generators and files are made on first use
    first      the other groups, until time is up      what reading changes at all
    second     those groups, with another seed         what a cache's hits give
    third      the second round again                  what keeps changing, as a counter does

A second copy may then read the same groups backwards, so that other samples come before each group.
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
from loadertune.checks.changing_state.probe.sorting import ChangedValue
from loadertune.protocol.reading import FakeWorker
from loadertune.trial.inspecting.sample_state import SampleState

FIRST_SEED = 1
SECOND_SEED = 2
# Each of the two copies spends one group on its warm-up. A third group is one that both read afresh.
FEWEST_GROUPS = 3
# A counter is set to these values, which lie on both sides of the thresholds that code tends to use.
_LATER_COUNTS = (9, 10, 99, 100, 999, 1000, 9999, 10_000, 99_999, 100_000, 1_000_003, 123_456_789)
_MOST_COUNTERS = 4  # At most this many counters are set ahead.


@dataclass(frozen=True)
class Plan:
    """Says which groups of samples a copy of the dataset should read, and for how long."""

    collate_fn: Callable[[Any], Any]
    is_batched: bool
    groups: list[Any]  # This is empty for a stream.
    seconds: float  # The first round ends after this long.
    count: int | None = None  # If this is given, that many groups are read, however long they take.


@dataclass
class Watched:
    """What one copy of the dataset saw as it read: the samples' hashes, and the state that changed."""

    count: int = 0  # The number of groups that were read.
    hashes: dict[Read, Hashes] = field(default_factory=dict)  # These are from the first two rounds.
    third_round: dict[Read, Hashes] = field(default_factory=dict)
    # These fields got other values in the third round than in the second, or when a counter was set ahead.
    unrepeatable: set[str] = field(default_factory=set)
    something_advances: bool = False  # True if the third round changed any value, even one of a library's.
    changed_values: list[ChangedValue] = field(default_factory=list)
    # This maps each file that several reads wrote to the user's line that names it.
    rewritten_files: dict[str, str] = field(default_factory=dict)
    # False if a generator was made so late that some reads had it unseeded.
    is_comparable: bool = True


class _Copy:
    """This process's copy of the dataset, with the means to read from it and to snapshot its state."""

    def __init__(self, plan: Plan, dataset: Any) -> None:
        self.plan = plan
        self.reader = Reader(dataset, plan.collate_fn, plan.is_batched, plan.groups)
        self.state = SampleState(dataset, plan.collate_fn)
        self._dataset = dataset
        self._indices = _integer_indices_in(plan.groups, plan.is_batched)
        self._length: int | None = None
        if self._indices and hasattr(dataset, "__len__"):
            self._length = len(dataset)

    def snapshot(self) -> Snapshot:
        """Records the present value of everything in this copy of the dataset."""
        indices = self._indices if self._length else []
        return Snapshot(self.state, indices, self._length)

    def warm_up(self, group: int) -> None:
        """Reads one group and drops the result, so that the dataset makes what it makes on first use."""
        list(self.reader.read([Read(group, FIRST_SEED)]))

    def refresh_state(self) -> Snapshot:
        """Searches the dataset again, for transforms and generators made on first use. Returns a snapshot."""
        self.state = SampleState(self._dataset, self.plan.collate_fn)
        snapshot = self.snapshot()
        self.reader.generators = snapshot.generators
        return snapshot


def watch_forwards(plan: Plan, worker: FakeWorker, start_worker: Callable[[], Any]) -> Watched:
    """Loads a few groups of samples three times, and returns their hashes and the state that changed.

    The repeats tell a cache, which changes once, from a counter, which keeps changing. This runs in a process
    that pretends to be a worker. `start_worker` runs `worker_init_fn` and returns the dataset.
    """
    copy = _Copy(plan, start_worker())
    watched = Watched()
    files = FileWatcher()
    fresh = copy.snapshot()
    copy.reader.generators = fresh.generators
    used_values = [holder.value for holder in fresh.holders() if _is_used(holder, copy.state)]

    # The warm-up reads one group, so that the dataset makes what it makes on first use.
    began = time.perf_counter()
    with files.noting_names(used_values):
        copy.warm_up(0)
    is_slow = time.perf_counter() - began > 2 * plan.seconds
    warm = copy.refresh_state()
    if is_slow and not warm.changed_since(fresh) and not files.has_seen_a_write:
        # More rounds would take too long, and the first read gives no reason for them.
        watched.changed_values = sorting.changes_only_in_the_source(warm, copy.state, seen=[])
        return watched

    # The first round fills any cache. The second and third then make the same reads with the same seeds.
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

    # The snapshots between the rounds show which values change once, and which keep changing.
    paths = sorting.ChangedPaths(
        at_all=[*warm.changed_since(fresh), *after_third.changed_since(warm)],
        on_repeats=after_third.advanced_since(after_second),
        shrinking=after_third.shrunk_since(after_second) + after_second.shrunk_since(warm),
    )
    watched.something_advances = bool(paths.on_repeats)
    if paths.at_all:
        _note_changes_between_groups(copy, again, paths)
    watched.changed_values = sorting.describe_changes(paths, after_third, copy.state, copy.reader.is_a_stream)
    if again and not watched.unrepeatable:
        _try_later_counts(copy, after_third, again[0], watched)
    return watched


def _try_later_counts(copy: _Copy, snapshot: Snapshot, read: Read, watched: Watched) -> None:
    """Sets the dataset's integer counters to high values, to see whether samples change later in a run.

    The sample fields that change are added to `watched.unrepeatable`.
    """
    suspects = [value for value in watched.changed_values if value.may_feed_samples]
    for suspect in suspects[:_MOST_COUNTERS]:
        holder = snapshot.holder_of(suspect.path)
        if holder is not None and type(holder.value) is int:
            watched.unrepeatable |= _fields_changed_by_later_counts(copy, holder, read, watched)


def watch_backwards(plan: Plan, worker: FakeWorker, start_worker: Callable[[], Any]) -> Watched:
    """Loads the groups of samples in reverse order, in a fresh copy of the dataset, and returns their hashes.

    A hash that differs from that of `watch_forwards` may show that a sample depends on earlier ones. Every
    other group gets the seed of its second read there, so that a cache miss here is compared with a cache
    hit.
    """
    assert plan.count is not None
    copy = _Copy(plan, start_worker())
    copy.reader.generators = copy.snapshot().generators
    if copy.reader.is_a_stream:
        copy.warm_up(0)  # A stream would have to read all the groups to reach the last.
    else:
        copy.warm_up(plan.count - 1)
    copy.refresh_state()
    reads = []
    for group in reversed(range(1, plan.count - 1)):
        seed = FIRST_SEED if group % 2 else SECOND_SEED
        reads.append(Read(group, seed))
    hashes = dict(copy.reader.read(reads))
    return Watched(plan.count, hashes)


def differing_fields(one: Hashes, other: Hashes) -> set[str]:
    """Returns the names of the fields whose hashes differ between two reads, or that only one read has."""
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def _is_used(holder: Holder, state: SampleState) -> bool:
    """Returns True if the code that loads samples refers to this attribute or variable."""
    return holder.variable is not None or holder.name in state.names


def _read_first_round(copy: _Copy, watched: Watched) -> int:
    """Loads each group of samples once until time is up, and stores the hashes in `watched.hashes`.

    Returns the number of groups, including group 0, which was loaded earlier as a warm-up.
    """
    plan = copy.plan
    available = STREAM_GROUPS if copy.reader.is_a_stream else len(plan.groups)
    reads = [Read(group, FIRST_SEED) for group in range(1, plan.count or available)]
    deadline = time.perf_counter() + plan.seconds
    count = 1
    for read, hashes in copy.reader.read(reads):
        watched.hashes[read] = hashes
        count += 1
        if plan.count is None and count >= FEWEST_GROUPS and time.perf_counter() > deadline:
            break
    return count


def _note_changes_between_groups(copy: _Copy, reads: list[Read], paths: sorting.ChangedPaths) -> None:
    """Loads two groups of samples again, and adds to `paths` the attributes that change between the two.

    This tells a value that changes with each sample from one that changes once in a pass.
    """
    snapshots = [copy.snapshot() for _ in copy.reader.read(reads[:2])]
    if len(snapshots) < 2:
        return
    earlier, later = snapshots
    paths.between_groups = later.changed_since(earlier)
    for path in paths.between_groups:
        if path in later.things and later.things[path] is earlier.things.get(path):
            paths.overwritten.append(path)


def _fields_changed_by_later_counts(copy: _Copy, counter: Holder, read: Read, watched: Watched) -> set[str]:
    """Sets a counter to values that it would reach later in the run, and returns the fields that change."""
    for count in _counts_while_time_lasts(2 * copy.plan.seconds):
        counter.assign(count)
        # The counter may be a position in a list, and reading then fails if it lies past the end.
        with contextlib.suppress(Exception):
            for _, hashes in copy.reader.read([read]):
                changed = differing_fields(hashes, watched.hashes[read])
                if changed:
                    return changed
    return set()


def _counts_while_time_lasts(seconds: float) -> Iterator[int]:
    """Yields values to set a counter to, until `seconds` have passed.

    The largest comes first, since it is past every threshold.
    """
    deadline = time.perf_counter() + seconds
    for count in reversed(_LATER_COUNTS):
        yield count
        if time.perf_counter() > deadline:
            return


def _integer_indices_in(groups: list[Any], is_batched: bool) -> list[int]:
    """Returns the indices in these groups that are integers, since a sampler may give keys of any type."""
    indices = []
    for group in groups:
        group_indices = group if is_batched else [group]
        for index in group_indices:
            if isinstance(index, numbers.Integral):
                indices.append(int(index))
    return indices
