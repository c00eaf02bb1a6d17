"""Compares what workers read from a map-style dataset with in-process loading.

Augmentation makes a sample differ from one read to the next, so each index is read in two ways. With all
random generators reseeded, a field that always comes out the same is *stable*, and must equal the in-process
value. Without reseeding, the values are *draws*, which must not repeat between workers or epochs.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass

from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.results import Workload

_ROUNDING = 1e-4  # Two sums of floats count as equal within this relative error.
Key = tuple[int, int]  # This stands for an index: the number of its group, and its place in that group.

_FEWEST_VARIED = 8  # A field with fewer distinct values could be a label, which many samples share.
# A field counts as often wrong if at least this many reads are wrong, and at least this fraction of them.
_FEWEST_WRONG = 3
_OFTEN_WRONG = 0.3


def _same(field: str, one: Sample, other: Sample) -> bool:
    """Returns True if two samples have the same value in this field, apart from float rounding."""
    if one.values.get(field) == other.values.get(field):
        return True
    ours = one.sketches.get(field)
    theirs = other.sketches.get(field)
    if not ours or not theirs:
        return False
    if ours == theirs:
        # With equal numbers but unequal hashes, the type or the shape differs.
        return False
    tolerance = _ROUNDING * ours[0]
    return all(abs(a - b) <= tolerance for a, b in zip(ours, theirs, strict=True))


def _reseeded(samples: list[Sample]) -> dict[Key, list[Sample]]:
    """Returns the samples for which the random generators were reset to a fixed seed, grouped by index."""
    by_key = defaultdict(list)
    for sample in samples:
        if sample.reseeded:
            by_key[sample.key].append(sample)
    return by_key


def fields_in(samples: list[Sample]) -> list[str]:
    """Returns the name of every field in these samples, in order of first appearance."""
    names: dict[str, None] = {}
    for sample in samples:
        names.update(dict.fromkeys(sample.values))
    return list(names)


def _is_stable(field: str, by_key: dict[Key, list[Sample]]) -> bool:
    """Returns True if some index was read several times, and no such index varied in this field."""
    repeated = [reads for reads in by_key.values() if len(reads) > 1]
    for first, *later in repeated:
        if not all(_same(field, first, read) for read in later):
            return False
    return bool(repeated)


def stable_fields(reference: EpochRead) -> list[str]:
    """Returns the sample fields that always come out the same for one index and one random seed.

    Only these can be compared between loading with workers and without.
    """
    by_key = _reseeded(reference.samples)
    return [field for field in fields_in(reference.samples) if _is_stable(field, by_key)]


def differing_fields(samples: list[Sample], reference: EpochRead) -> list[str]:
    """Returns the fields in which these samples differ from those of the same indices in `reference`.

    Only fields that are reproducible in `reference`, given the same random seed, are compared.
    """
    expected = _reseeded(reference.samples)
    got = _reseeded(samples)
    return [field for field in stable_fields(reference) if _differs(field, got, expected)]


def _differs(field: str, got: dict[Key, list[Sample]], expected: dict[Key, list[Sample]]) -> bool:
    """Returns True if the samples in `got` clearly differ in this field from those in `expected`.

    Both are grouped by index. A field with a rare augmentation can pass for reproducible, so a few stray
    values prove nothing. A wrong value counts if it belongs to another sample, if it comes every time, or if
    many values are wrong.
    """
    compared = 0
    wrong = []
    for key, reads in got.items():
        if key in expected:
            compared += len(reads)
            wrong += [read for read in reads if not _same(field, expected[key][0], read)]

    right_values = {reads[0].values.get(field) for reads in expected.values()}
    is_varied = len(right_values) >= max(_FEWEST_VARIED, len(expected) // 2)
    has_another_samples_value = is_varied and any(read.values.get(field) in right_values for read in wrong)
    is_wrong_every_time = any(len(got[read.key]) > 1 for read in wrong) and _is_stable(field, got)
    is_often_wrong = len(wrong) >= max(_FEWEST_WRONG, _OFTEN_WRONG * compared)
    return has_another_samples_value or is_wrong_every_time or is_often_wrong


def draws(samples: list[Sample], field: str) -> dict[Key, list[int | None]]:
    """Returns, for each index, this field's hashes from the reads in which no random seed was reset.

    These show the random augmentation that training would see, which must differ between workers and epochs.
    """
    by_key = defaultdict(list)
    for sample in samples:
        if not sample.reseeded:
            by_key[sample.key].append(sample.values.get(field))
    # The first read of an index is left out, since it may differ just for being the first.
    return {key: values[1:] for key, values in by_key.items()}


@dataclass(frozen=True)
class Difference:
    """An epoch in which workers gave other values than the reference, and the fields that differ."""

    seen: EpochRead
    expected: EpochRead
    fields: list[str]
    is_in_later_epoch: bool  # True if persistent workers were right in their first epoch.


@dataclass
class IndexedComparison:
    """One rank's reading of a map-style dataset with workers, and the reading without workers if any."""

    reading: Reading
    reference: Reading | None
    evidence: Evidence
    workload: Workload

    @functools.cached_property
    def difference(self) -> Difference | None:
        """The first epoch whose samples differ from loading without workers, or None if no epoch does."""
        if self.reference is None:
            return None
        reading = self.reading
        expected_by_epoch = {seen.epoch: seen for seen in self.reference.passes}
        for number, seen in enumerate(reading.passes):
            # Without `set_epoch`, every epoch should equal the reference's first.
            epoch = seen.epoch if reading.sets_epoch else 0
            expected = expected_by_epoch.get(epoch)
            if expected is None:
                continue
            fields = differing_fields(seen.samples, expected)
            if fields:
                is_in_later_epoch = number > 0 and reading.settings.persistent_workers
                return Difference(seen, expected, fields, is_in_later_epoch)
        return None
