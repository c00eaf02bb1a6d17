"""Compares what workers read from a stream with in-process loading.

A stream has no index, and workers change its order. So a sample is known by its *stable* fields, which are
those whose values two in-process epochs have in common. Where an epoch ended in time, each sample is counted.
Otherwise only the beginnings can be compared.
"""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from loadertune.checks.comparing.randomness import IMPROBABLE, surprise
from loadertune.findings.data import EPOCH_LENGTH_CHANGES
from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.results import Ban, Finding, Workload
from loadertune.units import counted

Identity = tuple[int | None, ...]
FEW_ROWS = 64  # A sharded stream may give a worker this many rows beyond its share.
_MOST_UNPACKED = (
    0.02  # Packing may pad or drop a last block in each worker, up to this fraction of all blocks.
)


def fields_in(seen: EpochRead) -> list[str]:
    return list({field: None for sample in seen.samples[:64] for field in sample.values})


def column(samples: list[Sample], field: str) -> list[int | None]:
    return [sample.values.get(field) for sample in samples]


def identities(samples: list[Sample], fields: list[str]) -> list[Identity]:
    return [tuple(map(sample.values.get, fields)) for sample in samples]


def agree(one: list[Sample], other: list[Sample], field: str) -> bool:
    """True if both have the same values in the same order, as far as the shorter one goes."""
    return all(a == b for a, b in zip(column(one, field), column(other, field), strict=False))


def workers_agree(one: EpochRead, other: EpochRead, field: str) -> bool:
    """True if each worker gave the same values, in the same order, in both epochs."""
    return all(agree(one.of(worker), other.of(worker), field) for worker in one.workers)


def in_step(one: list[Sample], other: list[Sample], field: str) -> bool:
    """True if both have the same values in the same order, too varied for that to be chance."""
    return agree(one, other, field) and surprise(column(one[: len(other)], field)) > IMPROBABLE


def stable_fields(reference: Reading) -> list[str]:
    """Returns the fields whose values, in any order, are the same in two in-process epochs."""
    first, second, *_ = reference.passes
    last = reference.passes[-1]
    stable = []
    for field in fields_in(first):
        values = column(first.samples, field)
        if second.complete:
            repeats = Counter(values) == Counter(column(second.samples, field))
        else:
            repeats = agree(first.samples, second.samples, field)
        # New values after set_epoch are seeded noise, whose seed may well include the worker.
        is_seeded_noise = first.complete and not set(column(last.samples, field)) <= set(values)
        if repeats and not is_seeded_noise:
            stable.append(field)
    return stable


def _row_totals(seen: EpochRead) -> dict[str, tuple[int, int]]:
    """Returns the number of rows of each field and the sum of their hashes, which no regrouping changes."""
    totals: dict[str, tuple[int, int]] = {}
    for sample in seen.samples:
        for field, rows in sample.rows.items():
            count, hash_sum = totals.get(field, (0, 0))
            totals[field] = (count + len(rows), hash_sum + sum(rows))
    return totals


def rows_of(batches: list[Sample], field: str) -> list[Sample]:
    """Takes the batches of a stream that batches for itself apart, into one sample for each row."""
    rows = []
    for batch in batches:
        rows += [Sample(batch.worker, {field: row}) for row in batch.rows.get(field, ())]
    return rows


def _only_regrouped(seen: EpochRead, expected: EpochRead, stable: list[str]) -> bool:
    """True if a stream that batches for itself has only cut other batches from the same rows."""
    if not seen.complete:
        return False
    ours = _row_totals(seen)
    theirs = _row_totals(expected)
    stable_with_rows = [field for field in theirs if field in stable]
    if stable_with_rows:
        return all(ours.get(field) == theirs[field] for field in stable_with_rows)
    varied = [field for field in theirs if len(set(column(expected.samples, field))) != 1]
    return any(ours.get(field) == theirs[field] for field in varied)


def _only_repacked(seen: EpochRead, expected: EpochRead, workers: int) -> bool:
    """Returns True if a stream that packs documents into blocks has only cut other blocks from them.

    Each worker may pad or drop its last block, so the two epochs may differ by that many tokens.
    """
    if not seen.complete or not expected.samples:
        return False
    tallied = list(expected.samples[0].tallies)
    has_other_blocks = any(
        set(column(seen.samples, field)) - set(column(expected.samples, field))
        for field in _fields_within(tallied, expected)
    )
    has_few_more = abs(len(seen.samples) - len(expected.samples)) <= workers
    has_lost_few = len(seen.samples) >= (1 - _MOST_UNPACKED) * len(expected.samples) - 1
    if not (has_other_blocks and has_few_more and has_lost_few):
        return False
    for field in tallied:
        block_length = max(sum(sample.tallies.get(field, ())) for sample in expected.samples)
        bins = itertools.zip_longest(_total_tally(seen, field), _total_tally(expected, field), fillvalue=0)
        if sum(abs(ours - theirs) for ours, theirs in bins) > (workers + 1) * block_length:
            return False
    return True


def _fields_within(rows: list[str], seen: EpochRead) -> list[str]:
    """A short list of numbers is tallied as one row, but each of its items is hashed as a field."""
    return [field for field in fields_in(seen) if field.startswith(tuple(rows))]


def _total_tally(seen: EpochRead, field: str) -> list[int]:
    tallies = [sample.tallies[field] for sample in seen.samples if field in sample.tallies]
    return [sum(counts) for counts in zip(*tallies, strict=True)]


