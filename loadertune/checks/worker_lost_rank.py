"""Spawn and forkserver workers are in no process group, so a dataset that asks for its rank there fails."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.ranks import workers_overlap
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.reading import Reading
from loadertune.results import PICKLING, Ban, Failure, Finding, FindingKind, Section, Settings


class WorkerLostRank(Check):
    kind = FindingKind(
        code="worker-lost-rank",
        section=Section.RANKS,
        meaning="spawned workers are in no process group, so `get_rank()` raises or the code takes it for 0",
        rules_out="spawn and forkserver",
        fix="store the rank in `__init__`",
        level="problem",
    )

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterator[Finding]:
        if reading.settings.multiprocessing_context in PICKLING and workers_overlap(reading, reference):
            yield self._lost("the ranks read the same samples")

    def explain_failure(self, settings: Settings, failure: Failure) -> Finding | None:
        # Torch raises a bare ValueError, so only the text tells.
        asked_for_rank = "process group has not been initialized" in failure.message
        if asked_for_rank and settings.multiprocessing_context in PICKLING:
            return self._lost("asking torch.distributed raises an error")
        return None

    def explain_other_ranks(self, settings: Settings, finding: Finding) -> Finding | None:
        # A worker that knows no rank takes it for 0, which is right only on rank 0.
        if SAMPLES_DIFFER.matches(finding) and settings.multiprocessing_context in PICKLING:
            return self._lost("samples are wrong on every rank but 0")
        return None

    def _lost(self, symptom: str) -> Finding:
        message = (
            f"Under spawn and forkserver, {symptom}. Those workers are in no process group, so they cannot"
            " ask for their rank. Store it on the dataset in `__init__`."
        )
        return self.problem(message, Ban(contexts=PICKLING))
