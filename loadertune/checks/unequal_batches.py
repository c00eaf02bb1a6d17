"""Ranks end an epoch after different numbers of batches, which hangs DDP."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, FindingKind, Section, Settings, Trial, Workload


class UnequalBatches(Check):
    """Detects ranks whose epochs have different numbers of batches."""

    kind = FindingKind(
        code="unequal-batches",
        section=Section.RANKS,
        meaning="One rank's epoch has fewer batches than another's, so DDP would hang at its end.",
        rules_out="each worker count that causes the difference",
        fix="Stop every rank after the same number of batches.",
        level="problem",
        may_be_allowed=True,
    )

    def judge_batch_counts(self, counts: list[int]) -> Iterator[Finding]:
        """Yields a finding unless every rank has the same number of batches."""
        if len(set(counts)) > 1:
            yield self._unequal(counts, Settings())

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields a finding if the ranks, reading a stream to its end without workers, got unequal batches."""
        if not workload.stream:
            return
        for reference in evidence.references:
            epochs = [rank.passes[0] for rank in (reference, *reference.peers) if rank.passes]
            if all(epoch.complete for epoch in epochs):
                counts = [workload.batches_in(len(epoch.samples)) for epoch in epochs]
                yield from self.judge_batch_counts(counts)

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        """Yields a finding for each timed trial in which one rank's epoch ended before another's.

        Each worker of a stream ends on a short batch of its own, so a worker count can unbalance equal ranks.
        """
        if self.kind.code in known:
            return
        for trial in sorted(trials, key=lambda trial: trial.settings.num_workers):
            counts = [rank.batches for rank in trial.paces]
            if any(rank.complete and rank.batches < max(counts) for rank in trial.paces):
                yield self._unequal(counts, trial.settings)
                if trial.settings.num_workers == 0:
                    # The ranks differ even without workers, so no worker count is to blame.
                    return

    def _unequal(self, counts: list[int], settings: Settings) -> Finding:
        """Returns the finding for ranks with these batch counts. A nonzero worker count is ruled out."""
        fewest = min(counts)
        most = max(counts)
        opening = "Rank"
        bans = []
        if settings.num_workers > 0:
            opening = f"With {settings}, rank"
            bans.append(Ban(min_workers=settings.num_workers, max_workers=settings.num_workers))
        message = (
            f"{opening} {counts.index(fewest)} ends its epoch after {fewest:,} batches, and rank"
            f" {counts.index(most)} goes on to {most:,}. DDP would hang there. Stop every rank at one count."
        )
        return self.problem(message, *bans)
