"""Random values are the same in every worker, or in every epoch."""

from collections.abc import Iterator
from typing import Literal

from loadertune.checks.base import Check
from loadertune.checks.changing_state.report import report_in
from loadertune.checks.comparing.indexed import IndexedComparison, draws, fields_in, stable_fields
from loadertune.checks.comparing.randomness import (
    IMPROBABLE,
    copied_generators,
    generators_in_use,
    is_built_on_first_use,
    restarted_generators,
    surprise,
)
from loadertune.checks.comparing.streams import StreamComparison, in_step
from loadertune.findings.data import REPEATED_RANDOMNESS
from loadertune.protocol.reading import Evidence, Reading, Sample
from loadertune.results import Ban, Finding, Settings, Workload
from loadertune.units import quoted

Every = Literal["worker", "epoch"]  # This says whether values repeat in every worker, or in every epoch.
_SHUFFLING_CAVEAT = (
    " One that shuffles before the shares are taken must stay alike in all: give it `info.seed - info.id`."
)


class RepeatedRandomness(Check):
    """Detects random augmentation that is the same in every worker, or in every epoch."""

    kind = REPEATED_RANDOMNESS
    effect = "all draw the same random numbers"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        """Yields findings if worker 0's random values recur in worker 1, or in the next epoch."""
        reading = comparison.reading
        first, *later = reading.passes
        candidates = fields_in(first.samples)
        if _has_a_history(comparison.evidence):
            # A field that a counter drives repeats too, but it is not random.
            candidates = stable_fields(first)
        others: dict[Every, list[Sample]] = {"worker": first.of(1)}
        if later:
            others["epoch"] = later[0].of(0)

        for every, other in others.items():
            # Where a generator is known to repeat, any agreement counts. Otherwise it must be beyond chance.
            least_surprise = IMPROBABLE
            if _generators_with_equal_states(reading, every):
                least_surprise = 0.0
            fields = _repeating_fields(candidates, first.of(0), other, least_surprise)
            if fields:
                yield self._repeats(fields, reading, every)
            else:
                yield from self._unseen_repeats(reading, every, comparison.workload)

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields findings if a stream's random values are the same in two workers, or in two epochs."""
        reading = comparison.reading
        first = comparison.first
        generators = copied_generators(reading)
        if generators:
            fields = [field for field in comparison.varying if in_step(first.of(0), first.of(1), field)]
            if fields:
                yield self._repeats(fields, reading, "worker", _SHUFFLING_CAVEAT)

        # `StaleEpoch` reports persistent workers that miss a call of `set_epoch`.
        may_be_a_stale_epoch = comparison.persistent and reading.sets_epoch
        if comparison.frozen and not may_be_a_stale_epoch:
            if generators:
                yield self._repeats(comparison.frozen, reading, "epoch", _SHUFFLING_CAVEAT)
            elif comparison.persistent and not _may_count_at_its_end(comparison):
                message = (
                    f"Persistent workers give the same {quoted(comparison.frozen)} in every epoch, since they"
                    " keep the seed that they started with. Add a count of the epochs to the seed."
                )
                yield self.problem(message, Ban(persistent=True))

        # A stream's samples are hashed before they are collated, so they cannot show the collate's draws.
        for every in ("worker", "epoch"):
            yield from self._unseen_repeats(reading, every, comparison.workload)

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause if a generator in use has the same state in several workers or epochs, or None."""
        reading = evidence.reading_of(settings, workload)
        if reading is None:
            return None
        generators = _repeating_generators(reading, "worker", workload)
        if workload.epochs > 1:
            generators += _repeating_generators(reading, "epoch", workload)
        if not generators:
            return None
        distinct_generators = list(dict.fromkeys(generators))
        return (
            f"workers draw the same numbers from {quoted(distinct_generators)}, though no sample"
            " showed it. If a rare augmentation uses them, it repeats. To settle it, seed each worker's copy"
            " from `get_worker_info().seed`"
        )

    def _unseen_repeats(self, reading: Reading, every: Every, workload: Workload) -> Iterator[Finding]:
        """Yields a finding if a random generator's state repeats, although no sample showed repeated values.

        `every` says whether to compare workers or epochs. A state alone is weak evidence, so nothing is
        yielded if the finding would rule out the user's present settings.
        """
        generators = _repeating_generators(reading, every, workload)
        if generators:
            message = (
                f"The numbers that are drawn from {quoted(generators)} repeat in every {every}. Each worker"
                " needs a seed of its own, from `get_worker_info().seed`."
            )
            ban = _ban(reading, every)
            if not ban.covers(workload.baseline):
                yield self.problem(message, ban)

    def _repeats(self, fields: list[str], reading: Reading, every: Every, caveat: str = "") -> Finding:
        """Returns the finding for fields whose random values were seen to repeat, and names the generator."""
        generators = _generators_with_equal_states(reading, every) or copied_generators(reading)
        if generators and all(is_built_on_first_use(path, reading) for path in generators):
            origin = f"the same seed for {quoted(generators)}, which is built on first use"
        elif generators:
            origin = f"a copy of {quoted(generators)}"
        else:
            origin = "the same state: a generator of your own, or a fixed seed in `worker_init_fn`"
        message = (
            f"The random values in {quoted(fields)} repeat in every {every}. Each worker starts from"
            f" {origin}, and needs a seed of its own, from `get_worker_info().seed`.{caveat}"
        )
        return self.problem(message, _ban(reading, every))


def _ban(reading: Reading, every: Every) -> Ban:
    """Returns the settings to rule out, given that random values repeat in every worker or every epoch.

    For workers, that is two or more of them. For epochs, it is the `persistent_workers` value that was
    tested.
    """
    if every == "worker":
        return Ban(min_workers=2)
    return Ban(persistent=reading.settings.persistent_workers)


def _has_a_history(evidence: Evidence) -> bool:
    """Returns True if the check for changing state saw samples depend on earlier reads."""
    report = report_in(evidence)
    return report is not None and report.samples_have_a_history


def _may_count_at_its_end(comparison: StreamComparison) -> bool:
    """Returns True if the epoch was cut short, and the stream may count its epochs at the end of `__iter__`.

    Such a counter has had no chance to advance, so two equal epochs prove nothing.
    """
    report = report_in(comparison.evidence)
    return not comparison.first.complete and (report is None or report.counts_passes)


def _generators_with_equal_states(reading: Reading, every: Every) -> list[str]:
    """Returns the attribute paths of the random generators with equal states in two workers or epochs."""
    if every == "epoch":
        return restarted_generators(reading)
    if len(reading.passes[0].states) > 1:
        return copied_generators(reading)
    return []


def _repeating_generators(reading: Reading, every: Every, workload: Workload) -> list[str]:
    """Returns the paths of the generators that are in use, and that repeat in every worker or every epoch."""
    repeating = []
    for path in generators_in_use(reading):
        if path in _generators_with_equal_states(reading, every):
            repeating.append(path)
    if workload.stream:
        # A stream's own generator may have to be alike in all workers, so that they shuffle alike.
        return [path for path in repeating if path in reading.collate_generators]
    return repeating


def _repeating_fields(
    fields: list[str], one: list[Sample], other: list[Sample], least_surprise: float
) -> list[str]:
    """Returns the fields whose random values are the same in two lists of samples, `one` and `other`.

    A field's values must also vary enough between reads of an index that their `surprise` exceeds
    `least_surprise`. A constant field therefore never counts.
    """
    repeating = []
    for field in fields:
        their_draws = draws(other, field)
        all_agree = True
        total_surprise = 0.0
        for key, values in draws(one, field).items():
            pairs = list(zip(values, their_draws.get(key, ()), strict=False))
            if any(ours != theirs for ours, theirs in pairs):
                all_agree = False
            total_surprise += surprise(pairs)
        if all_agree and total_surprise > least_surprise:
            repeating.append(field)
    return repeating
