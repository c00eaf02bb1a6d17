"""Reports workers that all share one core, although the job may use more."""

from collections.abc import Iterator
from dataclasses import dataclass

from loadertune.checks.base import Check
from loadertune.findings.data import WORKER_AFFINITY
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Finding, Settings, Workload
from loadertune.units import listed

_CPUS_OF_ONE_CORE = 2  # With hyper-threading, one core has two CPU numbers.


@dataclass(frozen=True)
class AllowedCpus:
    """The CPU affinity of each worker, and the number of CPUs that the job was given."""

    of_workers: list[tuple[int, ...]]  # The CPUs that each worker may run on.
    count_at_start: int  # The trial process had this many CPUs, before any library could change that.


class WorkerAffinity(Check):
    """Detects workers that are all pinned to the same core."""

    kind = WORKER_AFFINITY

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True for several workers, since only then can workers compete for one core."""
        return settings.num_workers > 1

    def make_probe(self) -> Probe:
        from loadertune.checks.worker_affinity.probe import AffinityProbe

        return AffinityProbe()

    def judge_measurement(
        self, measurement: AllowedCpus, settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """Yields a finding if every worker may run only on the same single core, and the job has more."""
        are_all_alike = len(measurement.of_workers) > 1 and len(set(measurement.of_workers)) == 1
        if not are_all_alike:
            return
        cpus = measurement.of_workers[0]
        if len(cpus) > _CPUS_OF_ONE_CORE or len(cpus) >= measurement.count_at_start:
            return
        numbers = listed([str(cpu) for cpu in cpus])
        yield self.problem(
            f"Every worker is held to CPU {numbers}, though the job may use {measurement.count_at_start}."
            " That is usually an OpenMP runtime: look at OMP_PROC_BIND and KMP_AFFINITY."
        )
