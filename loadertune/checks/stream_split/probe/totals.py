"""Shows that the workers' shares of a stream add up to one epoch, with no rows lost and none added."""

from dataclasses import replace

from loadertune.checks.stream_split.probe import comparing
from loadertune.checks.stream_split.probe.comparing import WHOLE
from loadertune.checks.stream_split.probe.limits import Bound
from loadertune.checks.stream_split.probe.shares import Extent, Share
from loadertune.checks.stream_split.probe.small_shares import (
    A_MILLION,
    HANDFUL,
    LONG_READ,
    SmallShares,
    children_of,
)
from loadertune.protocol.reading import FakeWorker
from loadertune.protocol.split import Habit, Limit, OwnTally, Split

_ONE_SAMPLE = Extent(samples=1, seconds=0.0)
_LEAST_KEPT = 0.6  # A second split leaves half of the rows each time that the workers are doubled.
_FEW_ROWS = 24  # At most this many rows of a long share are looked for in other shares.
_NO_LIMIT = 10**9  # A limit that is this high only stands for "unlimited".
_WELL_OVER = 1.5  # The stream's length is only estimated, so it must exceed a limit by this ratio.


def second_split_of(small: SmallShares) -> Split:
    """Tests whether a stream splits itself between workers twice, and so loses rows.

    This is suspected if several places call `get_worker_info()`. Twice as many workers must then still get
    all the rows that one worker got. The result holds a fault or a doubt, and is empty if all is well.
    """
    places: set[str] = set()
    for share in small.shares:
        places |= share.asking_places
    # Two of a million workers would not both get a handful of samples from a share of a share.
    if len(places) < 2 or small.count == A_MILLION:
        return Split()

    count = small.count_to_double
    workers = [FakeWorker(1, count), FakeWorker(0, count), *children_of(FakeWorker(1, count))]
    parent, sibling, *children = small.runner.read(workers, LONG_READ)
    if all(share.has_ended for share in (parent, *children)):
        sizes = [child.size for child in children]
        kept_by_stride = sum(sizes[:2])
        kept_by_range = sum(sizes[2:])
        kept = max(kept_by_stride, kept_by_range)
        if kept < _LEAST_KEPT * parent.size:
            return Split(split_twice_at=tuple(sorted(places)))
        return Split()

    childrens_marks = [small.marks(child) for child in children]
    is_covered = comparing.covers(childrens_marks, small.marks(parent), small.marks(sibling))
    if is_covered or small.is_dealt_by_file:
        return Split()
    askers = " and ".join(sorted(places))
    return Split(doubt=f"{askers} may each take a share of the stream, and a second split would lose rows")


