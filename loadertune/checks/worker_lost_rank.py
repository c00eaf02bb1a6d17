"""Spawn and forkserver workers are in no process group, so a dataset that asks for its rank there fails."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.ranks import workers_overlap
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.reading import Reading
from loadertune.results import PICKLING, Ban, Failure, Finding, FindingKind, Section, Settings


class WorkerLostRank(Check):
    """Detects a dataset that asks torch.distributed for its rank inside a spawn or forkserver worker."""

    kind = FindingKind(
        code="worker-lost-rank",
        section=Section.RANKS,
        meaning=(
            "Spawn and forkserver workers belong to no process group. In them, `get_rank()` raises an error,"
            " or your code falls back to rank 0."
        ),
        rules_out="spawn and forkserver",
        fix="Store the rank on the dataset in `__init__`.",
        level="problem",
    )

    def judge_ranks(self, reading: Reading, reference: Reading) -> Iterator[Finding]:
        """Yields a finding if ranks read the same samples only once they have spawn or forkserver workers."""
        if reading.settings.multiprocessing_context in PICKLING and workers_overlap(reading, reference):
            yield self._lost("the ranks read the same samples")

    def explain_failure(self, settings: Settings, failure: Failure) -> Finding | None:
        """Returns this check's finding if a spawn or forkserver worker failed for lack of a process group."""
        # Torch raises a bare ValueError, so only the text tells.
        asked_for_rank = "process group has not been initialized" in failure.message
        if asked_for_rank and settings.multiprocessing_context in PICKLING:
            return self._lost("asking torch.distributed raises an error")
        return None

    def explain_other_ranks(self, settings: Settings, finding: Finding) -> Finding | None:
        """Returns this check's finding if spawn or forkserver workers are wrong on every rank but 0."""
        # A worker that knows no rank takes it for 0, which is right only on rank 0.
        if SAMPLES_DIFFER.matches(finding) and settings.multiprocessing_context in PICKLING:
            return self._lost("samples are wrong on every rank but 0")
        return None

    def _lost(self, symptom: str) -> Finding:
        """Returns the finding that rules out spawn and forkserver. `symptom` says what was seen."""
        message = (
            f"Under spawn and forkserver, {symptom}. Those workers are in no process group, so they cannot"
            " ask for their rank. Store it on the dataset in `__init__`."
        )
        return self.problem(message, Ban(contexts=PICKLING))
