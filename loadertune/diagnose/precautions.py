"""Findings about what might happen in training. They steer the answer, but never cost it its workers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from loadertune.checks.worker_leak import WorkerLeak
from loadertune.remedies import REMEDIES
from loadertune.results import Ban, Context, Finding, Settings, Workload

AFTER_A_READ = "fork-after-read"
CODES = AFTER_A_READ, WorkerLeak.code
_SYMPTOMS = {
    "hang": "hang",
    "worker-died": "crash",
    "shared-handle": "share a file or a connection, and can read each other's records",
    "repeated-randomness": "all draw the same random numbers",
    "samples-differ": "give wrong values",
}


def after_a_read(new: list[Finding], workload: Workload) -> Iterator[Finding]:
    """`new` has what went wrong in forked workers only once the training process had read a sample."""
    for finding in new[:1]:
        symptom = _SYMPTOMS.get(finding.code, "fail")
        message = (
            f"Workers that are forked after the training process has read a sample {symptom}: they inherit"
            " what the dataset sets up on first use. Read none before workers start, or set that up again"
            " whenever `os.getpid()` changes."
            " Other start methods bear that read only if the dataset still pickles."
        )
        # A script has shown that it reads none, and so has a loader that forks today.
        survives = workload.site is not None or finding.rules_out(workload.baseline)
        is_only_forks = finding.code != "repeated-randomness"
        bans = [Ban(contexts=("fork",))] * (is_only_forks and not survives)
        yield Finding(AFTER_A_READ, message, bans=tuple(bans))


def affordable(findings: list[Finding], contexts: tuple[Context, ...]) -> list[Finding]:
    """A precaution loses its bans if they would leave fewer workers than the other findings do."""
    kept = [finding for finding in findings if finding.code not in CODES]
    waived = []
    for precaution in (finding for finding in findings if finding.code in CODES):
        if _most_workers([*kept, precaution], contexts) < max(1, _most_workers(kept, contexts)):
            waived.append(precaution)
        else:
            kept.append(precaution)
    return [replace(f, bans=(), level="problem") if f in waived and f.bans else f for f in findings]


def _most_workers(findings: list[Finding], contexts: tuple[Context, ...]) -> int:
    """Up to two, which stands for many."""
    kinds = itertools.product((1, 2), contexts, (False, True), ((), tuple(REMEDIES)))
    settings = (Settings(n, context, kept, remedies=cures) for n, context, kept, cures in kinds)
    return max((s.num_workers for s in settings if not any(f.rules_out(s) for f in findings)), default=0)
