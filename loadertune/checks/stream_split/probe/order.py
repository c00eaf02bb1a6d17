"""Shows that the workers take distinct shares of one common order.

The usual fault is that each worker shuffles with a seed of its own, and then takes its share of that order.
If nothing shuffles, or if other seeds for the global generators leave each share as it is, the order is
common. A generator of the stream's own cannot be reseeded from outside, so then one of two proofs is needed:

- A worker with another id and seed, among twice as many, gets a part of the same share.
- So many workers are compared that two would have taken the same file, had each shuffled in its own way.
"""

import logging
import math
from dataclasses import replace

from loadertune.checks.stream_split.probe import comparing
from loadertune.checks.stream_split.probe.comparing import WHOLE, Marks
from loadertune.checks.stream_split.probe.shares import Extent, Share
from loadertune.checks.stream_split.probe.small_shares import HANDFUL, LONG_READ, SmallShares, children_of
from loadertune.protocol.reading import FakeWorker
from loadertune.protocol.split import Split

logger = logging.getLogger(__name__)

_RESEEDED_READS = 7  # This many shares are read again with other seeds.
# A *collision* is two workers that take the same file. With up to this many files, looking for one is cheaper
# and surer than the other proof.
_FEW_FILES = 256
# So many workers are compared that this many collisions would be expected if each had an order of its own.
# The chance of then seeing none is 1 in 400.
_EXPECTED_COLLISIONS = 6
_MOST_FILES_A_SHARE = 8  # Each worker count that was tried is at most this many times the next.
_SAMPLES_OF_EACH_OF_MANY = 150
_COMPARED_AT_ONCE = 48  # The search for a collision ends early if so many workers show one.

_VERIFIED = Split()
_ORDER_UNVERIFIED = Split(
    doubt="the stream shuffles, and it could not be shown that all workers agree on the order. Shuffle with"
    " the same seed in every worker, such as `info.seed - info.id`, and yield each row's id"
)
_NO_SPLIT = Split(
    doubt="the stream shows no split that follows the number of workers, so they may repeat or lose rows."
    " Take every `info.num_workers`-th row from `info.id` on, with `info = get_worker_info()`"
)
_TOO_SLOW = Split(doubt="some workers gave no samples in time, so their shares could not be compared")


