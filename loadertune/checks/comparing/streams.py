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

Identity = tuple[int | None, ...]  # The hashes of some fields, by which one sample is recognised.
FEW_ROWS = 64  # A sharded stream may give a worker this many rows beyond its share.
# Packing may pad or drop a last block in each worker, up to this fraction of all blocks.
_MOST_UNPACKED = 0.02
_SAMPLES_FOR_FIELD_NAMES = 64
_STANDARD_DEVIATIONS = 4  # The length of a randomly filtered epoch may be off by this many.


def fields_in(seen: EpochRead) -> list[str]:
    """Returns the names of the fields in an epoch's first samples, in order of first appearance."""
    names: dict[str, None] = {}
    for sample in seen.samples[:_SAMPLES_FOR_FIELD_NAMES]:
        names.update(dict.fromkeys(sample.values))
    return list(names)


def column(samples: list[Sample], field: str) -> list[int | None]:
    """Returns each sample's hash of this field, or None for a sample that lacks the field."""
    return [sample.values.get(field) for sample in samples]


def identities(samples: list[Sample], fields: list[str]) -> list[Identity]:
    """Returns, for each sample, the tuple of its hashes of these fields."""
    return [tuple(map(sample.values.get, fields)) for sample in samples]


def agree(one: list[Sample], other: list[Sample], field: str) -> bool:
    """Returns True if two lists of samples are equal in this field, as far as the shorter list goes."""
    return all(a == b for a, b in zip(column(one, field), column(other, field), strict=False))


def workers_agree(one: EpochRead, other: EpochRead, field: str) -> bool:
    """Returns True if each worker gave the same sequence of values of this field in both epochs."""
    return all(agree(one.of(worker), other.of(worker), field) for worker in one.workers)


def in_step(one: list[Sample], other: list[Sample], field: str) -> bool:
    """Returns True if two lists of samples are equal in this field, and too varied for that to be chance."""
    if not agree(one, other, field):
        return False
    common_values = column(one[: len(other)], field)
    return surprise(common_values) > IMPROBABLE


def stable_fields(reference: Reading) -> list[str]:
    """Returns the fields whose values, in any order, are the same in two epochs without workers.

    A stream has no index, so its samples are recognised by these fields.
    """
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
    """Returns, for each field, the number of rows in an epoch and the sum of their hashes.

    Neither figure depends on how the rows are grouped into batches.
    """
    totals: dict[str, tuple[int, int]] = {}
    for sample in seen.samples:
        for field, rows in sample.rows.items():
            count, hash_sum = totals.get(field, (0, 0))
            totals[field] = (count + len(rows), hash_sum + sum(rows))
    return totals


def rows_of(batches: list[Sample], field: str) -> list[Sample]:
    """Splits the batches of a stream that yields whole batches into one sample for each row of `field`."""
    rows = []
    for batch in batches:
        rows += [Sample(batch.worker, {field: row}) for row in batch.rows.get(field, ())]
    return rows


def _only_regrouped(seen: EpochRead, expected: EpochRead, stable: list[str]) -> bool:
    """Returns True if a stream that yields whole batches gave the expected rows, in whatever batches.

    `seen` is an epoch with workers, and `expected` is one without. `stable` names the fields that are not
    random.
    """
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
    """Returns True if workers gave the expected tokens, and only packed them into different blocks.

    This is for a stream that packs documents into blocks of tokens. `seen` is an epoch with workers, and
    `expected` is one without. Each worker may pad or drop its last block, so the two may differ by that many
    tokens.
    """
    if not seen.complete or not expected.samples:
        return False
    tallied = list(expected.samples[0].tallies)
    has_other_blocks = bool(fields_with_new_values(seen, expected, _fields_within(tallied, expected)))
    has_few_more = abs(len(seen.samples) - len(expected.samples)) <= workers
    has_lost_few = len(seen.samples) >= (1 - _MOST_UNPACKED) * len(expected.samples) - 1
    if not (has_other_blocks and has_few_more and has_lost_few):
        return False
    for field in tallied:
        block_length = max(sum(sample.tallies.get(field, ())) for sample in expected.samples)
        bins = itertools.zip_longest(_total_tally(seen, field), _total_tally(expected, field), fillvalue=0)
        differing_tokens = sum(abs(ours - theirs) for ours, theirs in bins)
        if differing_tokens > (workers + 1) * block_length:
            return False
    return True


def fields_with_new_values(seen: EpochRead, expected: EpochRead, fields: list[str]) -> list[str]:
    """Returns those of `fields` in which `seen` has a value that occurs nowhere in `expected`."""
    with_new_values = []
    for field in fields:
        seen_values = set(column(seen.samples, field))
        expected_values = set(column(expected.samples, field))
        if seen_values - expected_values:
            with_new_values.append(field)
    return with_new_values


