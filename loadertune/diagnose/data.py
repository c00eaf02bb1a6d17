"""Runs every check over the readings."""

import functools
from dataclasses import replace

from loadertune import remedies
from loadertune.checks import CHECKS
from loadertune.checks.comparing import indexed, ranks, streams
from loadertune.checks.samples_differ import SamplesDiffer
from loadertune.checks.worker_lost_rank import WorkerLostRank
from loadertune.diagnose import failures
from loadertune.model.reading import Evidence, Reading
from loadertune.model.units import quoted
from loadertune.model.workload import Workload
from loadertune.results import Ban, Finding, Settings, Trial


def of_records(reading: Reading) -> list[Finding]:
    return [finding for check in CHECKS for finding in check.judge_record(reading)]


def judge(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if reading.peers:
        return _judge_ranks(reading, evidence, workload)
    findings = of_records(reading) or _compare(reading, evidence, workload)
    if suspects := remedies.changing_loading(reading.settings):
        message = f"With {' and '.join(suspects)}, the data was not the same, so that is not offered."
        note = Finding(SamplesDiffer.code, message, bans=(Ban(remedies=suspects),))
        return [note if finding.code == note.code else finding for finding in findings]
    return findings


def _compare(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if reading.failure:
        return list(failures.of_failure(reading.settings, reading.failure, fewer_worked=False))
    reference = evidence.reference_for(reading)
    if workload.dataset.stream:
        stream = streams.StreamComparison(reading, reference, evidence.one_of_many, workload)
        return [finding for check in CHECKS for finding in check.judge_stream(stream)]
    if reference is None and reading.settings.persistent_workers and reading.sets_epoch:
        restarting = reading.settings.but(persistent_workers=False)
        reference = next((r for r in evidence.readings if r.settings == restarting and r.passes), None)
    comparison = indexed.IndexedComparison(reading, reference)
    return [finding for check in CHECKS for finding in check.judge_indexed(comparison)]


def _judge_ranks(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if workload.dataset.stream:
        reference, samples = evidence.reference_for(reading), workload.dataset.samples
        between = [f for check in CHECKS for f in check.judge_ranks(reading, reference)] if reference else []
        whole = workload.with_dataset(samples=samples and samples * workload.ranks)
        return between or judge(ranks.pooled(reading), evidence.seen_as(ranks.pooled), whole)
    views = [functools.partial(ranks.of_rank, rank=rank) for rank in range(workload.ranks)]
    first, *others = (judge(view(reading), evidence.seen_as(view), workload) for view in views)
    elsewhere = [f for findings in others for f in findings if all(f.code != own.code for own in first)]
    return [*first, *(WorkerLostRank().behind_other_ranks(reading.settings, f) for f in elsewhere)]


def findings_of(evidence: Evidence, workload: Workload) -> list[Finding]:
    findings = [finding for reading in evidence.readings for finding in judge(reading, evidence, workload)]
    for reference in evidence.references:
        if reference.failure:
            findings += failures.of_failure(reference.settings, reference.failure, fewer_worked=False)
    findings += [finding for check in CHECKS for finding in check.judge_references(evidence, workload)]
    found = {finding.code for finding in findings}
    symptoms = {check.code for check in CHECKS if check.symptom_of in found}
    return merged([finding for finding in findings if finding.code not in symptoms])


def of_trials(trials: list[Trial], workload: Workload, known: list[Finding]) -> list[Finding]:
    finished, codes = [trial for trial in trials if trial.ok], {finding.code for finding in known}
    return [finding for check in CHECKS for finding in check.judge_trials(finished, workload, codes)]


def merged(findings: list[Finding]) -> list[Finding]:
    """Merges findings with the same code: the first one's text, and all of their bans."""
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
    evidence = evidence.seen_as(ranks.pooled) if workload.dataset.stream and workload.ranks > 1 else evidence
    reading = evidence.reading_of(settings, workload)
    reference = reading and evidence.reference_for(reading)
    if reading is None or reference is None:
        return "there was no time to compare these settings' data with in-process loading"
    if reading.opaque:
        return f"{quoted(reading.opaque)} cannot be compared"
    if workload.dataset.stream:
        return streams.doubt(reading, reference, evidence.one_of_many)
    return indexed.doubt(reading, reference)
