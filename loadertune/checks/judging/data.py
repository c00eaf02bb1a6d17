"""Runs every check over the readings, and decides whether a remedy of ours is to blame for a fault."""

import functools
import itertools
from dataclasses import replace

from loadertune import remedies
from loadertune.checks import CHECKS
from loadertune.checks.comparing import indexed, ranks, streams
from loadertune.checks.judging import failures, harms
from loadertune.checks.judging.merging import merged
from loadertune.findings import table
from loadertune.findings.data import REMEDY_REJECTED, REPEATED_RANDOMNESS, SAMPLES_DIFFER
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import Ban, Finding, Settings, Trial, Workload
from loadertune.units import listed

# A finding that belongs to no single reading is treated as if it had shown under these settings.
_TWO_WORKERS = Settings(2, "fork")


def findings_of(evidence: Evidence, workload: Workload) -> list[Finding]:
    """Runs every check over the samples and measurements that were gathered, and returns the findings.

    Findings with the same code are merged, and a fault that is only a symptom of another finding is left out.
    """
    of_all_readings: list[Finding] = []
    for check in CHECKS:
        of_all_readings += check.judge_evidence(evidence, workload)
    faults_by_reading = [_faults(reading, evidence, workload) for reading in evidence.readings]
    causes = list(itertools.chain(of_all_readings, *faults_by_reading))

    findings: list[Finding] = []
    for reading, faults in zip(evidence.readings, faults_by_reading, strict=True):
        unexplained = []
        for fault in faults:
            if not _is_a_symptom(fault, reading.settings, causes, workload):
                unexplained.append(fault)
        findings += _with_remedies(unexplained, reading, workload)
    for reference in evidence.references:
        if reference.failure:
            findings += failures.of_failure(reference.settings, reference.failure, fewer_worked=False)
    for finding in of_all_readings:
        if not _is_a_symptom(finding, _TWO_WORKERS, causes, workload):
            findings.append(finding)
    findings += _only_after_a_read(evidence, workload, [*findings, *causes])
    return merged(findings)


def _is_a_symptom(fault: Finding, settings: Settings, causes: list[Finding], workload: Workload) -> bool:
    """Returns True if another finding accounts for this fault, which showed under these settings."""
    own = workload.baseline
    for cause in causes:
        explains_it = fault.code in table.kind_of(cause).explains and cause.rules_out(settings)
        # A cause that spares the user's own settings must not hide a fault in them.
        hides_nothing = cause.rules_out(own) or not fault.rules_out(own)
        if explains_it and hides_nothing:
            return True
    return False


def of_trials(trials: list[Trial], workload: Workload, known: list[Finding]) -> list[Finding]:
    """Returns the findings from the timed epochs that succeeded. The checks are told the `known` ones."""
    finished = [trial for trial in trials if trial.ok]
    known_codes = {finding.code for finding in known}
    findings: list[Finding] = []
    for check in CHECKS:
        findings += check.judge_trials(finished, workload, known_codes)
    return findings


