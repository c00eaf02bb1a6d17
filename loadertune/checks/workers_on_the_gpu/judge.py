"""Keeps `num_workers` from rising if the dataset or `collate_fn` uses CUDA inside workers.

Each such worker creates its own CUDA context, which takes a few hundred MB of GPU memory. loadertune times
loaders while the model is absent or idle, so it cannot tell how much GPU memory real training leaves free.
Adding workers could therefore make training run out of GPU memory, perhaps hours later.
"""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, FindingKind, Section, Settings, Workload

REFUSED_AFTER_A_FORK = "Cannot re-initialize CUDA in forked subprocess"


class WorkersOnTheGpu(Check):
    """Detects a dataset or a collate function that uses CUDA inside workers."""

    kind = FindingKind(
        code="workers-on-the-gpu",
        section=Section.HARM,
        meaning="Each worker initialises CUDA, which takes GPU memory that the model may need.",
        rules_out=(
            "more workers than you have now, a higher `prefetch_factor`, and persistent workers unless you"
            " have them already"
        ),
        fix="Move the GPU work into the training loop.",
        may_be_allowed=True,
    )

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True, since workers may use CUDA under any settings."""
        return True

    def make_probe(self) -> Probe:
        from loadertune.checks.workers_on_the_gpu.probe import CudaProbe

        return CudaProbe()

    def judge_measurement(
        self, measurement: bool, settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """Yields the finding if the measurement is True, which means that a worker has tried to use CUDA."""
        if measurement:
            yield self._finding(workload.baseline)

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields the finding if loading failed because a forked worker tried to initialise CUDA.

        A forked worker fails at the very call with which a spawned worker would make its CUDA context.
        """
        failures = [reading.failure for reading in evidence.readings if reading.failure]
        if any(REFUSED_AFTER_A_FORK in failure.message for failure in failures):
            yield self._finding(workload.baseline)

    def _finding(self, own: Settings) -> Finding:
        """Returns the finding that rules out whatever takes more GPU memory than the user's own settings.

        That is more workers, a higher `prefetch_factor`, and persistent workers unless the user has them
        already.
        """
        bans = [Ban(min_workers=own.num_workers + 1)]
        if own.num_workers:
            # The queued batches may be on the GPU too.
            bans.append(Ban(min_prefetch=own.prefetch_factor + 1))
        if own.num_workers and not own.persistent_workers:
            # Workers that persist would keep their contexts while another loader's workers make theirs.
            bans.append(Ban(persistent=True))
        message = (
            "Loading uses CUDA, so each worker takes some hundred MB of GPU memory. Trials cannot tell"
            f" whether that fits beside your model, so num_workers stays at most {own.num_workers}. Move that"
            " work into the training loop."
        )
        return self.problem(message, *bans)
