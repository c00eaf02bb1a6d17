"""A stream counts its own epochs, and restarted workers lose the count."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.randomness import advanced, copied_generators
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding


class RepeatedEpoch(Check):
    code = "repeated-epoch"

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        reading, reference = comparison.reading, comparison.reference
        if reference and comparison.frozen and not comparison.persistent and not copied_generators(reading):
            before, after = (seen.main_state for seen in reference.passes[:2])
            counters = [path for path, value in after.items() if before.get(path, value) != value]
            state = quoted(counters or advanced(reading)) or "its state"
            message = (
                "Workers that restart repeat the first epoch: `__iter__` advances"
                f" {state} in a copy that ends with the worker. Set the epoch from the training loop instead."
            )
            yield self.problem(message, Ban(persistent=False))
