"""`__iter__` cuts the dataset down to a worker's share, and a persistent worker cuts that again."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.streams import StreamComparison, agree, fields_in, workers_agree
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.reading import EpochRead
from loadertune.results import Ban, Finding, Trial, Workload

# An epoch has shrunk if it is this many times shorter than the first. Two workers' second cut halves it.
_SHRUNK = 1.5


class StoredShare(Check):
    """Detects an IterableDataset that stores its worker's part of the data, and splits that again."""

    kind = SAMPLES_DIFFER

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding if a stream's second epoch shrinks or changes only under persistent workers."""
        if comparison.reference is None or not comparison.persistent or len(comparison.reading.passes) < 2:
            return
        first, second, *_ = comparison.reading.passes
        expected, *later_expected = comparison.reference.passes
        fields = fields_in(expected)

        has_shrunk = second.complete and len(second.samples) < len(first.samples) / _SHRUNK
        can_be_read_twice = bool(later_expected[0].samples)
        has_changed = not all(workers_agree(first, second, field) for field in fields)
        is_steady_in_process = all(_repeats(expected, later, fields) for later in later_expected)
        if (has_shrunk and can_be_read_twice) or (has_changed and is_steady_in_process):
            yield self._differs()

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        """Yields a finding if a later timed epoch of persistent workers was far shorter than the first."""
        if not workload.stream:
            return
        for trial in trials:
            first, *later = trial.epochs
            too_few = (first.batches - trial.settings.num_workers) / _SHRUNK
            has_shrunk = any(epoch.complete and epoch.batches < too_few for epoch in later)
            if trial.settings.persistent_workers and has_shrunk:
                yield self._differs()

    def _differs(self) -> Finding:
        """Returns the finding that rules out persistent workers, whose first two epochs differ."""
        message = (
            "Persistent workers give other samples in their second epoch than in their first. "
            "`__iter__` probably stores the worker's share on the dataset, and then splits that again."
            " Keep the share in a local variable."
        )
        return self.problem(message, Ban(persistent=True))


def _repeats(first: EpochRead, later: EpochRead, fields: list[str]) -> bool:
    """Returns True if the later epoch has samples, and they equal the first epoch's in these fields."""
    return bool(later.samples) and all(agree(first.samples, later.samples, field) for field in fields)
