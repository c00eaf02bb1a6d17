"""Judges what workers read from a stream."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from loadertune.diagnose import hazards
from loadertune.diagnose.repetition import IMPROBABLE, advanced, copied_generator, missed_set_epoch, surprise
from loadertune.model.finding import Ban, Finding
from loadertune.model.reading import Pass, Reading, Sample
from loadertune.model.units import counted
from loadertune.model.workload import Workload

_PADDING = 64  # samples that a sharded stream may give a worker beyond its share
Identity = tuple[int | None, ...]


def _fields(seen: Pass) -> list[str]:
    return list({field: None for sample in seen.samples[:64] for field in sample.values})


def _column(samples: list[Sample], field: str) -> list[int | None]:
    return [sample.values.get(field) for sample in samples]


def _identities(samples: list[Sample], fields: list[str]) -> list[Identity]:
    return [tuple(map(sample.values.get, fields)) for sample in samples]


def _agree(one: list[Sample], other: list[Sample], field: str) -> bool:
    return all(a == b for a, b in zip(_column(one, field), _column(other, field), strict=False))


def _in_step(one: list[Sample], other: list[Sample], field: str) -> bool:
    """The same values in the same order, and too varied for that to be chance."""
    return _agree(one, other, field) and surprise(_column(one[: len(other)], field)) > IMPROBABLE


def stable_fields(reference: Reading) -> list[str]:
    """Fields whose values, in any order, are the same in two in-process epochs."""
    first, second = reference.passes[:2]
    if not second.complete:
        fields = [field for field in _fields(first) if _agree(first.samples, second.samples, field)]
    else:
        fields = [
            f
            for f in _fields(first)
            if Counter(_column(first.samples, f)) == Counter(_column(second.samples, f))
        ]
    if not first.complete:
        return fields
    # New values after set_epoch are seeded noise, whose seed may well include the worker.
    other_epoch = reference.passes[-1].samples
    return [
        field for field in fields if set(_column(other_epoch, field)) <= set(_column(first.samples, field))
    ]


def _rows(seen: Pass) -> dict[str, tuple[int, int]]:
    totals: dict[str, tuple[int, int]] = {}
    for sample in seen.samples:
        for field, (count, hashed) in sample.rows.items():
            so_far = totals.get(field, (0, 0))
            totals[field] = so_far[0] + count, so_far[1] + hashed
    return totals


def _only_regrouped(seen: Pass, reference: Reading) -> bool:
    """A stream that batches for itself cuts other batches from the same rows in each worker."""
    ours, theirs, stable = _rows(seen), _rows(reference.passes[0]), stable_fields(reference)
    if fields := [field for field in theirs if field in stable]:
        return all(ours.get(field) == theirs[field] for field in fields)
    telling = [field for field in theirs if len(set(_column(reference.passes[0].samples, field))) != 1]
    return any(ours.get(field) == theirs[field] for field in telling)


def _compare_whole(reading: Reading, reference: Reading, workload: Workload) -> Finding | None:
    seen, (expected, again, *_) = reading.passes[0], reference.passes
    workers, got, wanted = reading.settings.num_workers, len(seen.samples), len(expected.samples)
    if seen.complete and _only_regrouped(seen, reference):
        return None
    fields = stable_fields(reference)
    varies = again.complete and (len(again.samples) != wanted or not fields)
    slack = 4 * math.sqrt(wanted) + workers if varies else 0
    ours, theirs = Counter(_identities(seen.samples, fields)), Counter(_identities(expected.samples, fields))
    count = f"{got:,}" if seen.complete else f"over {got:,}"
    story = f"{counted(workers, 'worker')} gave {count} samples, and in-process loading {wanted:,}."
    repeats = bool(fields) and any(ours[identity] > times for identity, times in theirs.items())
    strangers = ours.keys() - theirs.keys()
    if workers > 1 and repeats and not strangers and (len(theirs) > 1 or got > wanted):
        if got == wanted or (not seen.complete and got < wanted):
            story = f"{workers} workers gave some samples more often than in-process loading does."
        return hazards.duplicated_samples(story)
    if got > wanted + slack:
        return hazards.epoch_length_changes(story, workload)
    if seen.complete and got < wanted - slack:
        return hazards.lost_samples(story, workers)
    if strangers:
        blamed = [f for f in fields if set(_column(seen.samples, f)) - set(_column(expected.samples, f))]
        return hazards.samples_differ(reading.settings, blamed or fields, min(workers, 2))
    return None


def _overlap(shares: list[list[Sample]], field: str) -> bool:
    """Workers meet each other's samples far more often than their own: naturally equal ones would do both."""
    counts = [Counter(_column(share, field)) for share in shares]
    within = sum(n * (n - 1) // 2 for count in counts for n in count.values())
    across = sum(n * (n - 1) // 2 for n in sum(counts, Counter()).values()) - within
    pairs_within = sum(len(share) * (len(share) - 1) // 2 for share in shares)
    pairs_across = sum(len(a) * len(b) for a, b in itertools.combinations(shares, 2))
    if not pairs_within or not pairs_across:
        return False
    by_chance = math.log(pairs_across / (pairs_within + pairs_across))
    return within == 0 and -across * by_chance > 0.6 * IMPROBABLE


def _compare_in_order(reading: Reading, reference: Reading) -> Finding | None:
    """Where one field shows that a lone worker keeps the in-process order, the others must match too."""
    ours, theirs = reading.passes[0].samples, reference.passes[0].samples
    fields = stable_fields(reference)
    differing = [field for field in fields if not _agree(ours, theirs, field)]
    if differing and any(_in_step(ours, theirs, field) for field in fields):
        return hazards.samples_differ(reading.settings, differing)
    return None


def _second_epoch(reading: Reading, reference: Reading) -> Finding | None:
    """Persistent workers keep what `__iter__` did to the dataset, such as cutting it to a share."""
    (first, second, *_), (expected, *others) = reading.passes, reference.passes
    steady = [
        f
        for f in _fields(expected)
        if all(other.samples and _agree(expected.samples, other.samples, f) for other in others)
    ]
    changed = [f for f in steady if not all(_agree(first.of(w), second.of(w), f) for w in first.workers)]
    repeats_itself = len(steady) == len(_fields(expected)) and bool(steady)
    shrank = second.complete and len(second.samples) < len(first.samples) / 1.5 and bool(others[0].samples)
    if shrank or (changed and repeats_itself):
        return hazards.second_epoch_differs()
    return None


def _compare_beginnings(
    reading: Reading, reference: Reading | None, posed: Reading | None, workload: Workload
) -> Finding | None:
    seen, workers = reading.passes[0], reading.settings.num_workers
    shares = [seen.of(worker) for worker in seen.workers]
    one_of_many = posed.passes[0] if posed and posed.passes else None
    if workers < 2:
        return _compare_in_order(reading, reference) if reference else None
    if one_of_many is None or one_of_many.samples:  # else it plainly shards
        fields = [field for field in _fields(seen) if field not in reading.opaque]
        one, other = seen.of(0), seen.of(1)
        noise = set(fields) - set(stable_fields(reference)) if reference else set()
        told = [field for field in fields if field not in noise] or fields
        if other and all(_agree(one, other, f) for f in told) and any(_in_step(one, other, f) for f in told):
            return hazards.duplicated_samples(f"{workers} workers each gave the same samples.")
        # A field that the workers do not share makes their samples different ones, unless it is noise.
        extra = [one_of_many.samples] if one_of_many else []
        unique = [f for f in fields if len(set(_column(one, f))) == len(one)]
        overlapping = [f for f in unique if _overlap([*shares, *extra], f)]
        if overlapping and (noise.intersection(overlapping) or set(unique) - noise <= set(overlapping)):
            return hazards.duplicated_samples(f"{workers} workers gave many of the same samples.")
    length = workload.samples
    if length and seen.complete and len(seen.samples) > 1.5 * length + _PADDING:
        story = f"{workers} workers gave {len(seen.samples):,} samples, and its length is {length:,}."
        return hazards.epoch_length_changes(story, workload)
    if one_of_many and len(one_of_many.samples) > _PADDING and (length or one_of_many.complete):
        story = f"Even as one of a million workers, it gave {len(one_of_many.samples):,} samples."
        return hazards.epoch_length_changes(story, workload)
    return None


def _repetition(reading: Reading, reference: Reading) -> Iterator[Finding]:
    first, (expected, again, *later) = reading.passes[0], reference.passes
    generator = copied_generator(reading)
    moving = [f for f in _fields(expected) if not _agree(expected.samples, again.samples, f)]
    if generator and (fields := [f for f in moving if _in_step(first.of(0), first.of(1), f)]):
        yield hazards.repeated_randomness(fields, generator, "in every worker", Ban(min_workers=2))
    if len(reading.passes) < 2:
        return
    second = reading.passes[1]
    by_epoch = [f for f in _fields(expected) if later and not _agree(again.samples, later[0].samples, f)]
    frozen = [
        field
        for field in dict.fromkeys([*moving, *by_epoch])
        if all(_agree(first.of(w), second.of(w), field) for w in first.workers)
        and (
            _in_step(first.of(0), second.of(0), field)
            or _never_agrees(again, later[0] if later else expected, field)
        )
    ]
    persistent = reading.settings.persistent_workers
    if persistent and reading.sets_epoch and (frozen or (moving and missed_set_epoch(reading))):
        yield hazards.stale_epoch(reading)
    elif frozen and generator:
        yield hazards.repeated_randomness(frozen, generator, "in every epoch", Ban(persistent=persistent))
    elif frozen and not persistent:
        counters = [
            path for path, value in again.host_state.items() if expected.host_state.get(path, value) != value
        ]
        yield hazards.repeated_epoch(counters or advanced(reading))
    elif frozen and first.complete:  # else a counter at the end of __iter__ has had no chance
        yield hazards.repeated_randomness(frozen, None, "in every epoch", Ban(persistent=True))


def _never_agrees(one: Pass, other: Pass, field: str) -> bool:
    """As an epoch number does, which is constant within an epoch."""
    return set(_column(one.samples, field)).isdisjoint(_column(other.samples, field))


def judge(
    reading: Reading, reference: Reading | None, posed: Reading | None, workload: Workload
) -> Iterator[Finding]:
    if reference and reference.passes[0].complete:
        finding = _compare_whole(reading, reference, workload)
    else:
        finding = _compare_beginnings(reading, reference, posed, workload)
    if finding:
        yield finding
    if reference:
        yield from _repetition(reading, reference)
        has_second = reading.settings.persistent_workers and len(reading.passes) > 1
        if has_second and (finding := _second_epoch(reading, reference)):
            yield finding


def doubt(reading: Reading, reference: Reading, posed: Reading | None) -> str | None:
    if reading.passes[0].complete and reference.passes[0].complete:
        return (
            None
            if stable_fields(reference)
            else "every field is random, so only the samples' count was compared"
        )
    if reading.settings.num_workers > 1 and not (posed and posed.passes and not posed.passes[0].samples):
        return "the stream did not end and shows no sharding; if it is finite, each worker may give all of it"
    return "the stream is too long to count, so only its beginning was checked"