class OrderTest:
    """Tests that a stream's workers get distinct rows, which they all take from the same order.

    The rows that one worker gets are its *share*. Shares overlap if each worker shuffles in its own way
    first.
    """

    def __init__(self, small: SmallShares) -> None:
        self._small = small
        self._runner = small.runner
        self._extent = small.extent
        # These are two reads of the first share, with the same seeds. They show what agreement looks like.
        self._twins: tuple[Marks, Marks] = ({}, {})
        self._keeps_its_beginning = True  # False if two reads of one share begin with other rows.

    def run(self) -> Split:
        """Runs the test. Returns an empty `Split` if all is well, or one with a fault or a doubt."""
        small = self._small
        exact_twin, *reseeded = self._read_again()
        if any(share.is_empty for share in (exact_twin, *reseeded)):
            return _ORDER_UNVERIFIED
        if any(share.size < 2 for share in (exact_twin, *reseeded)):
            return _TOO_SLOW
        self._learn_from_twins(exact_twin, reseeded[0])

        depends_on_the_seed = self._rows_depend_on_the_seed(reseeded)
        reorders = any(share.reorders for share in small.shares)
        collisions = self._judge_collisions([small.shares], shuffles=reorders or depends_on_the_seed)
        if collisions != _VERIFIED:
            return collisions
        if small.shows_no_end:
            if self._more_workers_get_the_same_rows():
                return _VERIFIED
            return _NO_SPLIT

        has_own_shuffle = reorders and any(share.seeds_its_own for share in small.shares)
        if not depends_on_the_seed and not has_own_shuffle:
            return _VERIFIED
        is_reordered_by_the_seed = depends_on_the_seed and reorders
        return self._judge_a_shuffled_stream(reseeded, is_reordered_by_the_seed)

    def _judge_a_shuffled_stream(self, reseeded: list[Share], is_reordered_by_the_seed: bool) -> Split:
        """Tries to prove that all workers of a stream that shuffles use the same order.

        The first few workers had no rows in common, but that may have been luck. So this checks that twice as
        many workers get the same rows, or else that no two of very many workers take the same file.

        `reseeded` are those workers' samples under other global seeds. `is_reordered_by_the_seed` is True if
        those seeds gave a worker other rows, and the stream's code names a function such as `shuffle`.
        """
        small = self._small
        if not self._twins[0][WHOLE]:
            return _ORDER_UNVERIFIED  # Every field is noise, so no row can be recognised.

        has_few_files = small.is_dealt_by_file and small.served <= _FEW_FILES
        if not has_few_files and self._more_workers_get_the_same_rows():
            return _VERIFIED
        # If another seed changes which rows a whole share has, the shuffle comes before the split.
        were_read_whole = small.were_read_whole and all(share.has_ended for share in reseeded)
        if is_reordered_by_the_seed and were_read_whole:
            return Split(has_own_orders=True)
        if small.is_dealt_by_file:
            return self._try_for_a_collision()
        return _ORDER_UNVERIFIED

    def _read_again(self) -> list[Share]:
        """Reads the first worker's samples again with the same seeds, and then several workers' with others.

        The first result shows which fields are noise. The rest show whether a worker's rows depend on its
        seed.
        """
        shares = self._small.shares
        workers = [shares[0].worker]
        for seed in range(1, _RESEEDED_READS + 1):
            original = shares[(seed - 1) % len(shares)]
            workers.append(replace(original.worker, other_seed=seed))
        return self._runner.read(workers, self._extent)

    def _learn_from_twins(self, exact_twin: Share, reseeded_twin: Share) -> None:
        """Compares repeated reads of the first worker's samples, to learn how well the same rows agree.

        `exact_twin` was read with the same seeds as the original, and `reseeded_twin` with other seeds. This
        records which fields are pure noise, whether reads must be longer, and whether a worker always begins
        with the same rows.
        """
        small = self._small
        first = small.shares[0]
        noisy_fields = comparing.noisy_fields(first, exact_twin)
        if noisy_fields and not first.has_ended:
            # Two reads through a large shuffle buffer have rows in common only if they are long.
            (longer,) = self._runner.read([first.worker], LONG_READ)
            (longer_twin,) = self._runner.read([first.worker], LONG_READ)
            if comparing.noisy_fields(longer, longer_twin) < noisy_fields:
                self._extent = LONG_READ
                first = longer
                exact_twin = longer_twin
        small.noisy_fields = comparing.noisy_fields(first, exact_twin)
        self._twins = (small.marks(first), small.marks(exact_twin))

        beginnings = [self._first_rows_of(share, HANDFUL) for share in (first, exact_twin, reseeded_twin)]
        self._keeps_its_beginning = all(beginning == beginnings[0] for beginning in beginnings)

    def _rows_depend_on_the_seed(self, reseeded: list[Share]) -> bool:
        """Returns True if other seeds for the global generators give a worker other rows."""
        if self._extent is LONG_READ:
            return False  # These short reads prove nothing. The stream has a generator of its own anyway.
        originals = {share.worker.id: self._small.marks(share) for share in self._small.shares}
        for share in reseeded:
            marks = self._small.marks(share)
            if marks[WHOLE] and not comparing.hold_the_same_rows(originals[share.worker.id], marks):
                return True
        return False

    def _judge_collisions(self, epochs: list[list[Share]], shuffles: bool) -> Split:
        """Looks for two workers that got the same rows, and returns the fault or the doubt that follows.

        `epochs` has each worker's samples in each epoch. If the stream `shuffles`, common rows mean that each
        worker has its own order. Otherwise they mean that the workers' parts overlap.
        """
        marks_by_epoch = []
        all_marks = []
        for shares in epochs:
            marks = [self._small.marks(share) for share in shares]
            marks_by_epoch.append(marks)
            all_marks += marks
        kinds = comparing.telling_kinds(all_marks)
        if not kinds and self._are_all_the_same():
            return _NO_SPLIT
        if not kinds:
            return Split(overlaps=self._are_shifted(marks_by_epoch[0]))

        outcome = _VERIFIED
        for marks in marks_by_epoch:
            for one, other in comparing.pairs_that_meet(marks, kinds):
                colliding = comparing.colliding_kinds(one, other, kinds, self._twins)
                collide_in_all = colliding == kinds
                if collide_in_all and comparing.identifies_rows(one, WHOLE):
                    return Split(has_own_orders=shuffles, overlaps=not shuffles)
                have_common_rows = any(comparing.identifies_rows(one, kind) for kind in colliding)
                if shuffles and (collide_in_all or have_common_rows):
                    outcome = _ORDER_UNVERIFIED
        return outcome

    def _are_all_the_same(self) -> bool:
        """Returns True if all workers begin with the same rows, and those rows differ from one another."""
        first, *others = self._small.shares
        has_distinct_rows = len(self._small.marks(first)[WHOLE]) == len(first.samples) > 1
        length = min(len(share.samples) for share in self._small.shares)
        beginning = self._first_rows_of(first, length)
        for other in others:
            if self._first_rows_of(other, length) != beginning:
                return False
        return has_distinct_rows

    def _first_rows_of(self, share: Share, length: int) -> set[int]:
        """Returns the hashes of the first `length` samples that one worker got."""
        beginning = replace(share, samples=share.samples[:length])
        return self._small.marks(beginning)[WHOLE]

    def _are_shifted(self, marks: list[Marks]) -> bool:
        """Returns True if the second worker gives the first worker's sequence of rows, but starts later."""
        one, other, *_ = self._small.shares
        has_distinct_rows = len(marks[0][WHOLE]) == len(one.samples) >= HANDFUL
        if not has_distinct_rows or other.samples[0] not in one.samples[1:]:
            return False
        start = one.samples.index(other.samples[0])
        rest = one.samples[start:]
        common_length = min(len(rest), len(other.samples))
        return common_length >= HANDFUL and rest[:common_length] == other.samples[:common_length]

    def _more_workers_get_the_same_rows(self) -> bool:
        """Returns True if two workers' rows go to workers with other ids when `num_workers` is doubled.

        Those workers have other seeds too, so they could get the same rows only if all workers use one order.
        """
        small = self._small
        extent = LONG_READ  # A share of two files must be read into its second.
        if not small.were_read_whole:
            extent = Extent(2 * self._extent.samples, 2 * self._extent.seconds)
        count = small.count_to_double
        other_id = 2 if count > 3 else 0
        workers = [FakeWorker(1, count), FakeWorker(other_id, count)]
        one, other = self._runner.read(workers, extent)

        for parent, sibling in ((one, other), (other, one)):
            workers = [child for child in children_of(parent.worker) if child.id != parent.worker.id]
            children = map(small.marks, self._runner.read(workers, extent))
            parents_marks = small.marks(parent)
            siblings_marks = small.marks(sibling)
            if not any(comparing.lies_within(child, parents_marks, siblings_marks) for child in children):
                return False
        return True

    def _try_for_a_collision(self) -> Split:
        """Simulates so many workers that two would take the same file, if each had an order of its own.

        As in the birthday problem, the number of pairs that is needed grows with the number of files. If one
        epoch has too few workers for that, several epochs are read.
        """
        small = self._small
        files = small.served
        if small.served == small.count:
            files *= _MOST_FILES_A_SHARE
        pairs_needed = _EXPECTED_COLLISIONS * files
        workers = min(small.served, math.ceil(math.sqrt(2 * pairs_needed)) + 1)
        epochs_needed = math.ceil(pairs_needed / max(1, math.comb(workers, 2)))
        logger.debug("Comparing %d fake workers in each of %d epochs.", workers, epochs_needed)

        extent = self._extent
        if self._keeps_its_beginning and not small.were_read_whole:
            extent = replace(extent, samples=_SAMPLES_OF_EACH_OF_MANY)
        epochs: list[list[Share]] = []
        outcome = _VERIFIED
        for epoch in range(epochs_needed):
            epochs.append([])
            for first in range(0, workers, _COMPARED_AT_ONCE):
                numbers = range(first, min(workers, first + _COMPARED_AT_ONCE))
                some_workers = [FakeWorker(number, small.count, epoch) for number in numbers]
                shares = self._runner.read(some_workers, extent)
                if any(share.size == 0 and not share.has_ended for share in shares):
                    return _TOO_SLOW
                epochs[-1] += shares
                outcome = self._judge_collisions(epochs, shuffles=True)
                if outcome.has_own_orders:
                    return outcome

        first_epochs_marks = [small.marks(share) for share in epochs[0]]
        if not comparing.telling_kinds(first_epochs_marks):
            # Nothing tells the shares apart, so the lack of a collision proves nothing.
            return _ORDER_UNVERIFIED
        return outcome
