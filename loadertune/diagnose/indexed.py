"""Judges what workers read from a map-style dataset."""

from collections import defaultdict
from collections.abc import Iterator

from loadertune.diagnose import hazards
from loadertune.diagnose.repetition import IMPROBABLE, copied_generator, missed_set_epoch, surprise
from loadertune.model.finding import Ban, Finding
from loadertune.model.reading import Pass, Reading, Sample

_ROUNDING = 1e-4
Key = tuple[int, int]


def _same(field: str, one: Sample, other: Sample) -> bool:
    if one.values.get(field) == other.values.get(field):
        return True
    ours, theirs = one.sketches.get(field), other.sketches.get(field)
    if (
        not ours or not theirs or ours == theirs
    ):  # equal numbers with unequal hashes: the type or shape differs
        return False
    return all(abs(a - b) <= _ROUNDING * ours[0] for a, b in zip(ours, theirs, strict=True))


def _pinned(samples: list[Sample]) -> dict[Key, list[Sample]]:
    by_key = defaultdict(list)
    for sample in samples:
        if sample.pinned:
            by_key[sample.key].append(sample)
    return by_key


def _fields(samples: list[Sample]) -> list[str]:
    return list({field: None for sample in samples for field in sample.values})


def _is_stable(field: str, by_key: dict[Key, list[Sample]]) -> bool:
    repeated = [reads for reads in by_key.values() if len(reads) > 1]
    return bool(repeated) and all(_same(field, reads[0], read) for reads in repeated for read in reads[1:])


def stable_fields(reference: Pass) -> list[str]:
    """Those that the index and the three global generators decide."""
    by_key = _pinned(reference.samples)
    return [field for field in _fields(reference.samples) if _is_stable(field, by_key)]


def differing_fields(samples: list[Sample], reference: Pass) -> list[str]:
    expected, got = _pinned(reference.samples), _pinned(samples)
    pairs = [(expected[key][0], read) for key, reads in got.items() if key in expected for read in reads]
    differing = []
    for field in stable_fields(reference):
        wrong = [read for right, read in pairs if not _same(field, right, read)]
        # A rare augmentation can pass for stable, so a few stray values prove nothing by themselves.
        values = {reads[0].values.get(field) for reads in expected.values()}
        swapped = len(values) >= max(8, len(expected) // 2) and any(
            read.values.get(field) in values for read in wrong
        )
        always = any(len(got[read.key]) > 1 for read in wrong) and _is_stable(field, got)
        if wrong and (swapped or always or len(wrong) >= max(3, 0.3 * len(pairs))):
            differing.append(field)
    return differing


def _draws(samples: list[Sample], field: str) -> dict[Key, list[int | None]]:
    by_key = defaultdict(list)
    for sample in samples:
        if not sample.pinned:
            by_key[sample.key].append(sample.values.get(field))
    return {key: draws[1:] for key, draws in by_key.items()}  # a first read may differ for being the first


def _repeating(one: list[Sample], other: list[Sample], needed: float) -> list[str]:
    """Fields that vary from one read of an index to the next, and do so identically in both."""
    repeating = []
    for field in _fields(one):
        ours, theirs = _draws(one, field), _draws(other, field)
        pairs = [list(zip(draws, theirs.get(key, ()), strict=False)) for key, draws in ours.items()]
        if all(a == b for pair in pairs for a, b in pair) and sum(map(surprise, pairs)) > needed:
            repeating.append(field)
    return repeating


def judge(reading: Reading, reference: Reading | None) -> Iterator[Finding]:
    settings, first = reading.settings, reading.passes[0]
    generator = copied_generator(reading)
    needed = 0.0 if generator else IMPROBABLE
    if fields := _repeating(first.of(0), first.of(1), needed):
        yield hazards.repeated_randomness(fields, generator, "in every worker", Ban(min_workers=2))
    if len(reading.passes) > 1 and (fields := _repeating(first.of(0), reading.passes[1].of(0), needed)):
        ban = Ban(persistent=settings.persistent_workers)
        yield hazards.repeated_randomness(fields, generator, "in every epoch", ban)
    if reference is None:
        return
    by_epoch = {seen.epoch: seen for seen in reference.passes}
    for seen in reading.passes:
        expected = by_epoch.get(seen.epoch if reading.sets_epoch else 0)
        if expected and (fields := differing_fields(seen.samples, expected)):
            later = seen is not first and settings.persistent_workers
            if later and reading.sets_epoch:
                yield hazards.stale_epoch(reading)
            else:
                all_wrong = all(differing_fields(seen.of(worker), expected) for worker in seen.workers)
                alike = all(_is_stable(field, _pinned(seen.samples)) for field in fields)
                several = settings.num_workers > 1 and not (all_wrong and alike)
                yield hazards.samples_differ(settings, fields, 2 if several else 1, later)
            return
    hidden_by_noise = len(stable_fields(reference.passes[0])) < len(_fields(reference.passes[0].samples))
    if settings.persistent_workers and hidden_by_noise and missed_set_epoch(reading):
        yield hazards.stale_epoch(reading)


def doubt(reading: Reading, reference: Reading) -> str | None:
    stable, samples = stable_fields(reference.passes[0]), reading.passes[0].of(0)
    if set(stable) <= set(reference.opaque):
        return "no field is the same from one read to the next, so values could not be compared"
    random_fields = [field for field in _fields(samples) if field not in stable]
    if any(max(map(len, _draws(samples, field).values()), default=0) < 2 for field in random_fields):
        return "samples are too slow to tell whether random values repeat; a larger --budget would"
    return None
