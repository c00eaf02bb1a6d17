"""Sorts one loader's findings into problems, doubts and notes. It measures nothing.

A problem is a finding that rules out the checked settings. Without a problem, the loader passes only if
nothing is left in doubt. Whatever else was found is a note.
"""

import re
from dataclasses import replace

from loadertune.checks.judging import data
from loadertune.checks.judging.merging import merged
from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.findings.failures import HANG, USER_ERROR
from loadertune.findings.machine import DESCRIPTOR_LIMIT
from loadertune.findings.ranks import NO_DISTRIBUTED_SAMPLER
from loadertune.findings.script import DATASET_CHANGES, DEFINED_IN_MAIN
from loadertune.privacy import scrubbed_finding
from loadertune.protocol.reading import COLLATED, Evidence, Reading
from loadertune.results import Finding, Section, Settings, Workload
from loadertune.results.checkup import CheckedLoader, Outcome, SettingsFrom
from loadertune.supervisor.setup import PreparedLoader
from loadertune.target import PickledObject

_QUOTED_NAME = re.compile(r"`([^`]+)`")
_ALLOWED = "You allowed this."
_NO_FORK_ON_WINDOWS = USER_ERROR.finding(
    "The loader asks for a start method that Windows does not have. Leave `multiprocessing_context` out, or"
    ' give "spawn".'
)


def on_loader(
    prepared: PreparedLoader, settings: Settings, settings_from: SettingsFrom, objection: Finding | None
) -> CheckedLoader:
    """Returns whether one loader's data passed, had a problem or is unverified, with the reasons.

    A finding is a problem if it rules out these settings, a doubt if it leaves their data unverified, and
    otherwise a note. `objection` is the finding that kept the workers from being started at all, if there is
    one.
    """
    workload = prepared.runner.log.workload
    options = prepared.runner.constraints.options
    evidence = prepared.checks.evidence
    problems, doubts, notes = _sort_findings(prepared, settings)
    if options.like == "windows" and settings.multiprocessing_context not in (None, "spawn"):
        problems.append(_NO_FORK_ON_WINDOWS)

    open_files = _note_on_open_files(prepared, settings)
    if open_files and objection is None:
        notes.append(open_files)

    if not problems:
        unknown = _what_is_unknown(settings, evidence, workload, objection)
        if unknown and not _restates_what_was_allowed(unknown, notes):
            doubts.append(_unverified(unknown))
    outcome, deciding, set_aside = _weigh(problems, doubts, options.allow)

    reading = _reading_of(settings, evidence, workload)
    samples_read = 0
    was_read_whole = False
    if reading is not None:
        samples_read = _samples_in(reading, workload)
        was_read_whole = workload.stream and reading.passes[0].complete
    name = workload.site.place if workload.site else workload.target
    return CheckedLoader(
        name=name,
        outcome=outcome,
        settings=settings,
        settings_from=settings_from,
        findings=deciding,
        notes=(*set_aside, *notes),
        samples_read=samples_read,
        was_read_whole=was_read_whole,
        samples_in_all=workload.samples,
    )


def _note_on_open_files(prepared: PreparedLoader, settings: Settings) -> Finding | None:
    """Returns a note if a whole run with these settings would run out of open files, or else None.

    That may take many epochs, so a check never sees it happen. It is a prediction, and does not fail a check.
    """
    constraints = prepared.runner.constraints
    if DESCRIPTOR_LIMIT.first_in(constraints.findings):
        return None  # It has happened already, and has its own finding.
    limit = constraints.limit_on(settings)
    if limit is None or not DESCRIPTOR_LIMIT.matches(limit):
        return None
    message = f"{limit.message} To raise the limit, run `{limit.fix}`."
    return replace(limit, message=message, level="note", bans=())