def _faults(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns what is wrong in one reading, which is a few short passes over the dataset with workers.

    The cause may be the dataset, or a remedy (extra code that loadertune adds to the loader).
    """
    spoiling = spoiling_faults(reading, workload)
    if spoiling:
        return spoiling
    faults = _measured_faults(reading, workload, spoiling=False)
    faults += sample_faults(reading, evidence, workload)
    return sorted(faults, key=_place_among_the_checks)


def _place_among_the_checks(fault: Finding) -> int:
    """Returns the index in `CHECKS` of the first check with this finding's code, or -1 if none has it.

    This is the key by which findings are sorted for display.
    """
    for place, check in enumerate(CHECKS):
        if check.kind.code == fault.code:
            return place
    return -1


def spoiling_faults(reading: Reading, workload: Workload) -> list[Finding]:
    """Returns the faults, such as a shared file handle, that make it pointless to compare the samples.

    `reading` is a few short passes with workers. If those failed, such a fault also counts as the reason.
    """
    return reading.hazards + _measured_faults(reading, workload, spoiling=True)


def _measured_faults(reading: Reading, workload: Workload, spoiling: bool) -> list[Finding]:
    """Returns what the checks find in their probes' measurements from this reading, on every rank.

    `spoiling` selects either the checks whose faults make a reading's samples meaningless, or all the others.
    """
    faults: list[Finding] = []
    for check in CHECKS:
        if check.spoils_the_reading != spoiling:
            continue
        for of_rank in (reading, *reading.peers):
            if check.name in of_rank.measurements:
                measurement = of_rank.measurements[check.name]
                faults += check.judge_measurement(measurement, reading.settings, workload)
    return faults


def sample_faults(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns what is wrong with the samples that the workers gave, or why they gave none."""
    if reading.failure:
        return list(failures.of_failure(reading.settings, reading.failure, fewer_worked=False))
    if workload.stream and reading.peers:
        return _compare_stream_on_ranks(reading, evidence, workload)
    if workload.stream:
        return _compare_stream(reading, evidence, workload)
    if reading.peers:
        return _compare_indexed_on_ranks(reading, evidence, workload)
    return _compare_indexed(reading, evidence, workload)


def _compare_stream(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns what the checks find by comparing an IterableDataset's samples with workers and without."""
    comparison = streams.StreamComparison(reading, evidence, workload)
    faults: list[Finding] = []
    for check in CHECKS:
        faults += check.judge_stream(comparison)
    return faults


def _compare_stream_on_ranks(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns the faults of an IterableDataset that several ranks read.

    If the ranks read the same samples, only that is reported. Otherwise their samples are checked as one
    epoch.
    """
    reference = evidence.reference_for(reading)
    faults: list[Finding] = []
    if reference is not None:
        for check in CHECKS:
            faults += check.judge_ranks(reading, reference)
    if faults:
        return faults
    if workload.samples:
        workload = workload.but(samples=workload.samples * workload.ranks)
    return _compare_stream(ranks.pooled(reading), evidence.seen_as(ranks.pooled), workload)


def _compare_indexed(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns what the checks find by comparing one rank's map-style samples with workers and without."""
    reference = evidence.reference_for(reading)
    if reference is None and reading.settings.persistent_workers and reading.sets_epoch:
        # Workers that restart do get each epoch's number, so they can stand in for the reference.
        restarting = reading.settings.but(persistent_workers=False)
        for other in evidence.readings:
            if other.settings == restarting and other.passes:
                reference = other
                break
    comparison = indexed.IndexedComparison(reading, reference, evidence, workload)
    faults: list[Finding] = []
    for check in CHECKS:
        faults += check.judge_indexed(comparison)
    return faults


def _compare_indexed_on_ranks(reading: Reading, evidence: Evidence, workload: Workload) -> list[Finding]:
    """Returns the faults of a map-style dataset on rank 0, and those that only other ranks have."""
    faults: list[Finding] = []
    codes_of_rank_0 = set()
    for rank in range(workload.ranks):
        of_rank = functools.partial(ranks.of_rank, rank=rank)
        for fault in _compare_indexed(of_rank(reading), evidence.seen_as(of_rank), workload):
            if rank == 0:
                faults.append(fault)
                codes_of_rank_0.add(fault.code)
            elif fault.code not in codes_of_rank_0:
                faults.append(_explain_other_ranks(reading.settings, fault))
    return faults


def _explain_other_ranks(settings: Settings, fault: Finding) -> Finding:
    """Returns the finding that explains a fault which rank 0 does not have, or else the fault itself."""
    for check in CHECKS:
        cause = check.explain_other_ranks(settings, fault)
        if cause is not None:
            return cause
    return fault


def _with_remedies(faults: list[Finding], reading: Reading, workload: Workload) -> list[Finding]:
    """Returns the faults seen under one setting, adjusted for remedies (extra code in the answer).

    A fault that a remedy in use could have caused rules out only that remedy. A fault that a remedy could
    cure leaves settings with that remedy allowed, until the fault shows with the remedy too.

    A ban on a remedy gets a finding code of its own, which `--allow` does not take. The user can accept a
    fault of their dataset, but that must never let us print code that has failed its check.
    """
    settings = reading.settings
    may_try_a_cure = not workload.stream or _could_verify_a_cure(reading, faults)
    findings = []
    for fault in faults:
        suspects = _remedies_that_may_cause(fault, settings)
        cure = None
        if may_try_a_cure:
            cure = remedies.cure_for(fault.code)
        if suspects:
            message = f"With {listed(suspects)}, the data was not the same, so that is not offered."
            findings.append(REMEDY_REJECTED.finding(message, bans=[Ban(0, remedies=tuple(suspects))]))
        elif cure is None:
            findings.append(fault)
        elif cure.name in settings.remedies:
            message = f"{fault.code} was still found with {cure.name}, so that is not offered."
            findings.append(replace(fault, bans=()))
            findings.append(REMEDY_REJECTED.finding(message, bans=[_ban_on_cure(cure.name)]))
        else:
            # Settings with the cure stay eligible until a reading with it shows the same fault.
            bans = tuple(replace(ban, unless_remedy=cure.name) for ban in fault.bans)
            findings.append(replace(fault, bans=bans))
    return findings


def _ban_on_cure(name: str) -> Ban:
    """Returns a ban on all settings with workers that use this remedy (extra code in the answer)."""
    return Ban(remedies=(name,))


def _remedies_that_may_cause(fault: Finding, settings: Settings) -> list[str]:
    """Returns the names of the remedies (extra code) in these settings that could cause this fault.

    For wrong sample values, those are the wrappers around the dataset. If there are none, they are the
    remedies that change how batches are made or sent.
    """
    used = remedies.used_by(settings)
    if not SAMPLES_DIFFER.matches(fault):
        return [remedy.name for remedy in used if fault.code in remedy.may_cause]
    wrappers = [remedy.name for remedy in used if remedy.flag]
    return wrappers or list(remedies.changing_loading(settings))


def _could_verify_a_cure(reading: Reading, faults: list[Finding]) -> bool:
    """Returns True if reseeding a stream's generator is worth a try, and its outcome could be checked.

    The same generator may also keep the workers' shuffles alike. Only a whole epoch would show that reseeding
    it has broken the split, so the stream must have been read to its end, or be endless.
    """
    repeats_between_workers = False
    for fault in faults:
        if REPEATED_RANDOMNESS.matches(fault) and any(ban.min_workers > 1 for ban in fault.bans):
            repeats_between_workers = True
    if not repeats_between_workers:
        return False
    return reading.endless or all(of_rank.passes[0].complete for of_rank in (reading, *reading.peers))


def curable(findings: list[Finding]) -> tuple[str, ...]:
    """Returns the codes of the findings that extra code in the answer (a remedy) may cure, or has cured."""
    rejections = REMEDY_REJECTED.first_in(findings)
    codes = []
    for finding in findings:
        cure = remedies.cure_for(finding.code)
        if cure is None:
            continue
        has_failed = rejections is not None and _ban_on_cure(cure.name) in rejections.bans
        would_lift_a_ban = any(ban.unless_remedy for ban in finding.bans)
        is_a_problem_anyway = not finding.bans and finding.level == "problem"
        if not has_failed and (would_lift_a_ban or is_a_problem_anyway):
            codes.append(finding.code)
    return tuple(codes)


def _only_after_a_read(evidence: Evidence, workload: Workload, known: list[Finding]) -> list[Finding]:
    """Returns a finding if forked workers go wrong only once the main process has read a sample itself."""
    fault = _new_fault_after_a_read(evidence.after_a_read, evidence, workload, known)
    if fault is None:
        return []
    finding = harms.after_a_read(fault, workload)
    cured = evidence.cured_after_a_read
    cure_has_run = cured is not None and not cured.failure
    if cure_has_run and not _new_fault_after_a_read(cured, evidence, workload, known):
        finding = harms.with_its_cure(finding, workload)
    return [finding]


def _new_fault_after_a_read(
    reading: Reading | None, evidence: Evidence, workload: Workload, known: list[Finding]
) -> Finding | None:
    """Returns the first fault in `reading` that rules settings out and that no `known` finding covers.

    `reading` has the samples of workers that were forked after the main process had read a sample itself. A
    new fault is therefore due to what that read left behind, such as an open file.
    """
    if reading is None:
        return None
    if reading.failure or not workload.stream:
        faults = _faults(reading, evidence, workload)
    else:
        # Reading a stream moves its counters on, so its samples would differ with good reason.
        faults = spoiling_faults(reading, workload)
    known_codes = {finding.code for finding in known if finding.rules_out(reading.settings)}
    for fault in faults:
        is_explained = _is_a_symptom(fault, reading.settings, known, workload)
        if fault.bans and fault.code not in known_codes and not is_explained:
            return fault
    return None


def doubt_about(settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
    """Says what could not be decided about these settings, or returns None if their data is verified."""
    if not remedies.could_change_the_data(settings):
        return None
    reading = evidence.reading_of(settings, workload)
    if reading is None or evidence.reference_for(reading) is None:
        return "there was no time to compare the data with in-process loading. A larger --budget settles it"
    for check in CHECKS:
        doubt = check.doubt(settings, evidence, workload)
        if doubt is not None:
            return doubt
    return None
