"""Compares what workers read from a stream with in-process loading."""

import functools
import math
from collections import Counter
from dataclasses import dataclass

from loadertune.checks.comparing.randomness import IMPROBABLE, surprise
from loadertune.model.reading import EpochRead, Evidence, Reading, Sample
from loadertune.model.units import counted
from loadertune.results import Workload

Identity = tuple[int | None, ...]
FEW_ROWS = 64  # that a sharded stream may give a worker beyond its share
_COUNT_IT = "To settle it, tune once on a few thousand rows, or with a --budget of 20 times an epoch"
_ALL_RANDOM = (
    "every field is random, so only the number of samples was compared. To settle it, yield each row's id too"
)


def fields_in(seen: EpochRead) -> list[str]:
    return list({field: None for sample in seen.samples[:64] for field in sample.values})


def column(samples: list[Sample], field: str) -> list[int | None]:
    return [sample.values.get(field) for sample in samples]


def identities(samples: list[Sample], fields: list[str]) -> list[Identity]:
    return [tuple(map(sample.values.get, fields)) for sample in samples]


def agree(one: list[Sample], other: list[Sample], field: str) -> bool:
    return all(a == b for a, b in zip(column(one, field), column(other, field), strict=False))


def workers_agree(one: EpochRead, other: EpochRead, field: str) -> bool:
    """True if each worker gave the same values, in the same order, in both epochs."""
    return all(agree(one.of(worker), other.of(worker), field) for worker in one.workers)


def in_step(one: list[Sample], other: list[Sample], field: str) -> bool:
    """The same values in the same order, and too varied for that to be chance."""
    return agree(one, other, field) and surprise(column(one[: len(other)], field)) > IMPROBABLE


def stable_fields(reference: Reading) -> list[str]:
    """Fields whose values, in any order, are the same in two in-process epochs."""
    first, second = reference.passes[:2]
    if not second.complete:
        fields = [field for field in fields_in(first) if agree(first.samples, second.samples, field)]
    else:
        one, other = first.samples, second.samples
        fields = [f for f in fields_in(first) if Counter(column(one, f)) == Counter(column(other, f))]
    if not first.complete:
        return fields
    # New values after set_epoch are seeded noise, whose seed may well include the worker.
    other_epoch = reference.passes[-1].samples
    return [field for field in fields if set(column(other_epoch, field)) <= set(column(first.samples, field))]


def _rows(seen: EpochRead) -> dict[str, tuple[int, int]]:
    totals: dict[str, tuple[int, int]] = {}
    for sample in seen.samples:
        for field, rows in sample.rows.items():
            so_far = totals.get(field, (0, 0))
            totals[field] = so_far[0] + len(rows), so_far[1] + sum(rows)
    return totals


def rows_of(batches: list[Sample], field: str) -> list[Sample]:
    return [Sample(batch.worker, {field: row}) for batch in batches for row in batch.rows.get(field, ())]


def _only_regrouped(seen: EpochRead, expected: EpochRead, stable: list[str]) -> bool:
    """A stream that batches for itself cuts other batches from the same rows in each worker."""
    if not seen.complete:
        return False
    ours, theirs = _rows(seen), _rows(expected)
    if fields := [field for field in theirs if field in stable]:
        return all(ours.get(field) == theirs[field] for field in fields)
    telling = [field for field in theirs if len(set(column(expected.samples, field))) != 1]
    return any(ours.get(field) == theirs[field] for field in telling)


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
    def __init__(self, reading: Reading, evidence: Evidence, workload: Workload) -> None:
        reference, one_of_many = evidence.reference_for(reading), evidence.one_of_many
        self.reading, self.reference, self.workload = reading, reference, workload
        self.is_sharded, self.posed = is_sharded(evidence), evidence.posed or {}
        self.first = reading.passes[0]
        self.workers, self.persistent = reading.settings.num_workers, reading.settings.persistent_workers
        self.one_of_many = one_of_many.passes[0] if one_of_many and one_of_many.passes else None
        self.stable = stable_fields(reference) if reference else []
        self.is_counted = bool(reference and reference.passes[0].complete)  # else only its start is known

    @functools.cached_property
    def counts(self) -> Counts | None:
        """None if the epoch was not counted, or if only its batches' boundaries moved."""
        first, reference = self.first, self.reference
        if not (reference and self.is_counted) or _only_regrouped(first, reference.passes[0], self.stable):
            return None
        expected, again, *_ = reference.passes
        got, wanted = len(first.samples), len(expected.samples)
        varies = again.complete and (len(again.samples) != wanted or not self.stable)
        slack = 4 * math.sqrt(wanted) + self.workers if varies else 0
        ours, theirs = (Counter(identities(epoch.samples, self.stable)) for epoch in (first, expected))
        count = f"{got:,}" if first.complete else f"over {got:,}"
        seen = f"{counted(self.workers, 'worker')} gave {count} samples, and in-process loading {wanted:,}."
        return Counts(ours, theirs, got > wanted + slack, first.complete and got < wanted - slack, seen)

    @functools.cached_property
    def varying(self) -> list[str]:
        """Fields that change from one in-process epoch to the next."""
        if self.reference is None:
            return []
        expected, again, *_ = self.reference.passes
        return [field for field in fields_in(expected) if not agree(expected.samples, again.samples, field)]

    @functools.cached_property
    def frozen(self) -> list[str]:
        """Fields that change between in-process epochs, or with set_epoch, but not between the workers'."""
        if self.reference is None or len(self.reading.passes) < 2:
            return []
        (first, second, *_), (expected, again, *later) = self.reading.passes, self.reference.passes
        by_epoch = [f for f in fields_in(expected) if later and not agree(again.samples, later[0].samples, f)]
        other = later[0] if later else expected
        return [
            field
            for field in dict.fromkeys([*self.varying, *by_epoch])
            if all(agree(first.of(w), second.of(w), field) for w in first.workers)
            and (in_step(first.of(0), second.of(0), field) or _is_disjoint(again, other, field))
        ]


def _is_disjoint(one: EpochRead, other: EpochRead, field: str) -> bool:
    """As an epoch number is, which is constant within an epoch."""
    return set(column(one.samples, field)).isdisjoint(column(other.samples, field))


def is_sharded(evidence: Evidence) -> bool:
    """One of a million workers got nothing, or only a few rows of a stream that has millions."""
    reading = evidence.one_of_many
    if reading is None or reading.failure:  # it was still skipping the other workers' rows
        return bool(evidence.posed)
    (seen,) = reading.passes
    return not seen.samples or (seen.complete and len(seen.samples) <= FEW_ROWS)


def doubt(reading: Reading, reference: Reading, evidence: Evidence) -> str | None:
    if reading.passes[0].complete and reference.passes[0].complete:
        return None if stable_fields(reference) else _ALL_RANDOM
    if reading.settings.num_workers < 2:
        return (
            f"only the stream's first {len(reading.passes[0].samples):,} samples were compared. {_COUNT_IT}"
        )
    if reading.endless and not is_sharded(evidence):
        return (
            "the stream has no end to count to. Its workers sample independently, so a row may come twice"
            " before another has come once. If that is what you want, there is nothing to settle"
        )
    if not is_sharded(evidence):
        return (
            "the stream did not end and shows no split between workers. If it is finite, each worker gives"
            f" all of it. {_COUNT_IT}"
        )
    return (
        "the stream is split between workers, and their shares begin differently. It is too long to count, so"
        f" whether the shares lose or repeat rows further on is unknown. {_COUNT_IT}"
    )
