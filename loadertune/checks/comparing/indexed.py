"""Compares what workers read from a map-style dataset with in-process loading."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from loadertune.checks.comparing.randomness import copied_generators
from loadertune.model.reading import EpochRead, Reading, Sample
from loadertune.model.units import quoted

_ROUNDING = 1e-4
Key = tuple[int, int]


def _same(field: str, one: Sample, other: Sample) -> bool:
    if one.values.get(field) == other.values.get(field):
        return True
    ours, theirs = one.sketches.get(field), other.sketches.get(field)
    if not ours or not theirs or ours == theirs:
        return False  # with equal numbers but unequal hashes, the type or shape differs
    return all(abs(a - b) <= _ROUNDING * ours[0] for a, b in zip(ours, theirs, strict=True))


def _reseeded(samples: list[Sample]) -> dict[Key, list[Sample]]:
    by_key = defaultdict(list)
    for sample in samples:
        if sample.reseeded:
            by_key[sample.key].append(sample)
    return by_key


def fields_in(samples: list[Sample]) -> list[str]:
    return list({field: None for sample in samples for field in sample.values})


def _is_stable(field: str, by_key: dict[Key, list[Sample]]) -> bool:
    repeated = [reads for reads in by_key.values() if len(reads) > 1]
    return bool(repeated) and all(_same(field, reads[0], read) for reads in repeated for read in reads[1:])


def stable_fields(reference: EpochRead) -> list[str]:
    """Those that the index and the three global generators decide."""
    by_key = _reseeded(reference.samples)
    return [field for field in fields_in(reference.samples) if _is_stable(field, by_key)]


def differing_fields(samples: list[Sample], reference: EpochRead) -> list[str]:
    expected, got = _reseeded(reference.samples), _reseeded(samples)
    pairs = [(expected[key][0], read) for key, reads in got.items() if key in expected for read in reads]
    differing = []
    for field in stable_fields(reference):
        wrong = [read for right, read in pairs if not _same(field, right, read)]
        # A rare augmentation can pass for stable, so a few stray values prove nothing by themselves.
        values = {reads[0].values.get(field) for reads in expected.values()}
        is_varied = len(values) >= max(8, len(expected) // 2)
        swapped = is_varied and any(read.values.get(field) in values for read in wrong)
        always = any(len(got[read.key]) > 1 for read in wrong) and _is_stable(field, got)
        if wrong and (swapped or always or len(wrong) >= max(3, 0.3 * len(pairs))):
            differing.append(field)
    return differing


def draws(samples: list[Sample], field: str) -> dict[Key, list[int | None]]:
    by_key = defaultdict(list)
    for sample in samples:
        if not sample.reseeded:
            by_key[sample.key].append(sample.values.get(field))
    return {key: values[1:] for key, values in by_key.items()}  # a first read may differ for being the first


@dataclass(frozen=True)
class Difference:
    seen: EpochRead
    expected: EpochRead
    fields: list[str]
    is_in_later_epoch: bool  # of persistent workers


@dataclass
class IndexedComparison:
    reading: Reading
    reference: Reading | None

    @functools.cached_property
    def difference(self) -> Difference | None:
        """The first epoch that is not as in the reference."""
        reading = self.reading
        by_epoch = {seen.epoch: seen for seen in self.reference.passes} if self.reference else {}
        for number, seen in enumerate(reading.passes):
            expected = by_epoch.get(seen.epoch if reading.sets_epoch else 0)
            if expected and (fields := differing_fields(seen.samples, expected)):
                return Difference(seen, expected, fields, number > 0 and reading.settings.persistent_workers)
        return None


def doubt(reading: Reading, reference: Reading) -> str | None:
    stable, samples = stable_fields(reference.passes[0]), reading.passes[0].of(0)
    if set(stable) <= set(reference.opaque):
        return (
            "no field is the same from one read to the next, so values could not be compared with in-process"
            " loading. To settle it, return the index too, or tune once with the augmentation off"
        )
    random_fields = [field for field in fields_in(samples) if field not in stable]
    if any(max(map(len, draws(samples, field).values()), default=0) < 2 for field in random_fields):
        return "samples are too slow to tell whether random values repeat. A larger --budget settles it"
    first = reading.passes[0]
    copied = copied_generators(reading) if len(first.states) > 1 else ()
    if drawn := [
        path for path in copied if first.later_state.get(path, "") not in ("", first.states[0][path])
    ]:
        return (
            f"every worker draws the same numbers from {quoted(drawn)}, though no sample showed it. If a rare"
            " augmentation uses them, it repeats. To settle it, tune once with its probability raised"
        )
    return None