def _fields_within(rows: list[str], seen: EpochRead) -> list[str]:
    """Returns the names of the epoch's fields that are named in `rows`, or are an item of such a field.

    A short list of numbers has one histogram under its own name, but each item is hashed as a separate field.
    """
    return [field for field in fields_in(seen) if field.startswith(tuple(rows))]


def _total_tally(seen: EpochRead, field: str) -> list[int]:
    """Returns the histogram of this field's numbers over an epoch, by adding up each sample's histogram."""
    tallies = [sample.tallies[field] for sample in seen.samples if field in sample.tallies]
    return [sum(counts) for counts in zip(*tallies, strict=True)]


@dataclass(frozen=True)
class Counts:
    """How often each sample came in a first epoch, with workers and without."""

    got: Counter[Identity]  # These are the counts with workers.
    wanted: Counter[Identity]  # These are the counts without workers.
    is_too_many: bool
    is_too_few: bool
    sentence: str  # This states both totals, for use in a message.

    @property
    def has_unknown_samples(self) -> bool:
        """True if the workers gave a sample that loading without workers never gave."""
        return bool(self.got.keys() - self.wanted.keys())


class StreamComparison:
    """A stream's reading with workers, together with the reading without workers and other evidence."""

    def __init__(self, reading: Reading, evidence: Evidence, workload: Workload) -> None:
        self.reading = reading
        self.evidence = evidence
        self.workload = workload
        self.first = reading.passes[0]
        self.workers = reading.settings.num_workers
        self.persistent = reading.settings.persistent_workers

        self.reference = evidence.reference_for(reading)
        self.stable: list[str] = []  # These fields are not random, so they can identify a sample.
        if self.reference:
            self.stable = stable_fields(self.reference)
        # True if the reference has a whole epoch. Otherwise only the stream's beginning is known.
        self.is_counted = self.reference is not None and self.reference.passes[0].complete

        self.is_sharded = is_sharded(evidence)
        # This is what the stream gave to a fake worker that was told it is one of a million.
        self.one_of_many: EpochRead | None = None
        if evidence.one_of_many and evidence.one_of_many.passes:
            self.one_of_many = evidence.one_of_many.passes[0]

    @functools.cached_property
    def counts(self) -> Counts | None:
        """How often each sample came in the first epoch, with workers and without.

        This is None if the epoch was too long to count, or if workers only put the same rows into other
        batches or blocks.
        """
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
        slack = 0.0
        if length_may_vary:
            slack = _STANDARD_DEVIATIONS * math.sqrt(wanted) + self.workers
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
        """The fields that should change from epoch to epoch, but that the workers repeat exactly.

        A field should change if it does so without workers, by itself or after `set_epoch`.
        """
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
    """Returns those of `fields` whose sequence of values differs between the two epochs."""
    return [field for field in fields if not agree(one.samples, other.samples, field)]


def _is_disjoint(one: EpochRead, other: EpochRead, field: str) -> bool:
    """Returns True if two epochs share no value of this field, as when it holds the epoch's number."""
    return set(column(one.samples, field)).isdisjoint(column(other.samples, field))


def is_sharded(evidence: Evidence) -> bool:
    """Returns True if the stream splits itself between workers.

    The sign of that is that a process which pretended to be one of a million workers got few rows or none.
    """
    reading = evidence.one_of_many
    if reading is None:
        return False
    if reading.failure:
        # That worker may have timed out while skipping the others' rows. The test of the split then decides.
        return evidence.split is not None and not evidence.split.doubt
    (seen,) = reading.passes
    return not seen.samples or (seen.complete and len(seen.samples) <= FEW_ROWS)


def was_counted(reading: Reading, evidence: Evidence) -> bool:
    """Returns True if a stream's whole epoch was compared sample by sample, with workers and without."""
    reference = evidence.reference_for(reading)
    if reference is None or not reading.passes[0].complete or not reference.passes[0].complete:
        return False
    if _only_repacked(reading.passes[0], reference.passes[0], reading.settings.num_workers):
        return True
    expected = reference.passes[0].samples
    stable = stable_fields(reference)
    # The stable fields must tell most samples apart. A label alone would hide that one row has taken the
    # place of another.
    is_each_distinct = 2 * len(set(identities(expected, stable))) > len(expected)
    return is_each_distinct or len(stable) == len(fields_in(reference.passes[0]))


def growing_epoch(message: str, workload: Workload) -> Finding:
    """Returns the finding for a stream of which each worker gives a whole epoch's length.

    It rules out several workers. But if the user trains with several already, their epoch's length depends on
    that count, so every other count is ruled out.
    """
    sized_for = workload.workers_in_training
    if sized_for < 2:
        return EPOCH_LENGTH_CHANGES.finding(message, bans=[Ban(min_workers=2)])
    message += f" Your epoch is sized for {sized_for} workers, so that count stays."
    return EPOCH_LENGTH_CHANGES.finding(message, bans=[Ban(min_workers=0, unless_workers=sized_for)])
