"""A part of the dataset, or all of a sample, was beyond what the other checks can look at."""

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
    kind = UNVERIFIED

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        for reference in evidence.references:
            if reference.unsearched is not None:
                yield unverified(_too_large(reference.unsearched), workload, min_workers=1)
            elif _has_nothing_to_compare(reference, workload):
                # A forked worker's copy is exact, so only a copy that is pickled can differ unseen.
                finding = unverified(_NO_COMPARABLE_FIELD, workload, min_workers=1)
                yield replace(finding, bans=tuple(replace(ban, contexts=PICKLING) for ban in finding.bans))

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        is_pickled = settings.multiprocessing_context in PICKLING
        for reference in evidence.references:
            if reference.unsearched is not None:
                return _too_large(reference.unsearched)
            if is_pickled and _has_nothing_to_compare(reference, workload):
                return _NO_COMPARABLE_FIELD
        return None


def _too_large(path: str) -> str:
    holder = f"`{path}`" if path else "the dataset"
    return f"{holder} holds too many datasets, transforms or generators to search them all"


def _has_nothing_to_compare(reference: Reading, workload: Workload) -> bool:
    if workload.stream or not reference.passes:
        return False
    return set(indexed.stable_fields(reference.passes[0])) <= set(reference.opaque)
