"""A worker overwrites a batch that it has already sent."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding


class ReusedBuffer(Check):
    code = "samples-differ"

    def judge_indexed(self, comparison: IndexedComparison | StreamComparison) -> Iterator[Finding]:
        if fields := comparison.reading.overwritten:
            message = (
                f"{quoted(fields)} changed between leaving a worker and being used. "
                "The dataset or `collate_fn` probably writes every batch into one buffer. Return a copy."
            )
            yield self.problem(message, Ban())

    judge_stream = judge_indexed
