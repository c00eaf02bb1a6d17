"""Rules out several spawned workers for a stream that is too long to count, and that hashes a text."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing import ranks
from loadertune.findings.data import UNVERIFIED
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, Settings, Workload


class HashSeed(Check):
    """Detects an IterableDataset whose split may depend on Python's `hash()`, under spawn."""

    kind = UNVERIFIED

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True for a stream with several spawned workers, since only their `hash()` can disagree."""
        return workload.stream and _has_several_salts(settings)

    def make_probe(self) -> Probe:
        from loadertune.checks.hash_seed.probe import HashProbe

        return HashProbe()

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields `unverified` if the stream calls `hash()` on a string, which differs in each spawned worker.

        The finding rules out two or more spawned workers, except the count that the user already spawns.
        """
        doubt = self._doubt_from(evidence)
        if doubt is None:
            return
        own_count = None
        if _has_several_salts(workload.baseline):
            own_count = workload.baseline.num_workers
        ban = Ban(min_workers=2, contexts=("spawn",), unless_workers=own_count)
        yield UNVERIFIED.finding(f"Data unverified: {doubt}.", bans=[ban])

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause if several workers are spawned and the stream hashes a string, or else None."""
        if not _has_several_salts(settings):
            return None
        return self._doubt_from(evidence)

    def _doubt_from(self, evidence: Evidence) -> str | None:
        """Returns a clause that names the user's line that calls `hash()` on a string, or None.

        The call does not matter if a whole epoch was compared sample by sample, since a wrong split would
        show.
        """
        for reading in evidence.readings:
            place = reading.measurements.get(self.name)
            if place and reading.passes and not ranks.was_counted(reading, evidence):
                return (
                    f"{place} calls `hash()` on a text, which gives another number in each spawned worker. A"
                    " split by that number repeats some rows and loses others. Use `zlib.crc32` instead"
                )
        return None


def _has_several_salts(settings: Settings) -> bool:
    """Returns True if these settings start several workers that each are a new Python interpreter.

    Each new interpreter salts the `hash()` of strings with a random number of its own.
    """
    return settings.num_workers > 1 and settings.multiprocessing_context == "spawn"
