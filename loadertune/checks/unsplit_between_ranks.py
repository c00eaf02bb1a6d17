"""Several ranks read the same samples of a stream."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.ranks import overlapping_fields, workers_overlap
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import PICKLING, Ban, Finding, FindingKind, Section, Workload
from loadertune.units import quoted

_SPLITTING = "Store the rank in `__init__`, and split by rank before splitting by worker."


class UnsplitBetweenRanks(Check):
    """Detects an IterableDataset that gives the same samples to several ranks."""

    kind = FindingKind(
        code="unsplit-between-ranks",
        section=Section.RANKS,
        meaning="Several ranks read the same samples of an IterableDataset.",
        rules_out="workers, if the ranks overlap only when they have workers",
        fix="Split the samples by rank.",
        level="problem",
        may_be_allowed=True,
    )

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterator[Finding]:
        """Yields a finding if ranks read the same samples with forked workers, but not without workers.

        `WorkerLostRank` covers spawn and forkserver.
        """
        settings = reading.settings
        if settings.multiprocessing_context not in PICKLING and workers_overlap(reading, reference):
            message = (
                f"With {settings}, the ranks read the same samples: workers ignore the split between ranks."
                f" {_SPLITTING}"
            )
            yield self.problem(message, Ban(min_workers=min(settings.num_workers, 2)))

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields a finding if ranks read the same samples of a stream even without workers.

        No setting cures that, so the finding rules none out.
        """
        if not workload.stream:
            return
        for reference in evidence.references:
            if not reference.peers or not reference.passes:
                continue
            fields = overlapping_fields(reference, reference)
            if not fields:
                continue
            first_sample = reference.passes[0].samples[0]
            if len(fields) >= len(first_sample.values):
                message = (
                    "The ranks read the same samples, so an epoch trains on each of them several times."
                    " `__iter__` does not give each rank a share of its own."
                )
            else:
                message = (
                    f"The ranks' samples agree in {quoted(fields)}, and differ only where they are random."
                    " Unless those values repeat by design, `__iter__` does not give each rank its own share."
                )
            yield self.problem(f"{message} {_SPLITTING}")
