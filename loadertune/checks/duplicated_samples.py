"""Detects a stream of which several workers give the same samples."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.randomness import IMPROBABLE, copied_generators
from loadertune.checks.comparing.streams import StreamComparison, agree, column, fields_in, in_step, rows_of
from loadertune.findings.data import DUPLICATED_SAMPLES, SHUFFLE_ALIKE
from loadertune.protocol.reading import Sample
from loadertune.results import Ban, Finding

# Values overlap between workers if chance would explain that less than about once in 200 times.
_IMPROBABLE_OVERLAP = 0.6 * IMPROBABLE

_NOT_SHARDED = (
    f"`__iter__` does not give each worker a share of its own. {SHUFFLE_ALIKE}, then take"
    " every `info.num_workers`-th item from `info.id` on."
)
_OWN_ORDER = f"Each takes a share, but of an order of its own. {SHUFFLE_ALIKE}."
_SOME_EXTRA = (
    "None is missing, so the shares overlap, or each worker drops only the repeats within its own share."
    " Check where each share ends, and drop repeats before the split."
)


class DuplicatedSamples(Check):
    """Detects an IterableDataset whose workers give the same samples, since it does not split itself."""

    kind = DUPLICATED_SAMPLES

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding that rules out 2 or more workers, if the workers' samples repeat each other."""
        if comparison.workers < 2:
            return
        if comparison.is_counted:
            seen = _repeats_in_a_whole_epoch(comparison)
        else:
            seen = _repeats_in_the_beginnings(comparison)
        if seen is None and _rows_overlap(comparison):
            seen = f"{comparison.workers} workers give many of the same rows, in different batches."
        if seen is not None:
            yield self.problem(f"{seen} {_cause_of_repeats(comparison)}", Ban(min_workers=2))


def _cause_of_repeats(comparison: StreamComparison) -> str:
    """Returns the sentences that name the likely cause of the duplicates, and the fix."""
    counts = comparison.counts
    if counts is not None and comparison.first.complete:
        is_none_missing = counts.wanted <= counts.got
        is_less_than_twice = counts.got.total() < 2 * counts.wanted.total()
        if is_none_missing and is_less_than_twice:
            return _SOME_EXTRA
    if comparison.is_sharded:
        return _OWN_ORDER
    return _NOT_SHARDED


def _repeats_in_a_whole_epoch(comparison: StreamComparison) -> str | None:
    """Returns a sentence on the samples that workers duplicate in a stream's epoch, or None if none are.

    This is for a stream that was read to its end without workers, so that each sample's count is known.
    """
    counts = comparison.counts
    if counts is None or not comparison.stable or counts.has_unknown_samples:
        return None
    if not any(counts.got[sample] > times for sample, times in counts.wanted.items()):
        return None
    got = counts.got.total()
    wanted = counts.wanted.total()
    if len(counts.wanted) < 2 and got <= wanted:
        return None
    if got == wanted or (not comparison.first.complete and got < wanted):
        return f"{comparison.workers} workers gave some samples more often than in-process loading does."
    return counts.sentence


def _repeats_in_the_beginnings(comparison: StreamComparison) -> str | None:
    """Returns a sentence on the duplicates among the workers' first samples, or None if none show.

    This is for a stream that is too long to read to its end.
    """
    all_the_same = f"{comparison.workers} workers each gave the same samples."
    many_the_same = f"{comparison.workers} workers give many of the same samples."
    if comparison.reading.endless:
        # Nothing is lost if workers draw from an endless stream independently.
        if not copied_generators(comparison.reading) and _workers_give_one_sequence(comparison):
            return all_the_same
    elif comparison.is_sharded:
        # Fake workers test the split of a sharded stream. If that test was inconclusive, the real workers'
        # samples may still show repeats.
        split = comparison.evidence.split
        is_in_doubt = split is not None and bool(split.doubt)
        if is_in_doubt and _workers_give_one_sequence(comparison):
            return all_the_same
        if is_in_doubt and _real_shares_overlap(comparison):
            return many_the_same
    elif _workers_give_one_sequence(comparison):
        return all_the_same
    elif _beginnings_overlap(comparison):
        return many_the_same
    return None


def _hashed_fields(comparison: StreamComparison) -> list[str]:
    """Returns the names of the samples' fields, except those that could not be hashed."""
    return [field for field in fields_in(comparison.first) if field not in comparison.reading.opaque]


