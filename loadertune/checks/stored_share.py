"""`__iter__` cuts the dataset down to a worker's share, and a persistent worker cuts that again."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.streams import StreamComparison, agree, fields_in
from loadertune.results import Ban, Finding, Trial, Workload

_SHRUNK = 1.5  # times shorter than the first epoch; a second cut between two workers halves it


class StoredShare(Check):
    code = "samples-differ"

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        if not (comparison.reference and comparison.persistent and len(comparison.reading.passes) > 1):
            return
        (first, second, *_), (expected, *others) = comparison.reading.passes, comparison.reference.passes
        fields = fields_in(expected)
        is_steady = all(o.samples and agree(expected.samples, o.samples, f) for o in others for f in fields)
        changed = not all(agree(first.of(w), second.of(w), f) for w in first.workers for f in fields)
        shrank = second.complete and len(second.samples) < len(first.samples) / _SHRUNK and others[0].samples
        if shrank or (changed and is_steady):
            yield self._differs()

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        for trial in trials if workload.stream else ():
            first, *later = trial.epochs
            short = (first.batches - trial.settings.num_workers) / _SHRUNK
            if trial.settings.persistent_workers and any(e.complete and e.batches < short for e in later):
                yield self._differs()

    def _differs(self) -> Finding:
        message = (
            "Persistent workers give other samples in their second epoch than in their first. "
            "`__iter__` probably stores the worker's share on the dataset, and then splits that again."
            " Keep the share in a local variable."
        )
        return self.problem(message, Ban(persistent=True))