def _sort_findings(
    prepared: PreparedLoader, settings: Settings
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Returns the loader's findings as three lists: the problems, doubts and notes for these settings.

    A problem fails the check, a doubt makes its outcome "unverified", and a note changes nothing.
    """
    workload = prepared.runner.log.workload
    allowed_codes = prepared.runner.constraints.options.allow
    problems = []
    doubts = []
    notes = []
    for finding in _all_findings(prepared):
        if UNVERIFIED.matches(finding):
            continue  # It is about other settings. `_what_is_unknown` has any doubt about these.
        if finding.code in allowed_codes:
            notes.append(_allowed(finding))
        elif DEFINED_IN_MAIN.matches(finding) and _callers_workers_can_import_main(prepared):
            notes.append(finding)
        elif _is_a_problem(finding, settings):
            problems.append(replace(finding, level="problem"))
        elif _leaves_doubt(finding, settings, workload):
            doubts.append(finding)
        else:
            notes.append(finding)
    return problems, doubts, notes


def in_doubt(loader: CheckedLoader, unknown: str, allowed_codes: tuple[str, ...]) -> CheckedLoader:
    """Returns a loader's verdict with one more reason why its data is unverified, which `unknown` states.

    The loader must have no problem. It still passes if `allowed_codes`, from --allow, has "unverified".
    """
    doubts = merged([*loader.findings, _unverified(unknown)])
    outcome, deciding, set_aside = _weigh([], doubts, allowed_codes)
    return replace(loader, outcome=outcome, findings=deciding, notes=(*set_aside, *loader.notes))


def _unverified(unknown: str) -> Finding:
    """Returns an `unverified` finding. `unknown` says what could not be decided, and has no full stop."""
    return UNVERIFIED.finding(f"Data unverified: {unknown}.")


def _weigh(
    problems: list[Finding], doubts: list[Finding], allowed_codes: tuple[str, ...]
) -> tuple[Outcome, tuple[Finding, ...], tuple[Finding, ...]]:
    """Returns a loader's outcome, the findings that decided it, and the doubts that become mere notes.

    A problem fails the check, and outweighs any doubt. A doubt is a reason why the data could not be
    verified. It makes the outcome "unverified", unless the user has accepted that with --allow.
    """
    if problems:
        return "problem", tuple(problems), tuple(doubts)
    if UNVERIFIED.code in allowed_codes:
        return "passed", (), tuple(_allowed(doubt) for doubt in doubts)
    if doubts:
        return "unverified", tuple(doubts), ()
    return "passed", (), ()


def _all_findings(prepared: PreparedLoader) -> list[Finding]:
    """Returns all the loader's findings, with credentials removed from their text.

    A hang that occurs even without workers also gets the advice to raise --budget.
    """
    evidence = prepared.checks.evidence
    all_readings = [*evidence.readings, *evidence.references]
    failures = [reading.failure for reading in all_readings if reading.failure]
    findings = []
    for finding in prepared.runner.constraints.findings:
        if HANG.matches(finding) and finding.rules_out(Settings()):
            advice = "If a sample can really take that long, raise --budget."
            finding = replace(finding, message=f"{finding.message} {advice}")
        findings.append(scrubbed_finding(finding, failures, prepared.secrets))
    return findings


def was_allowed(note: Finding) -> bool:
    """Returns True if this note is a finding that the user has accepted with --allow."""
    return note.message.endswith(_ALLOWED)


def _allowed(finding: Finding) -> Finding:
    """Returns the finding as accepted with --allow: its message says so, and it rules nothing out."""
    if was_allowed(finding):
        return finding
    return replace(finding, message=f"{finding.message} {_ALLOWED}", bans=())


def _callers_workers_can_import_main(prepared: PreparedLoader) -> bool:
    """Returns True if a script, and not a notebook, gave its own loader or dataset to `loadertune.check()`.

    The caller's own workers could import that script. Only the workers of our child process, which has a
    pickled copy, cannot. So a class that is defined in `__main__` is no problem for the user.
    """
    target = prepared.runner.constraints.options.target
    return isinstance(target, PickledObject) and not target.interactive


def _is_a_problem(finding: Finding, settings: Settings) -> bool:
    """Returns True if this finding makes the check fail for these settings.

    A finding's `bans` describe the settings that it rules out. One without any counts only if it is a fault
    in how the ranks share the data.
    """
    if _is_an_uncertain_change(finding):
        return False
    if finding.bans:
        return finding.rules_out(settings)
    # No setting cures a fault that the ranks have even without workers, so it rules none out.
    return finding.level == "problem" and table.kind_of(finding).section is Section.RANKS


def _is_an_uncertain_change(finding: Finding) -> bool:
    """Returns True for a finding that a script may change its dataset, but is not known to."""
    return DATASET_CHANGES.matches(finding) and finding.level == "note"


def _leaves_doubt(finding: Finding, settings: Settings, workload: Workload) -> bool:
    """Returns True if this finding should make the outcome "unverified", although it is no problem.

    That is so where the data is right only if the user intends it, or where the harm is merely suspected.

    A suspicion rules out all worker counts but the user's own, which its ban names in `unless_workers`.
    """
    if NO_DISTRIBUTED_SAMPLER.matches(finding):
        # Validating on all the data on every rank is common and harmless. A script's loader that does not
        # shuffle is taken to be for validation.
        return workload.site is None or workload.has_random_sampler
    if _is_an_uncertain_change(finding):
        return finding.rules_out(settings)
    spares_this_count = any(ban.unless_workers == settings.num_workers for ban in finding.bans)
    return spares_this_count and finding.level == "problem"


def _what_is_unknown(
    settings: Settings, evidence: Evidence, workload: Workload, objection: Finding | None
) -> str | None:
    """Returns a clause that says why these settings' data is not verified, or None if it is verified.

    `evidence` holds what the data checks have read. `objection` is the finding that kept workers from being
    started, if any.
    """
    if objection:
        reason = objection.message.rstrip(".")
        return f"nothing was read. {reason}"
    if _reading_of(settings, evidence, workload) is None:
        return "the budget ended before the samples had been read. A larger --budget settles it"
    return data.doubt_about(settings, evidence, workload)


def _restates_what_was_allowed(unknown: str, notes: list[Finding]) -> bool:
    """Returns True if the doubt `unknown` names only attributes from findings that the user has allowed.

    For example, a generator whose repeats the user has accepted is no reason for doubt.
    """
    allowed_names = set()
    for note in notes:
        if was_allowed(note):
            allowed_names.update(_QUOTED_NAME.findall(note.message))
    doubted_names = set(_QUOTED_NAME.findall(unknown))
    return bool(doubted_names) and doubted_names <= allowed_names


def _reading_of(settings: Settings, evidence: Evidence, workload: Workload) -> Reading | None:
    """Returns the record of the samples that the data checks read with these settings, or None.

    Reads without workers are kept apart, as the `references` with which the others are compared.
    """
    if settings.num_workers > 0:
        return evidence.reading_of(settings, workload)
    for reference in evidence.references:
        if reference.passes and reference.settings.num_workers == 0:
            return reference
    return None


def _samples_in(reading: Reading, workload: Workload) -> int:
    """Returns the number of distinct samples that the data checks read in their first pass over a loader.

    A map-style dataset is read at the same indices many times, so each index counts once. Entries for a whole
    collated batch are not samples.
    """
    samples = reading.passes[0].samples
    if workload.stream:
        return len(samples)
    places = {sample.key for sample in samples if sample.key[1] != COLLATED}
    if workload.samples:
        return min(len(places), workload.samples)
    return len(places)
