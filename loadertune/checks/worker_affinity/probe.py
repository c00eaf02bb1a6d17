"""Asks each worker which CPUs it may run on, once it has read a sample and so imported what it needs."""

from loadertune.checks.worker_affinity.judge import AllowedCpus
from loadertune.machine import processes
from loadertune.protocol.probing import Probe, ProbedFetch, ProbedLoader

WorkerCpus = tuple[int, tuple[int, ...]]  # A worker's id, and its CPUs.


class AffinityProbe(Probe):
    """Measures the CPU affinity of each worker."""

    def after_fetch(self, fetch: ProbedFetch) -> WorkerCpus | None:
        """Returns the worker's id and the CPUs that it may use, after its first fetch only."""
        if fetch.number > 0:
            return None
        cpus = processes.allowed_cores()
        if not cpus:
            # macOS has no affinity.
            return None
        return fetch.worker, tuple(cpus)

    def after_reading(self, probed: ProbedLoader, reports: list[WorkerCpus]) -> AllowedCpus:
        """Returns the CPUs that each worker last reported, and the number of CPUs that the job began with."""
        latest_by_worker = dict(reports)
        return AllowedCpus(list(latest_by_worker.values()), processes.cores_at_start())
