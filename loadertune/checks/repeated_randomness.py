"""Random values are the same in every worker, or in every epoch."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, draws, fields_in
from loadertune.checks.comparing.randomness import IMPROBABLE, copied_generators, surprise
from loadertune.checks.comparing.streams import StreamComparison, in_step
from loadertune.model.reading import Reading, Sample
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding

_ORDER = (
    " One that shuffles before the shares are taken must stay alike in all: give it `info.seed - info.id`."
)


class RepeatedRandomness(Check):
    code = "repeated-randomness"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        reading = comparison.reading
        first, *later = reading.passes
        needed = 0.0 if copied_generators(reading) else IMPROBABLE
        if fields := _repeating(first.of(0), first.of(1), needed):
            yield self._repeats(fields, reading, "worker")
        if later and (fields := _repeating(first.of(0), later[0].of(0), needed)):
            yield self._repeats(fields, reading, "epoch")

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        reading, first, persistent = comparison.reading, comparison.first, comparison.persistent
        generators = copied_generators(reading)
        if generators and (fields := [f for f in comparison.varying if in_step(first.of(0), first.of(1), f)]):
            yield self._repeats(fields, reading, "worker", _ORDER)
        # In an epoch cut short, a counter at the end of __iter__ has had no chance to advance.
        is_to_blame = generators or (persistent and first.complete)
        if comparison.frozen and is_to_blame and not (persistent and reading.sets_epoch):
            yield self._repeats(comparison.frozen, reading, "epoch", _ORDER)

    def _repeats(self, fields: list[str], reading: Reading, every: str, caveat: str = "") -> Finding:
        generators = copied_generators(reading)
        cause = "the same state: a generator of your own, or a fixed seed in `worker_init_fn`"
        message = (
            f"The random values in {quoted(fields)} repeat in every {every}. Each worker starts from"
            f" {f'a copy of {quoted(generators)}' if generators else cause}, and needs a seed of its own,"
            f" from `get_worker_info().seed`.{caveat}"
        )
        return self.problem(
            message, Ban(2) if every == "worker" else Ban(persistent=reading.settings.persistent_workers)
        )


def _repeating(one: list[Sample], other: list[Sample], needed: float) -> list[str]:
    """Fields that vary from one read of an index to the next, and do so identically in both."""
    repeating = []
    for field in fields_in(one):
        ours, theirs = draws(one, field), draws(other, field)
        pairs = [list(zip(values, theirs.get(key, ()), strict=False)) for key, values in ours.items()]
        if all(a == b for pair in pairs for a, b in pair) and sum(map(surprise, pairs)) > needed:
            repeating.append(field)
    return repeating
