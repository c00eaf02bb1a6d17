"""Puts the data checks' readings together into findings."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from loadertune.diagnose import faults, hazards, indexed, ranks, streams
from loadertune.model.finding import Finding
from loadertune.model.reading import Reading
from loadertune.model.settings import PICKLING, Settings
from loadertune.model.workload import Workload

DATA_CODES = frozenset(
    {
        "duplicated-samples",
        "epoch-length-changes",
        "shared-handle",
        "repeated-randomness",
        "stale-epoch",
        "repeated-epoch",
        "samples-differ",
    }
)


@dataclass
class Evidence:
    readings: list[Reading] = field(default_factory=list)
    references: list[Reading] = field(default_factory=list)
    posed: Reading | None = None
    changed_by_worker_init: list[str] = field(default_factory=list)

    def reference_for(self, reading: Reading) -> Reading | None:
        """Preferably from the same host. Agreeing with another build is proof too, but differing is not."""
        good = [reference for reference in self.references if not reference.failure]
        return max(reversed(good), key=lambda reference: reference.host == reading.host, default=None)

    def seen_as(self, view: Callable[[Reading], Reading]) -> "Evidence":
        readings, references = list(map(view, self.readings)), list(map(view, self.references))
        return Evidence(readings, references, self.posed and view(self.posed), self.changed_by_worker_init)

    def reading_of(self, settings: Settings, workload: Workload) -> Reading | None:
        """One that vouches for these settings."""

        def essence(some: Settings) -> tuple[object, ...]:
            workers = some.num_workers if workload.stream else min(some.num_workers, 2)
            return workers, some.multiprocessing_context, some.persistent_workers, some.remedies

        matches = (r for r in reversed(self.readings) if essence(r.settings) == essence(settings))
        return next((reading for reading in matches if len(reading.passes) > 1), None)


def judge(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if reading.peers:
        return _judge_ranks(reading, evidence, workload)
    findings = list(_judge(reading, evidence, workload))
    risky = tuple(remedy for remedy in reading.settings.remedies if remedy in ("by-value", "one-thread"))
    if risky:
        settings = reading.settings.but(remedies=risky)
        return [
            hazards.blamed_on_remedies(f, settings) if f.code == "samples-differ" else f for f in findings
        ]
    return findings


def _judge_ranks(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if workload.stream:
        reference = evidence.reference_for(reading)
        if reference and (finding := ranks.overlap_from_workers(reading, reference)):
            return [finding]
        whole = replace(workload, samples=workload.samples and workload.samples * workload.ranks)
        return judge(ranks.pooled(reading), evidence.seen_as(ranks.pooled), whole)
    views = [functools.partial(ranks.of_rank, rank=rank) for rank in range(workload.ranks)]
    first, *others = (judge(view(reading), evidence.seen_as(view), workload) for view in views)
    elsewhere = [f for findings in others for f in findings if all(f.code != own.code for own in first)]
    if reading.settings.multiprocessing_context in PICKLING:  # a worker that knows no rank takes it for 0
        lost = ranks.worker_lost_rank("samples are wrong on every rank but 0")
        elsewhere = [lost if finding.code == "samples-differ" else finding for finding in elsewhere]
    return [*first, *elsewhere]


def _judge(reading: Reading, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
    if reading.moved_handles and reading.settings.num_workers > 1:
        yield hazards.shared_handle(reading)  # even if the race was not lost this time
        return
    if reading.failure:
        yield from faults.of_failure(reading.settings, reading.failure, fewer_worked=False)
        return
    if reading.garbled:
        yield hazards.garbled(reading)
    reference = evidence.reference_for(reading)
    if workload.stream:
        yield from streams.judge(reading, reference, evidence.posed, workload)
        return
    if reference is None and reading.settings.persistent_workers and reading.sets_epoch:
        restarting = reading.settings.but(persistent_workers=False)
        reference = next((r for r in evidence.readings if r.settings == restarting and r.passes), None)
    yield from indexed.judge(reading, reference)


def findings_of(evidence: Evidence, workload: Workload) -> list[Finding]:
    findings = [finding for reading in evidence.readings for finding in judge(reading, evidence, workload)]
    for reference in evidence.references:
        findings += ranks.of_reference(reference, workload)
        if reference.failure:
            findings += faults.of_failure(reference.settings, reference.failure, fewer_worked=False)
    if evidence.changed_by_worker_init:
        findings.append(hazards.needs_its_worker_init(evidence.changed_by_worker_init))
    if any(finding.code == "duplicated-samples" for finding in findings):
        findings = [finding for finding in findings if finding.code != "epoch-length-changes"]  # its symptom
    return merged(findings)


def merged(findings: list[Finding]) -> list[Finding]:
    """One for each code, in its first wording, ruling out all that any of them does."""
    by_code: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = by_code.setdefault((finding.code, finding.level), finding)
        bans = tuple(dict.fromkeys(first.bans + finding.bans))
        by_code[finding.code, finding.level] = replace(first, bans=bans)
    return list(by_code.values())


def doubt_about(settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
    """What could not be decided about these settings."""
    if not settings.num_workers:
        return None
    evidence = evidence.seen_as(ranks.pooled) if workload.stream and workload.ranks > 1 else evidence
    reading = evidence.reading_of(settings, workload)
    reference = reading and evidence.reference_for(reading)
    if reading is None or reference is None:
        return "there was no time to compare these settings' data with in-process loading"
    if reading.opaque:
        return f"{hazards.names(reading.opaque)} cannot be compared"
    return (
        streams.doubt(reading, reference, evidence.posed)
        if workload.stream
        else indexed.doubt(reading, reference)
    )
