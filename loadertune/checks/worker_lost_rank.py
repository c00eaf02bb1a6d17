"""Spawn and forkserver workers are in no process group, so a dataset that asks for its rank there fails."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.ranks import workers_overlap
from loadertune.model.reading import Reading
from loadertune.results import PICKLING, Ban, Failure, Finding, Settings


class WorkerLostRank(Check):
    code = "worker-lost-rank"
    is_about_data = False

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterator[Finding]:
        if reading.settings.multiprocessing_context in PICKLING and workers_overlap(reading, reference):
            yield self._lost("the ranks read the same samples")

    def behind_failure(self, settings: Settings, failure: Failure) -> Finding | None:
        asked = "process group has not been initialized" in failure.message  # torch raises a bare ValueError
        is_lost = asked and settings.multiprocessing_context in PICKLING
        return self._lost("asking torch.distributed raises an error") if is_lost else None

    def behind_other_ranks(self, settings: Settings, finding: Finding) -> Finding:
        """For a finding that rank 0 does not share: a worker that knows no rank takes it for 0."""
        is_lost = finding.code == "samples-differ" and settings.multiprocessing_context in PICKLING
        return self._lost("samples are wrong on every rank but 0") if is_lost else finding

    def _lost(self, symptom: str) -> Finding:
        message = (
            f"Under spawn and forkserver, {symptom}. Those workers are in no process group, so they cannot"
            " ask for their rank. Store it on the dataset in `__init__`."
        )
        return self.problem(message, Ban(contexts=PICKLING))