@dataclass(frozen=True)
class Counts:
    """How often each sample came in a first epoch, with workers and without."""

    got: Counter[Identity]
    wanted: Counter[Identity]
    is_too_many: bool
    is_too_few: bool
    sentence: str

    @property
    def has_unknown_samples(self) -> bool:
        return bool(self.got.keys() - self.wanted.keys())


class StreamComparison:
    """A reading with workers, beside all else that is known about the stream."""

    def __init__(self, reading: Reading, evidence: Evidence, workload: Workload) -> None:
        self.reading = reading
        self.evidence = evidence
        self.workload = workload
        self.first = reading.passes[0]
        self.workers = reading.settings.num_workers
        self.persistent = reading.settings.persistent_workers

        self.reference = evidence.reference_for(reading)
        self.stable = stable_fields(self.reference) if self.reference else []
        # True if the reference has a whole epoch. Otherwise only the stream's beginning is known.
        self.is_counted = self.reference is not None and self.reference.passes[0].complete

        self.is_sharded = is_sharded(evidence)
        self.one_of_many: EpochRead | None = None
        if evidence.one_of_many and evidence.one_of_many.passes:
            self.one_of_many = evidence.one_of_many.passes[0]

    @functools.cached_property
    def counts(self) -> Counts | None:
        """This is None if the epoch was not counted, or if only its batches' or blocks' boundaries moved."""
        if self.reference is None or not self.is_counted:
            return None
        first = self.first
        expected, again, *_ = self.reference.passes
        if _only_regrouped(first, expected, self.stable) or _only_repacked(first, expected, self.workers):
            return None
        got = len(first.samples)
        wanted = len(expected.samples)
        # A stream that filters at random has another length in every epoch, even without workers.
        length_may_vary = again.complete and (len(again.samples) != wanted or not self.stable)
        slack = 4 * math.sqrt(wanted) + self.workers if length_may_vary else 0
        count = f"{got:,}" if first.complete else f"over {got:,}"
        workers = counted(self.workers, "worker")
        return Counts(
            got=Counter(identities(first.samples, self.stable)),
            wanted=Counter(identities(expected.samples, self.stable)),
            is_too_many=got > wanted + slack,
            is_too_few=first.complete and got < wanted - slack,
            sentence=f"{workers} gave {count} samples, and in-process loading {wanted:,}.",
        )

    @functools.cached_property
    def varying(self) -> list[str]:
        """The fields that change from one in-process epoch to the next."""
        if self.reference is None:
            return []
        expected, again, *_ = self.reference.passes
        return _changing_fields(expected, again, fields_in(expected))

    @functools.cached_property
    def frozen(self) -> list[str]:
        """The fields that change between in-process epochs, or with set_epoch, but not in the workers."""
        if self.reference is None or len(self.reading.passes) < 2:
            return []
        first, second, *_ = self.reading.passes
        expected, again, *after_set_epoch = self.reference.passes
        should_change = list(self.varying)
        another_epoch = expected
        if after_set_epoch:
            another_epoch = after_set_epoch[0]
            should_change += _changing_fields(again, another_epoch, fields_in(expected))

        frozen = []
        for field in dict.fromkeys(should_change):
            if not workers_agree(first, second, field):
                continue
            if in_step(first.of(0), second.of(0), field) or _is_disjoint(again, another_epoch, field):
                frozen.append(field)
        return frozen


def _changing_fields(one: EpochRead, other: EpochRead, fields: list[str]) -> list[str]:
    return [field for field in fields if not agree(one.samples, other.samples, field)]


def _is_disjoint(one: EpochRead, other: EpochRead, field: str) -> bool:
    """True if the epochs share no value of this field, as with one that holds the epoch's number."""
    return set(column(one.samples, field)).isdisjoint(column(other.samples, field))


def is_sharded(evidence: Evidence) -> bool:
    """True if one of a million workers got nothing, or only a few rows of a stream that has millions."""
    reading = evidence.one_of_many
    if reading is None:
        return False
    if reading.failure:
        # It may have timed out while skipping the other workers' rows. The fake workers then decide.
        return evidence.split is not None and not evidence.split.doubt
    (seen,) = reading.passes
    return not seen.samples or (seen.complete and len(seen.samples) <= FEW_ROWS)


def was_counted(reading: Reading, evidence: Evidence) -> bool:
    """Returns True if a whole epoch was compared with the in-process one, sample by sample."""
    reference = evidence.reference_for(reading)
    if reference is None or not reading.passes[0].complete or not reference.passes[0].complete:
        return False
    if _only_repacked(reading.passes[0], reference.passes[0], reading.settings.num_workers):
        return True
    expected = reference.passes[0].samples
    stable = stable_fields(reference)
    # A label alone would hide that one row has taken the place of another.
    is_each_distinct = 2 * len(set(identities(expected, stable))) > len(expected)
    return is_each_distinct or len(stable) == len(fields_in(reference.passes[0]))


def growing_epoch(message: str, workload: Workload) -> Finding:
    """Makes the finding for a stream of which each worker gives a whole epoch's length."""
    sized_for = workload.workers_in_training
    if sized_for < 2:
        return EPOCH_LENGTH_CHANGES.finding(message, bans=[Ban(min_workers=2)])
    message += f" Your epoch is sized for {sized_for} workers, so that count stays."
    return EPOCH_LENGTH_CHANGES.finding(message, bans=[Ban(min_workers=0, unless_workers=sized_for)])
