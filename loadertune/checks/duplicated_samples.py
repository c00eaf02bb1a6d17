"""Several workers each give the same samples of a stream."""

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
    kind = DUPLICATED_SAMPLES

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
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
    counts = comparison.counts
    if counts is not None and comparison.first.complete:
        is_none_missing = counts.wanted <= counts.got
        is_less_than_twice = counts.got.total() < 2 * counts.wanted.total()
        if is_none_missing and is_less_than_twice:
            return _SOME_EXTRA
    return _OWN_ORDER if comparison.is_sharded else _NOT_SHARDED


def _repeats_in_a_whole_epoch(comparison: StreamComparison) -> str | None:
    """Returns a sentence on the repeats in a stream whose epoch was counted, or None if it has none."""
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
    """Returns a sentence on the repeats in a stream that is too long to count, or None if none show."""
    all_the_same = f"{comparison.workers} workers each gave the same samples."
    many_the_same = f"{comparison.workers} workers give many of the same samples."
    if comparison.reading.endless:
        # Nothing is lost if workers draw from an endless stream independently.
        if not copied_generators(comparison.reading) and _workers_are_in_step(comparison):
            return all_the_same
    elif comparison.is_sharded:
        # Fake workers test this kind. Where they were left in doubt, the real ones may settle it.
        split = comparison.evidence.split
        is_in_doubt = split is not None and bool(split.doubt)
        if is_in_doubt and _workers_are_in_step(comparison):
            return all_the_same
        if is_in_doubt and _real_shares_overlap(comparison):
            return many_the_same
    elif _workers_are_in_step(comparison):
        return all_the_same
    elif _beginnings_overlap(comparison):
        return many_the_same
    return None


def _hashed_fields(comparison: StreamComparison) -> list[str]:
    return [field for field in fields_in(comparison.first) if field not in comparison.reading.opaque]


def _random_fields(comparison: StreamComparison) -> set[str]:
    if comparison.reference is None:
        return set()
    return set(_hashed_fields(comparison)) - set(comparison.stable)


def _workers_are_in_step(comparison: StreamComparison) -> bool:
    one = comparison.first.of(0)
    other = comparison.first.of(1)
    fields = _hashed_fields(comparison)
    random_fields = _random_fields(comparison)
    telling = [field for field in fields if field not in random_fields] or fields
    if not other or not all(agree(one, other, field) for field in telling):
        return False
    return any(in_step(one, other, field) for field in telling)


def _beginnings_overlap(comparison: StreamComparison) -> bool:
    """A field that the workers do not share makes their samples different ones, unless it is random."""
    first = comparison.first
    shares = [first.of(worker) for worker in first.workers]
    if comparison.one_of_many:
        shares.append(comparison.one_of_many.samples)
    unique = unique_fields([first.of(0)], _hashed_fields(comparison))
    overlapping = {field for field in unique if overlap(shares, field)}
    if not overlapping:
        return False
    random_fields = _random_fields(comparison)
    return bool(random_fields & overlapping) or set(unique) - random_fields <= overlapping


def _real_shares_overlap(comparison: StreamComparison) -> bool:
    one = comparison.first.of(0)
    other = comparison.first.of(1)
    for field in unique_fields([one, other], _hashed_fields(comparison)):
        # A field that is the same in every worker, in the same order, is only a place in the share.
        if overlap([one, other], field) and not agree(one, other, field):
            return True
    return False


def _rows_overlap(comparison: StreamComparison) -> bool:
    """True if a stream that batches for itself puts the same rows into two workers' batches.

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
        if overlap([rows_of(first.of(0), field), rows_of(first.of(1), field)], field):
            return True
    return False


def overlap(shares: list[list[Sample]], field: str) -> bool:
    """True if values repeat across workers but never within one. Naturally equal samples would do both."""
    counts = [Counter(column(share, field)) for share in shares]
    equal_within = sum(_equal_pairs(count) for count in counts)
    equal_across = _equal_pairs(sum(counts, Counter())) - equal_within
    pairs_within = sum(math.comb(len(share), 2) for share in shares)
    pairs_across = sum(len(one) * len(other) for one, other in itertools.combinations(shares, 2))
    if equal_within or not pairs_within or not pairs_across:
        return False
    # This is the chance that a naturally equal pair happens to lie across two workers.
    chance_across = pairs_across / (pairs_within + pairs_across)
    return -equal_across * math.log(chance_across) > 0.6 * IMPROBABLE


def _equal_pairs(count: Counter[int | None]) -> int:
    return sum(math.comb(times, 2) for times in count.values())


def unique_fields(shares: list[list[Sample]], fields: list[str]) -> list[str]:
    """Returns the fields that never repeat within a share, and so could tell one sample from another."""
    unique = []
    for field in fields:
        if all(len(set(column(share, field))) == len(share) for share in shares):
            unique.append(field)
    return unique
