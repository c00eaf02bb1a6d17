"""Rules out workers if a batch changed on its way from one."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, Settings, Workload
from loadertune.units import quoted


class ReusedBuffer(Check):
    """Detects a dataset or a collate function that writes every batch into the same buffer."""

    kind = SAMPLES_DIFFER

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True, since a buffer may be reused under any settings with workers."""
        return True

    def make_probe(self) -> Probe:
        from loadertune.checks.reused_buffer.probe import HandOverProbe

        return HandOverProbe()

    def judge_measurement(
        self, measurement: list[str], settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """Yields a finding that rules out workers, if any field of a batch changed after a worker sent it.

        The measurement names the fields that changed.
        """
        if measurement:
            message = (
                f"{quoted(measurement)} changed between leaving a worker and being used. "
                "The dataset or `collate_fn` probably writes every batch into one buffer. Return a copy."
            )
            yield self.problem(message, Ban())
