"""A stream counts its own epochs, and restarted workers lose the count."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.randomness import advanced, copied_generators
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.findings.data import REPEATED_EPOCH
from loadertune.results import Ban, Finding
from loadertune.units import quoted


class RepeatedEpoch(Check):
    """Detects an IterableDataset that repeats its first epoch under workers that are not persistent."""

    kind = REPEATED_EPOCH

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding if epochs differ without workers, but are all equal with workers that restart."""
        if comparison.reference is None or comparison.persistent or not comparison.frozen:
            return
        if copied_generators(comparison.reading):
            # `RepeatedRandomness` reports this case, which has a cure.
            return
        before = comparison.reference.passes[0].main_state
        after = comparison.reference.passes[1].main_state
        counters = [path for path, value in after.items() if before.get(path, value) != value]
        changed = counters or advanced(comparison.reading)
        state = quoted(changed) or "its state"
        message = (
            "Workers that restart repeat the first epoch: `__iter__` advances"
            f" {state} in a copy that ends with the worker. Set the epoch from the training loop instead."
        )
        yield self.problem(message, Ban(persistent=False))
