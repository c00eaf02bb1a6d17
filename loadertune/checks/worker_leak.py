"""A process that loads keeps memory for every sample, and only its end frees that."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.model.reading import Evidence
from loadertune.model.units import counted, format_bytes
from loadertune.results import Ban, Finding, Workload
from loadertune.results.finding import NO_WORKERS

_WORTH_RESTARTS = 256 << 20  # in a run


class WorkerLeak(Check):
    code = "worker-leak"
    is_about_data = False

    def judge_references(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        each = max((reading.leak or 0.0 for reading in evidence.readings), default=0.0)
        epoch = each * workload.batches * workload.batch_samples
        if epoch * workload.epochs > _WORTH_RESTARTS:
            message = (
                f"Loading keeps {format_bytes(each)} for each sample, even one that it has read before. That"
                f" is {format_bytes(epoch)} an epoch, which only workers that restart give back, or"
                f" {format_bytes(epoch * workload.epochs)} in {counted(workload.epochs, 'epoch')}. Look for"
                " a list that grows, or a file or decoder that is never closed."
            )
            # Someone who loads in-process today lives with it already.
            yield self.problem(
                message, Ban(persistent=True), *[NO_WORKERS] * bool(workload.baseline.num_workers)
            )
