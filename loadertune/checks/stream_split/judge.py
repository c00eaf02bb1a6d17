"""Rules out several workers for a stream, unless its epoch was counted or its split was shown."""

from collections.abc import Iterator

from loadertune.checks.base import Check, unverified
from loadertune.checks.comparing import ranks, streams
from loadertune.findings.data import DUPLICATED_SAMPLES, EPOCH_LENGTH_CHANGES, SHUFFLE_ALIKE, UNVERIFIED
from loadertune.protocol.reading import Evidence, Reading
from loadertune.protocol.split import Habit, Limit, Split
from loadertune.results import Ban, Finding, Settings, Workload
from loadertune.units import listed

_MOST_LISTED_WORKERS = 256  # Worker counts are ruled out one by one up to this number.
# Each text says what goes wrong if a worker counts rows for itself. The variable's name fills the braces.
_EFFECTS_OF_HABITS = {
    Habit.SKIPS: "each worker skips the first rows of its own share, in {}. Skip them before the split",
    Habit.DROPS_REPEATS: (
        "each worker drops only the repeats within its own share, through {}. Drop them before the split"
    ),
    Habit.SCHEDULES: (
        "samples depend on {}, which counts only the worker's own rows. Use the row's place in the whole"
        " stream"
    ),
}
_COUNT_IT = "To settle it, run once on a few thousand rows, or with a --budget of 20 times an epoch"


class StreamSplit(Check):
    """Judges how an IterableDataset that is too long to read whole splits its rows between workers."""

    kind = UNVERIFIED

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields the faults in how a long stream is split between workers, and `unverified` for a doubt.

        Both come from a test with simulated workers. It counts only if a whole epoch with several real
        workers could not be compared.
        """
        if not workload.stream or not evidence.references:
            return
        with_several_workers = _with_several_workers(evidence)
        uncounted = [reading for reading in with_several_workers if _needs_proof(reading, evidence)]
        if not uncounted:
            return
        faults = list(_faults_of(evidence.split or Split(), workload))
        yield from faults
        doubt = _doubt_about(evidence.split)
        if doubt and not any(fault.rules_out(uncounted[0].settings) for fault in faults):
            yield unverified(doubt, workload, min_workers=2)

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause if these settings split a stream in a way that is not verified, or else None."""
        reading = evidence.reading_of(settings, workload)
        if not workload.stream or settings.num_workers < 2 or reading is None:
            return None
        if not _needs_proof(reading, evidence):
            return None
        return _doubt_about(evidence.split)


def _with_several_workers(evidence: Evidence) -> list[Reading]:
    """Returns the readings that had two or more workers, and that gave samples."""
    return [reading for reading in evidence.readings if reading.passes and reading.settings.num_workers > 1]


def _needs_proof(reading: Reading, evidence: Evidence) -> bool:
    """Returns True if these workers' whole epoch was not compared, so the stream's split needs a test."""
    return not ranks.was_counted(reading, evidence)


def _doubt_about(split: Split | None) -> str | None:
    """Returns a clause on what is still unknown about the stream's split between workers, or None.

    `split` is the outcome of the test with simulated workers, or None if that test has not run.
    """
    if split is None:
        return "there was no time to test how the stream is split. A larger --budget settles it"
    if split.limit is not None and not split.limit.is_reached:
        return (
            f"each worker stops after {_limit_in_words(split.limit)}. If the stream has more, the epoch grows"
            " with the workers. Divide the limit between them"
        )
    if split.own_tally is not None:
        tally = split.own_tally
        place = f" ({tally.place})" if tally.place else ""
        template = _EFFECTS_OF_HABITS[tally.habit]
        return template.format(f"`{tally.name}`{place}")
    if split.doubt:
        return f"{split.doubt}. {_COUNT_IT}"
    return None


def _faults_of(split: Split, workload: Workload) -> Iterator[Finding]:
    """Yields a finding for each fault that the test of the stream's split has proved."""
    several = Ban(min_workers=2)
    if split.has_own_orders:
        cause = "Each takes a share, but of an order of its own."
        message = f"Workers give many of the same samples. {cause} {SHUFFLE_ALIKE}."
        yield DUPLICATED_SAMPLES.finding(message, bans=[several])
    if split.overlaps:
        message = "Workers give many of the same samples. Their shares overlap, so check where each one ends."
        yield DUPLICATED_SAMPLES.finding(message, bans=[several])
    if split.split_twice_at:
        yield EPOCH_LENGTH_CHANGES.finding(_split_twice(split.split_twice_at), bans=[several])
    if split.limit is not None and split.limit.is_reached:
        message = (
            f"Each worker stops after {_limit_in_words(split.limit)}, so the epoch grows with the workers."
            " Divide the limit between them, or apply it before the shares are taken."
        )
        yield streams.growing_epoch(message, workload)
    if split.rounded_units:
        yield from _lost_remainders(split.rounded_units)


def _split_twice(places: tuple[str, ...]) -> str:
    """Returns the message for a stream whose code splits it between workers at each of these places."""
    return (
        f"The stream is split between workers twice, by {listed(list(places))}, so each worker keeps only a"
        " part of its share. Remove the second split."
    )


def _limit_in_words(limit: Limit) -> str:
    """Returns a limit for a message, such as "1,000 items (data.py:7)"."""
    place = f" ({limit.place})" if limit.place else ""
    return f"{limit.items:,} items{place}"


def _lost_remainders(units: int) -> Iterator[Finding]:
    """Yields the finding for a stream that gives each worker `units // num_workers` files or rows.

    It rules out every worker count that does not divide `units`, since the remainder would be lost.
    """
    highest_listed = min(units, _MOST_LISTED_WORKERS)
    bans = []
    for workers in range(2, highest_listed + 1):
        if units % workers != 0:
            bans.append(Ban(min_workers=workers, max_workers=workers))
    bans.append(Ban(min_workers=highest_listed + 1))
    message = (
        f"The stream deals out {units:,} parts and rounds each share down, so a worker count that does not"
        " divide that loses the rest. Take every `info.num_workers`-th part from `info.id` on instead."
    )
    yield EPOCH_LENGTH_CHANGES.finding(message, bans=bans)
