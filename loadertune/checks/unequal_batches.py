"""Ranks end an epoch after different numbers of batches, which hangs DDP."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.model.reading import Evidence
from loadertune.results import Ban, Finding, Settings, Trial, Workload


class UnequalBatches(Check):
    code = "unequal-batches"
    is_about_data = False

    def judge_references(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        for reference in evidence.references if workload.stream else ():
            epochs = [rank.passes[0] for rank in (reference, *reference.peers) if rank.passes]
            if all(epoch.complete for epoch in epochs):
                yield from self.judge_counts([workload.batches_in(len(epoch.samples)) for epoch in epochs])

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        """Each worker ends on a short batch of its own, so a worker count can unbalance equal ranks."""
        for trial in () if self.code in known else sorted(trials, key=lambda t: t.settings.num_workers):
            counts = [rank.batches for rank in trial.paces]
            if any(rank.complete and rank.batches < max(counts) for rank in trial.paces):
                yield from self.judge_counts(counts, trial.settings)
                if not trial.settings.num_workers:
                    return  # no setting cures it

    def judge_counts(self, counts: list[int], settings: Settings | None = None) -> Iterator[Finding]:
        if len(set(counts)) > 1:
            fewest, most, workers = min(counts), max(counts), settings.num_workers if settings else 0
            message = (
                f"{f'With {settings}, r' if workers else 'R'}ank {counts.index(fewest)} ends its epoch after"
                f" {fewest:,} batches, and rank {counts.index(most)} goes on to {most:,}. DDP would hang"
                " there. Stop every rank at one count."
            )
            yield self.problem(message, *[Ban(workers, workers)] * bool(workers))
