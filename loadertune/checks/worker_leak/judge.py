"""Rules out workers that never restart, if the leak adds up to much over the run."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, FindingKind, Section, Settings, Workload
from loadertune.results.finding import NO_WORKERS
from loadertune.units import counted, format_bytes

_WORTH_RESTARTS = 256 << 20  # A run that leaks more bytes than this needs workers that restart.


class WorkerLeak(Check):
    """Detects a dataset that leaks memory with every sample, which only restarting workers gives back."""

    kind = FindingKind(
        code="worker-leak",
        section=Section.HARM,
        meaning=(
            "Loading keeps more memory with every sample, even one that was read before. Over the run, that"
            " adds up to more than 256 MB."
        ),
        rules_out="persistent workers. If you use workers now, `num_workers=0` is ruled out too",
        fix="Look for a list that grows, or a handle that is never closed.",
        level="problem",
        may_be_allowed=True,
    )

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True if the run has several epochs, and the workers' memory leak is yet to be measured.

        In a run of one epoch, restarting the workers would free nothing.
        """
        if workload.epochs < 2:
            return False
        finished = [reading for reading in evidence.readings if not reading.failure]
        return not any(self.name in reading.measurements for reading in finished)

    def make_probe(self) -> Probe:
        from loadertune.checks.worker_leak.probe import LeakProbe

        return LeakProbe()

    def judge_measurement(
        self, measurement: float, settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """Yields a finding that rules out persistent workers, if the leak is large over the whole run.

        The measurement is the number of bytes that a worker keeps for each sample.
        """
        epoch_bytes = measurement * workload.batches * workload.batch_samples
        run_bytes = epoch_bytes * workload.epochs
        if run_bytes <= _WORTH_RESTARTS:
            return
        message = (
            f"Loading keeps {format_bytes(measurement)} for each sample, even one that it has read before."
            f" That is {format_bytes(epoch_bytes)} an epoch, which only workers that restart give back, or"
            f" {format_bytes(run_bytes)} in {counted(workload.epochs, 'epoch')}. Look for a list that grows,"
            " or a file or decoder that is never closed."
        )
        bans = [Ban(persistent=True)]
        # In-process loading leaks too, but someone who has no workers today already lives with that.
        if workload.baseline.num_workers > 0:
            bans.append(NO_WORKERS)
        yield self.problem(message, *bans)
