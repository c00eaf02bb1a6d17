"""Findings about what might happen in training. They steer the answer, but never cost it its workers."""

import itertools
from dataclasses import replace

from loadertune.checks import CHECKS
from loadertune.findings import table
from loadertune.findings.data import FORK_AFTER_READ, REPEATED_RANDOMNESS
from loadertune.findings.failures import HANG, WORKER_DIED
from loadertune.remedies import REMEDIES
from loadertune.results import Ban, Context, Finding, Settings, Workload

_SYMPTOMS_OF_FAILURES = {HANG.code: "hang", WORKER_DIED.code: "crash"}


def after_a_read(fault: Finding, workload: Workload) -> Finding:
    """Explains a fault that forked workers have only once the training process has read a sample."""
    message = (
        f"Workers that are forked after the training process has read a sample {_symptom_of(fault)}: they"
        " inherit what the dataset sets up on first use. Read none before workers start, or set that up again"
        " whenever `os.getpid()` changes."
        " Other start methods bear that read only if the dataset still pickles."
    )
    # A script has shown that it reads no sample first, and so has a loader that forks today.
    is_known_to_survive = workload.site is not None or fault.rules_out(workload.baseline)
    # A generator that was made before the workers start is copied under every start method.
    harms_only_forks = not REPEATED_RANDOMNESS.matches(fault)
    bans = []
    if harms_only_forks and not is_known_to_survive:
        bans.append(Ban(contexts=("fork",)))
    return FORK_AFTER_READ.finding(message, bans=bans)


def _symptom_of(fault: Finding) -> str:
    for check in CHECKS:
        if check.kind.matches(fault) and check.effect:
            return check.effect
    return _SYMPTOMS_OF_FAILURES.get(fault.code, "fail")


def affordable(findings: list[Finding], contexts: tuple[Context, ...]) -> list[Finding]:
    """Takes a precaution's bans away if they would leave fewer workers than the other findings do."""
    in_force = [finding for finding in findings if not table.kind_of(finding).is_precaution]
    outcome = []
    for finding in findings:
        if table.kind_of(finding).is_precaution and finding.bans:
            workers_needed = max(1, _most_workers(in_force, contexts))
            if _most_workers([*in_force, finding], contexts) < workers_needed:
                finding = replace(finding, bans=(), level="problem")
            else:
                in_force.append(finding)
        outcome.append(finding)
    return outcome


def _most_workers(findings: list[Finding], contexts: tuple[Context, ...]) -> int:
    """Returns the most workers that some setting could have. Two stands for many."""
    for workers in (2, 1):
        for context, persistent, cures in itertools.product(contexts, (False, True), ((), tuple(REMEDIES))):
            settings = Settings(workers, context, persistent, remedies=cures)
            if not any(finding.rules_out(settings) for finding in findings):
                return workers
    return 0