def _random_fields(comparison: StreamComparison) -> set[str]:
    """Returns the fields that change between epochs even without workers, as far as that is known."""
    if comparison.reference is None:
        return set()
    return set(_hashed_fields(comparison)) - set(comparison.stable)


def _workers_give_one_sequence(comparison: StreamComparison) -> bool:
    """Returns True if workers 0 and 1 give the same samples in the same order, random fields aside."""
    one = comparison.first.of(0)
    other = comparison.first.of(1)
    fields = _hashed_fields(comparison)
    random_fields = _random_fields(comparison)
    telling = [field for field in fields if field not in random_fields]
    if not telling:
        telling = fields
    if not other or not all(agree(one, other, field) for field in telling):
        return False
    return any(in_step(one, other, field) for field in telling)


def _beginnings_overlap(comparison: StreamComparison) -> bool:
    """Returns True if the first samples of different workers are largely the same, in any order.

    Only fields that never repeat within a worker are compared. The samples count as the same if a random
    field overlaps, or if every field that is not random does.
    """
    first = comparison.first
    shares = [first.of(worker) for worker in first.workers]
    if comparison.one_of_many:
        shares.append(comparison.one_of_many.samples)
    unique = unique_fields([first.of(0)], _hashed_fields(comparison))
    overlapping = {field for field in unique if overlap(shares, field)}
    if not overlapping:
        return False
    random_fields = _random_fields(comparison)
    if random_fields & overlapping:
        return True
    identifying_fields = set(unique) - random_fields
    return identifying_fields <= overlapping


def _real_shares_overlap(comparison: StreamComparison) -> bool:
    """Returns True if workers 0 and 1 have many values in common, in a field that identifies samples.

    This looks at the DataLoader's real workers, for when simulated workers could not show how the stream is
    split.
    """
    one = comparison.first.of(0)
    other = comparison.first.of(1)
    for field in unique_fields([one, other], _hashed_fields(comparison)):
        # A field that has the same sequence in every worker only numbers the samples within a share.
        if overlap([one, other], field) and not agree(one, other, field):
            return True
    return False


def _rows_overlap(comparison: StreamComparison) -> bool:
    """Returns True if a stream that yields whole batches puts the same rows into two workers' batches.

    Neighbouring windows of one sequence overlap too, so this counts only where the stream shows no split.
    """
    if comparison.counts:
        is_unsplit = comparison.counts.is_too_many
    else:
        is_unsplit = comparison.one_of_many is not None and len(comparison.one_of_many.samples) > 1
    first = comparison.first
    if not is_unsplit or comparison.reading.endless or not first.samples:
        return False
    for field in first.samples[0].rows:
        rows_by_worker = [rows_of(first.of(0), field), rows_of(first.of(1), field)]
        if overlap(rows_by_worker, field):
            return True
    return False


def overlap(shares: list[list[Sample]], field: str) -> bool:
    """Returns True if workers have more values of this field in common than chance would explain.

    `shares` has each worker's samples. The result is False if any value repeats within one worker, since
    samples that are naturally equal would repeat both within and across workers.
    """
    counts = [Counter(column(share, field)) for share in shares]
    equal_within = sum(_equal_pairs(count) for count in counts)
    equal_across = _equal_pairs(sum(counts, Counter())) - equal_within
    pairs_within = sum(math.comb(len(share), 2) for share in shares)
    pairs_across = sum(len(one) * len(other) for one, other in itertools.combinations(shares, 2))
    if equal_within or not pairs_within or not pairs_across:
        return False
    # This is the chance that a naturally equal pair happens to lie across two workers.
    chance_across = pairs_across / (pairs_within + pairs_across)
    return -equal_across * math.log(chance_across) > _IMPROBABLE_OVERLAP


def _equal_pairs(count: Counter[int | None]) -> int:
    """Returns the number of pairs of equal values, given how often each value occurs."""
    return sum(math.comb(times, 2) for times in count.values())


def unique_fields(shares: list[list[Sample]], fields: list[str]) -> list[str]:
    """Returns the fields that never repeat within one worker's samples, and so could identify a sample."""
    unique = []
    for field in fields:
        if all(len(set(column(share, field))) == len(share) for share in shares):
            unique.append(field)
    return unique
