"""Rules out the workers that would have to unpickle a dataset from which the script has read."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.findings.data import FORK_AFTER_READ
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import PICKLING, Ban, Finding, Settings, Workload


class PicklingAfterARead(Check):
    kind = FORK_AFTER_READ

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """One measurement is enough, and it matters only for a script that may read a sample."""
        if not workload.own_reads.place:
            return False
        finished = [reading for reading in evidence.readings if not reading.failure]
        return not any(self.name in reading.measurements for reading in finished)

    def make_probe(self) -> Probe:
        from loadertune.checks.pickling_after_a_read.probe import PicklingProbe

        return PicklingProbe()

    def judge_measurement(
        self, measurement: list[str], settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """The measurement names the attribute that no longer pickles, if there is one."""
        reads = workload.own_reads
        if not measurement:
            return
        message = (
            f"Once {reads.place} has read a sample, `{measurement[0]}` cannot be pickled, so spawn and"
            " forkserver cannot start workers. Leave it out in `__getstate__`."
        )
        ban = Ban(contexts=PICKLING, persistent=False if reads.when == "after-start" else None)
        if not reads.is_sure:
            ban = ban.sparing(workload.baseline)
        yield self.kind.finding(message, bans=[ban], level="problem")
