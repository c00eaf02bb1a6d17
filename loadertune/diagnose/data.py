"""Runs every check over the readings."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from loadertune import remedies
from loadertune.checks import CHECKS
from loadertune.checks.comparing import indexed, ranks, streams
from loadertune.checks.repeated_randomness import RepeatedRandomness
from loadertune.checks.samples_differ import SamplesDiffer
from loadertune.checks.worker_lost_rank import WorkerLostRank
from loadertune.diagnose import failures, precautions
from loadertune.model.reading import Evidence, Reading
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding, Settings, Trial, Workload


def of_records(reading: Reading) -> list[Finding]:
    return [finding for check in CHECKS for finding in check.judge_record(reading)]


def judge(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if reading.peers:
        return _judge_ranks(reading, evidence, workload)
    findings = of_records(reading) or _compare(reading, evidence, workload)
    if workload.stream and not _could_verify_a_cure(reading, findings):
        return [_blaming_remedies(finding, reading.settings) for finding in findings]
    return [_with_its_cure(_blaming_remedies(f, reading.settings), reading.settings) for f in findings]


def _could_verify_a_cure(reading: Reading, findings: list[Finding]) -> bool:
    """A stream's generator may also keep the workers' shuffles alike, and only a whole epoch would show."""
    between_workers = (
        ban.min_workers > 1 for f in findings if f.code == RepeatedRandomness.code for ban in f.bans
    )
    return any(between_workers) and (reading.endless or reading.passes[0].complete)


def _blaming_remedies(finding: Finding, settings: Settings) -> Finding:
    suspects = remedies.changing_loading(settings)
    if finding.code == SamplesDiffer.code and (
        wrappers := [r.name for r in remedies.used_by(settings) if r.flag]
    ):
        suspects = tuple(wrappers)
    if finding.code != SamplesDiffer.code:
        suspects = tuple(
            remedy.name for remedy in remedies.used_by(settings) if finding.code in remedy.may_cause
        )
    message = f"With {' and '.join(suspects)}, the data was not the same, so that is not offered."
    return Finding(SamplesDiffer.code, message, bans=(Ban(0, remedies=suspects),)) if suspects else finding


def _with_its_cure(finding: Finding, settings: Settings) -> Finding:
    """Settings with the cure stay eligible until a reading with it shows the same fault."""
    if not (cure := remedies.cure_for(finding.code)):
        return finding
    if cure.name in settings.remedies:
        return replace(finding, bans=(Ban(remedies=(cure.name,)),))
    return replace(finding, bans=tuple(replace(ban, unless_remedy=cure.name) for ban in finding.bans))


def curable(findings: list[Finding]) -> tuple[str, ...]:
    """The codes whose cure is worth a try, or has worked."""
    cures = ((finding, remedies.cure_for(finding.code)) for finding in findings)
    return tuple(
        finding.code
        for finding, cure in cures
        if cure
        and Ban(remedies=(cure.name,)) not in finding.bans
        and (not finding.bans or any(ban.unless_remedy for ban in finding.bans))
    )


def _compare(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if reading.failure:
        return list(failures.of_failure(reading.settings, reading.failure, fewer_worked=False))
    reference = evidence.reference_for(reading)
    if workload.stream:
        stream = streams.StreamComparison(reading, evidence, workload)
        return [finding for check in CHECKS for finding in check.judge_stream(stream)]
    if reference is None and reading.settings.persistent_workers and reading.sets_epoch:
        restarting = reading.settings.but(persistent_workers=False)
        reference = next((r for r in evidence.readings if r.settings == restarting and r.passes), None)
    comparison = indexed.IndexedComparison(reading, reference)
    return [finding for check in CHECKS for finding in check.judge_indexed(comparison)]


def _judge_ranks(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    if workload.stream:
        reference, samples = evidence.reference_for(reading), workload.samples
        between = [f for check in CHECKS for f in check.judge_ranks(reading, reference)] if reference else []
        whole = workload.but(samples=samples and samples * workload.ranks)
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
    findings += _after_a_read(evidence, workload, findings)
    found = {finding.code for finding in findings}
    symptoms = {check.code for check in CHECKS if check.symptom_of in found}
    return merged([finding for finding in findings if finding.code not in symptoms])


def _after_a_read(evidence: Evidence, workload: Workload, known: list[Finding]) -> Iterator[Finding]:
    if (reading := evidence.after_a_read) is None:
        return
    # Reading a stream moves its counters on, so its samples would differ with good reason.
    is_comparable = reading.failure or not workload.stream
    findings = judge(reading, evidence, workload) if is_comparable else of_records(reading)
    codes = {finding.code for finding in known}
    yield from precautions.after_a_read([f for f in findings if f.bans and f.code not in codes], workload)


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
    if not remedies.could_change_the_data(settings):
        return None
    evidence = evidence.seen_as(ranks.pooled) if workload.stream and workload.ranks > 1 else evidence
    reading = evidence.reading_of(settings, workload)
    reference = reading and evidence.reference_for(reading)
    if reading is None or reference is None:
        return "there was no time to compare the data with in-process loading. A larger --budget settles it"
    if reading.opaque:
        return (
            f"{quoted(reading.opaque)} cannot be hashed, and so was not compared. To settle it, return it as"
            " an array or as bytes"
        )
    if workload.stream:
        return streams.doubt(reading, reference, evidence)
    return indexed.doubt(reading, reference)
