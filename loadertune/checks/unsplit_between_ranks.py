"""Several ranks read the same samples of a stream."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.ranks import overlapping_fields, workers_overlap
from loadertune.model.reading import Evidence, Reading
from loadertune.model.units import quoted
from loadertune.results import PICKLING, Ban, Finding, Workload

_SPLITTING = "Store the rank in `__init__`, and split by rank before splitting by worker."


class UnsplitBetweenRanks(Check):
    code = "unsplit-between-ranks"
    is_about_data = False

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterator[Finding]:
        settings, ban = reading.settings, Ban(min(reading.settings.num_workers, 2))
        if settings.multiprocessing_context not in PICKLING and workers_overlap(reading, reference):
            seen = f"With {settings}, the ranks read the same samples"
            yield self.problem(f"{seen}: workers ignore the split between ranks. {_SPLITTING}", ban)

    def judge_references(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """No setting cures this, so it rules none out."""
        for reference in evidence.references if workload.stream else ():
            if reference.peers and reference.passes and (fields := overlapping_fields(reference, reference)):
                message = (
                    "The ranks read the same samples, so an epoch trains on each of them several times."
                    " `__iter__` does not give each rank a share of its own."
                    if len(fields) >= len(reference.passes[0].samples[0].values)
                    else f"The ranks' samples agree in {quoted(fields)}, and differ only where they are"
                    " random. Unless those values repeat by design, `__iter__` does not give each rank its"
                    " own share."
                )
                yield self.problem(f"{message} {_SPLITTING}")
