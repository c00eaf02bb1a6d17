"""Judges harm that workers would do later in a run, which the first samples do not show.

Such a finding rules settings out even if the answer then has fewer workers. There are two limits: harm that
is only possible does not overrule the user's present settings, and some setting must always stay allowed.
"""

import itertools
from dataclasses import replace

from loadertune.checks import CHECKS
from loadertune.findings import table
from loadertune.findings.data import FORK_AFTER_READ, REPEATED_RANDOMNESS
from loadertune.findings.failures import HANG, WORKER_DIED
from loadertune.remedies import REMEDIES, cure_for
from loadertune.results import CONTEXTS, PICKLING, Ban, Context, Finding, Section, Settings, Workload

_ONLY_IF_IT_PICKLES = " Other start methods work after that read only if the dataset still pickles."
_SYMPTOMS_OF_FAILURES = {HANG.code: "hang", WORKER_DIED.code: "crash"}


def is_about_harm(finding: Finding) -> bool:
    """Returns True if the finding is about harm to the run, such as a leak, and not about wrong data."""
    return table.kind_of(finding).section is Section.HARM


def after_a_read(fault: Finding, workload: Workload) -> Finding:
    """Returns the `fork-after-read` finding, for a fault that shows once the main process has read a sample.

    What it rules out depends on whether, and when, the user's script reads a sample itself.
    """
    is_about_generators = REPEATED_RANDOMNESS.matches(fault)
    started = "start" if is_about_generators else "are forked"
    message = (
        f"Workers that {started} after the training process has read a sample {_symptom_of(fault)}: they"
        " inherit what the dataset sets up on first use. Read none before workers start, or set that up again"
        " whenever `os.getpid()` changes."
    )
    reads = workload.own_reads
    if reads.when == "never":
        return FORK_AFTER_READ.finding(f"{message} Your script reads none by itself.")
    if reads.when == "unknown" and is_about_generators:
        return FORK_AFTER_READ.finding(message)
    if reads.when == "unknown":
        message += _ONLY_IF_IT_PICKLES
        return FORK_AFTER_READ.finding(message, bans=_forks_beyond_the_users(fault, workload.baseline))

    # A generator that was made before the workers start is copied under every start method.
    contexts: tuple[Context, ...] = CONTEXTS if is_about_generators else ("fork",)
    ban = Ban(contexts=contexts)
    if reads.when == "after-start":
        # Persistent workers start only once, and so before that read.
        ban = replace(ban, persistent=False)
    if not reads.is_sure:
        ban = ban.except_worker_count_of(workload.baseline)
    verb = "reads" if reads.is_sure else "may read"
    return FORK_AFTER_READ.finding(f"{message} {reads.place} {verb} one.", bans=[ban], level="problem")


def with_its_cure(finding: Finding, workload: Workload) -> Finding:
    """Returns the `fork-after-read` finding, changed to allow settings with the extra code that cures it.

    That finding is for workers that go wrong once the main process has read a sample itself. Call this only
    after the cure has been seen to work.
    """
    cure = cure_for(finding.code)
    assert cure is not None
    bans = [replace(ban, unless_remedy=cure.name) for ban in finding.bans]
    if bans and workload.own_reads.when == "unknown":
        # An open file does not pickle, so only the cure is known to survive that read.
        bans.append(Ban(contexts=PICKLING).except_worker_count_of(workload.baseline))
    message = finding.message.replace(_ONLY_IF_IT_PICKLES, "")
    return replace(finding, message=message, bans=tuple(bans))


def _forks_beyond_the_users(fault: Finding, own: Settings) -> list[Ban]:
    """Returns bans on forked workers that would be at more risk than the user's `own` settings are.

    `fault` shows only in workers that are forked after the main process has read a sample, and it is unknown
    whether the user's script reads one. So a user who forks already may go on doing so.
    """
    forked = Ban(contexts=("fork",))
    if own.multiprocessing_context != "fork":
        return [forked]
    bans = []
    if own.persistent_workers:
        bans.append(replace(forked, persistent=False))
    if not fault.rules_out(own):
        bans.append(replace(forked, min_workers=own.num_workers + 1))
    return bans


def _symptom_of(fault: Finding) -> str:
    """Returns words for what workers with this fault do, such as "hang" or "give wrong values"."""
    for check in CHECKS:
        if check.kind.matches(fault) and check.effect:
            return check.effect
    return _SYMPTOMS_OF_FAILURES.get(fault.code, "fail")


def with_a_way_out(findings: list[Finding], own: Settings, contexts: tuple[Context, ...]) -> list[Finding]:
    """Returns the findings, with some bans lifted if they would otherwise rule out every setting.

    Only findings about harm to the run, such as a leak, lose bans, and only those bans that cover the user's
    own settings, `own`. If other findings rule those settings out, as for wrong data, loading without workers
    is freed in their place.
    """
    if _leave_a_setting(findings, own, contexts):
        return findings
    others = [finding for finding in findings if not is_about_harm(finding)]
    way_out = Settings() if _rule_out(others, own) else own
    eased = []
    for finding in findings:
        if is_about_harm(finding):
            bans = tuple(ban for ban in finding.bans if not ban.covers(way_out))
            finding = replace(finding, bans=bans)
        eased.append(finding)
    return eased


def _leave_a_setting(findings: list[Finding], own: Settings, contexts: tuple[Context, ...]) -> bool:
    """Returns True if the findings leave at least one of a few representative settings allowed."""
    candidates = [own, Settings()]
    counts = {1, 2, own.num_workers} - {0}
    cures = ((), tuple(REMEDIES))
    for workers, context, persistent, used in itertools.product(counts, contexts, (False, True), cures):
        candidates.append(Settings(workers, context, persistent, remedies=used))
    return any(not _rule_out(findings, settings) for settings in candidates)


def _rule_out(findings: list[Finding], settings: Settings) -> bool:
    """Returns True if any of the findings rules out these settings."""
    return any(finding.rules_out(settings) for finding in findings)