def loses_rows_when_doubled(small: SmallShares) -> bool:
    """Returns True if the first worker's rows are not all there once there are twice as many workers.

    That is so if one place in the code splits both the files and their rows, or if each worker stops early.
    """
    if small.count == A_MILLION or small.is_dealt_by_file:
        return False
    count = max(2, small.count_to_double // 2)
    extent = Extent(small.extent.samples, 2 * small.extent.seconds)
    parent, sibling = small.runner.read([FakeWorker(0, count), FakeWorker(1, count)], extent)
    if not parent.has_ended:
        parent = replace(parent, samples=parent.samples[:_FEW_ROWS], size=min(parent.size, _FEW_ROWS))
    if parent.size < HANDFUL:
        return False
    first, by_stride, _, by_range = children_of(parent.worker)
    longer = Extent(extent.samples, 2 * extent.seconds)
    children = small.runner.read([first, by_stride, by_range], longer)

    if all(share.has_ended for share in (parent, *children)):
        first_size, *other_sizes = (child.size for child in children)
        if first_size + max(other_sizes) < _LEAST_KEPT * parent.size:
            return True
    # Other workers would shuffle or pack the same rows in another way, so their samples cannot be matched.
    is_rearranged = parent.runs or any(share.reorders or share.seeds_its_own for share in small.shares)
    have_read_enough = all(child.has_ended or child.size >= parent.size for child in children)
    if is_rearranged or not have_read_enough:
        return False
    # One field would not do, since a row's number in its file comes again in every file.
    parents_marks = {WHOLE: small.marks(parent)[WHOLE]}
    siblings_marks = small.marks(sibling)
    if not comparing.kinds_that_identify_rows(parents_marks, siblings_marks):
        return False
    childrens_marks = [small.marks(child) for child in children]
    return not comparing.covers(childrens_marks, parents_marks, siblings_marks)


def rounded_units_of(small: SmallShares) -> int | None:
    """Returns the stream's number of files or rows, if each worker gets that number // num_workers of them.

    Such a stream loses the remainder. The sign of it is that no worker gets anything once there are more
    workers than files or rows. For any other stream, this returns None.
    """
    if not all(share.is_empty for share in small.among_a_million):
        return None
    (last,) = small.runner.read([FakeWorker(A_MILLION - 1, A_MILLION)], _ONE_SAMPLE)
    if not last.is_empty:
        return None  # The last worker takes the rest.
    units = small.runner.count_rounded_units()
    if not units:
        return None

    # A split by a hash, or one that packs rows, has no count at which all shares turn empty at once.
    workers = []
    for number in range(min(units, HANDFUL)):
        workers += [FakeWorker(number, units), FakeWorker(number, units + 1)]
    for share in small.runner.read(workers, _ONE_SAMPLE):
        should_be_empty = share.worker.num_workers > units
        if share.is_empty != should_be_empty:
            return None
    return units


def limit_of(small: SmallShares, is_endless: bool) -> Limit | None:
    """Returns a limit, such as `max_samples`, that each worker applies in full to its own rows, or None.

    Such a limit makes the epoch grow with the number of workers.
    """
    first = small.shares[0]
    if not first.first_bounds:
        return None
    others = _other_shares(small)
    for name, bound in first.first_bounds.items():
        # A limit that comes before the split has also counted the rows that a later worker skipped.
        is_the_same_for_all = all(other.first_bounds.get(name) == bound for other in others)
        later = first.last_bounds.get(name)
        if not is_the_same_for_all or later is None or not _is_a_fixed_limit(bound, later):
            continue
        counts_samples = later.counter - bound.counter == first.size_at_last_bounds - 1
        if not counts_samples and not bound.is_a_slice:
            continue
        if is_endless or _surely_has_more_than(bound.limit, counts_samples, small):
            return Limit(bound.limit, bound.place, is_reached=True)
        if _may_have_more_than(bound.limit, counts_samples, small):
            return Limit(bound.limit, bound.place, is_reached=False)
    return None


def own_tally_of(small: SmallShares) -> OwnTally | None:
    """Returns a row counter or a set of seen rows that covers only the worker's own rows, or None.

    A stream that acts on such a variable gives other data with another number of workers.
    """
    first = small.shares[0]
    if not first.first_tallies:
        return None
    others = _other_shares(small)
    for name, tally in first.first_tallies.items():
        # A tally that comes before the split also holds the rows that a later worker skipped.
        is_the_same_for_all = all(other.first_tallies.get(name) == tally for other in others)
        later = first.last_tallies.get(name)
        if not is_the_same_for_all or later is None:
            continue
        growth_per_sample = (later.amount - tally.amount) / (first.size_at_last_bounds - 1)
        if tally.description.habit is Habit.SKIPS:
            # A slice that has taken more rows than the first sample needed has skipped some.
            if tally.amount > max(1, growth_per_sample):
                return tally.description
        elif growth_per_sample != 0:
            return tally.description
    return None


def _other_shares(small: SmallShares) -> list[Share]:
    """Returns the first samples of another worker, and those of worker 0 at another worker count.

    A counter that has the same value in these as in worker 0 counts only the worker's own rows.
    """
    another_count = 3 if small.count == 2 else 2
    return [small.shares[-1], *small.runner.read([FakeWorker(0, another_count)], _ONE_SAMPLE)]


def _is_a_fixed_limit(first: Bound, later: Bound) -> bool:
    """Returns True if a loop's limit is the same at two moments, and its counter has yet to reach it."""
    return first.limit == later.limit and first.counter < first.limit < _NO_LIMIT


def _surely_has_more_than(limit: int, counts_samples: bool, small: SmallShares) -> bool:
    """Returns True if the whole stream certainly exceeds `limit`.

    The limit is on samples if `counts_samples` is True, and on files otherwise.
    """
    if counts_samples:
        return _fewest_samples(small) > _WELL_OVER * limit
    return small.served > limit


def _may_have_more_than(limit: int, counts_samples: bool, small: SmallShares) -> bool:
    """Returns True if the whole stream might have more samples than `limit`.

    A limit on files is never in doubt, since the files have been counted.
    """
    is_known_to_be_shorter = small.were_read_whole and _fewest_samples(small) <= limit
    return counts_samples and not is_known_to_be_shorter


def _fewest_samples(small: SmallShares) -> float:
    """Returns a low estimate of the stream's length, from the few workers that were simulated.

    It is the mean number of samples that they read, times the number of workers that get any.
    """
    mean_size = sum(share.size for share in small.shares) / len(small.shares)
    return mean_size * small.served
