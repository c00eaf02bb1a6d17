"""Random values are the same in every worker, or in every epoch."""

from collections.abc import Iterator
from typing import Literal

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, draws, fields_in
from loadertune.checks.comparing.randomness import IMPROBABLE, copied_generators, surprise
from loadertune.checks.comparing.streams import StreamComparison, in_step
from loadertune.findings.data import REPEATED_RANDOMNESS
from loadertune.protocol.reading import Reading, Sample
from loadertune.results import Ban, Finding
from loadertune.units import quoted

_ORDER = (
    " One that shuffles before the shares are taken must stay alike in all: give it `info.seed - info.id`."
)


class RepeatedRandomness(Check):
    kind = REPEATED_RANDOMNESS
    effect = "all draw the same random numbers"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        reading = comparison.reading
        first, *later = reading.passes
        # Where a generator is known to be copied, any agreement counts. Otherwise it must be beyond chance.
        least_surprise = 0.0 if copied_generators(reading) else IMPROBABLE
        fields = _repeating_fields(first.of(0), first.of(1), least_surprise)
        if fields:
            yield self._repeats(fields, reading, "worker")
        if later:
            fields = _repeating_fields(first.of(0), later[0].of(0), least_surprise)
            if fields:
                yield self._repeats(fields, reading, "epoch")

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        reading = comparison.reading
        first = comparison.first
        generators = copied_generators(reading)
        if generators:
            fields = [field for field in comparison.varying if in_step(first.of(0), first.of(1), field)]
            if fields:
                yield self._repeats(fields, reading, "worker", _ORDER)
        # In an epoch cut short, a counter at the end of __iter__ has had no chance to advance.
        is_to_blame = generators or (comparison.persistent and first.complete)
        may_be_a_stale_epoch = comparison.persistent and reading.sets_epoch
        if comparison.frozen and is_to_blame and not may_be_a_stale_epoch:
            yield self._repeats(comparison.frozen, reading, "epoch", _ORDER)

    def _repeats(
        self, fields: list[str], reading: Reading, every: Literal["worker", "epoch"], caveat: str = ""
    ) -> Finding:
        generators = copied_generators(reading)
        if generators:
            origin = f"a copy of {quoted(generators)}"
        else:
            origin = "the same state: a generator of your own, or a fixed seed in `worker_init_fn`"
        message = (
            f"The random values in {quoted(fields)} repeat in every {every}. Each worker starts from"
            f" {origin}, and needs a seed of its own, from `get_worker_info().seed`.{caveat}"
        )
        if every == "worker":
            return self.problem(message, Ban(min_workers=2))
        return self.problem(message, Ban(persistent=reading.settings.persistent_workers))


def _repeating_fields(one: list[Sample], other: list[Sample], least_surprise: float) -> list[str]:
    """Returns the fields that vary from one read of an index to the next, and do so identically in both."""
    repeating = []
    for field in fields_in(one):
        their_draws = draws(other, field)
        all_agree = True
        total_surprise = 0.0
        for key, values in draws(one, field).items():
            pairs = list(zip(values, their_draws.get(key, ()), strict=False))
            all_agree &= all(ours == theirs for ours, theirs in pairs)
            total_surprise += surprise(pairs)
        if all_agree and total_surprise > least_surprise:
            repeating.append(field)
    return repeating
