"""Rules out the workers that would have to unpickle a dataset from which the script has read."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.findings.data import FORK_AFTER_READ
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import PICKLING, Ban, Finding, Settings, Workload


class PicklingAfterARead(Check):
    """Detects a dataset that can no longer be pickled once the script has read a sample from it."""

    kind = FORK_AFTER_READ

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True if the script may read a sample itself, and pickling after that is untested."""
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
        """Yields a finding that rules out spawn and forkserver, if reading left an unpicklable attribute.

        The measurement is a list with that attribute's path, and is empty if there is none.
        """
        reads = workload.own_reads
        if not measurement:
            return
        message = (
            f"Once {reads.place} has read a sample, `{measurement[0]}` cannot be pickled, so spawn and"
            " forkserver cannot start workers. Leave it out in `__getstate__`."
        )
        ban = Ban(contexts=PICKLING)
        if reads.when == "after-start":
            # Persistent workers start only once, and so before that read.
            ban = Ban(contexts=PICKLING, persistent=False)
        if not reads.is_sure:
            ban = ban.except_worker_count_of(workload.baseline)
        yield self.kind.finding(message, bans=[ban], level="problem")
