"""Reports the data as unverified if the other checks could not inspect the dataset or its samples."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.checks.base import Check, unverified
from loadertune.checks.comparing import indexed
from loadertune.findings.data import UNVERIFIED
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import PICKLING, Finding, Settings, Workload

_NO_COMPARABLE_FIELD = (
    "no field can be hashed to the same value twice, so it is unknown whether spawn and forkserver workers"
    " give the same data. To settle it, return the index too, or draw from a generator that is seeded"
)


class NotCompared(Check):
    """Detects a dataset that is too large to search, or whose samples have no field that can be compared."""

    kind = UNVERIFIED

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields an `unverified` finding if loading without workers showed that the data cannot be checked.

        Either the dataset holds too many objects to search, or its samples have no field that can be
        compared.
        """
        for reference in evidence.references:
            if reference.unsearched is not None:
                yield unverified(_too_large(reference.unsearched), workload, min_workers=1)
            elif _has_nothing_to_compare(reference, workload):
                # A forked worker's copy is exact, so only a copy that is pickled can differ unseen.
                finding = unverified(_NO_COMPARABLE_FIELD, workload, min_workers=1)
                bans = tuple(replace(ban, contexts=PICKLING) for ban in finding.bans)
                yield replace(finding, bans=bans)

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause that says why these settings' data could not be compared, or None if it could."""
        is_pickled = settings.multiprocessing_context in PICKLING
        for reference in evidence.references:
            if reference.unsearched is not None:
                return _too_large(reference.unsearched)
            if is_pickled and _has_nothing_to_compare(reference, workload):
                return _NO_COMPARABLE_FIELD
        return None


def _too_large(path: str) -> str:
    """Returns a clause that says that the attribute at `path` holds too many objects to inspect."""
    holder = f"`{path}`" if path else "the dataset"
    return f"{holder} holds too many datasets, transforms or generators to search them all"


def _has_nothing_to_compare(reference: Reading, workload: Workload) -> bool:
    """Returns True if every field of a map-style dataset's samples is random or cannot be hashed."""
    if workload.stream or not reference.passes:
        return False
    stable = indexed.stable_fields(reference.passes[0])
    return set(stable) <= set(reference.opaque)
