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
    kind = FindingKind(
        code="worker-leak",
        section=Section.HARM,
        meaning="reading the same sample again keeps taking memory, over 256 MB in the run",
        rules_out="persistent workers; no workers, if you have some now",
        fix="find the list that grows or the handle left open",
        level="problem",
        may_be_allowed=True,
    )

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """One measurement is enough. In a run of one epoch, restarting the workers would free nothing."""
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
        """The measurement is the number of bytes that a worker keeps for each sample."""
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
