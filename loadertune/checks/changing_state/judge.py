"""Turns the report on state that reading changes into findings, which rule out the affected settings."""

from collections.abc import Iterator

from loadertune.checks.base import Check, unverified
from loadertune.checks.changing_state.report import Change, Effect, Scratch, StateReport, report_in
from loadertune.findings.data import REPEATED_EPOCH, SAMPLES_DIFFER, UNVERIFIED
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import PICKLING, Ban, Finding, FindingKind, Section, Settings, Workload
from loadertune.results.finding import NO_WORKERS

SCRATCH_FILE = FindingKind(
    code="scratch-file",
    section=Section.DATA,
    meaning=(
        "Every read of a sample overwrites the same file or shared buffer, so workers would get each other's"
        " content."
    ),
    rules_out="2 or more workers",
    fix="Give each read a file or a buffer of its own.",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
    explains=(SAMPLES_DIFFER.code,),
)
_MOST_NAMED = 3  # At most this many changes of each kind are reported.
_NOT_WATCHED = "a copy of the dataset failed as it was watched, so what reading changes is unknown"
_USE_THE_INDEX = "Work the value out from the index and the epoch, or move that step into the training loop."
_ANY_WORKERS = Ban()


class ChangingState(Check):
    """Detects state, such as a counter, that reading changes and that each worker would have a copy of."""

    kind = FindingKind(
        code="changing-state",
        section=Section.DATA,
        meaning=(
            "Reading a sample changes a counter, a reader or a list that later samples or your other code"
            " use. Each worker would change only its own copy."
        ),
        rules_out=(
            "2 or more workers, and workers that are not persistent. All workers are ruled out if other code"
            " reads the value, or if `__getitem__` ignores its index"
        ),
        fix="Make a sample depend on its index alone. Return recorded values with the sample.",
        level="problem",
        may_be_allowed=True,
        is_about_data=True,
        explains=(SAMPLES_DIFFER.code, REPEATED_EPOCH.code, UNVERIFIED.code),
    )
    extra_passes = 2

    @property
    def kinds(self) -> tuple[FindingKind, ...]:
        """The two kinds of finding that this check makes: `changing-state` and `scratch-file`."""
        return (self.kind, SCRATCH_FILE)

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True until it has been measured what state loading a sample changes.

        One measurement holds for all settings.
        """
        return report_in(evidence) is None

    def make_probe(self) -> Probe:
        from loadertune.checks.changing_state.probe import StateProbe

        return StateProbe()

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields a finding for each value that loading a sample changes in a way that workers would break.

        It also yields one for each file or buffer that every sample overwrites.
        """
        report = report_in(evidence) or StateReport()
        if not report.is_complete:
            yield unverified(_NOT_WATCHED, workload, min_workers=1)
        for effect in Effect:
            changes = [change for change in report.changes if change.effect is effect]
            for change in changes[:_MOST_NAMED]:
                yield from self._judge_change(change, workload)
        for change in report.changes:
            if change.read_back_at:
                yield self._read_by_other_code(change)
            elif change.sample_read_at and workload.baseline.num_workers == 0:
                yield self._advanced_by_the_training_loop(change)
        for scratch in report.scratch[:_MOST_NAMED]:
            yield _scratch_finding(scratch)

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause if the probe failed, or if samples may depend on state that workers copy."""
        report = report_in(evidence)
        if report is None or settings.num_workers == 0:
            return None
        if not report.is_complete:
            return _NOT_WATCHED
        for change in report.changes:
            if change.effect is Effect.MAY_FEED_SAMPLES and not _uses_one_copy(settings, workload):
                return f"samples may depend on {_named(change)}, of which each worker advances its own copy"
        return None

    def _judge_change(self, change: Change, workload: Workload) -> Iterator[Finding]:
        """Yields the finding for a value that loading changes, according to its effect on the samples."""
        own = workload.baseline
        named = _named(change)
        if change.effect is Effect.REPLACES_THE_INDEX:
            message = (
                f"Samples come from {named}, and not from the index, so every worker would go through the"
                " same ones. Look each sample up by its index."
            )
            yield self.problem(message, _ANY_WORKERS)
        elif change.effect is Effect.FEEDS_SAMPLES:
            message = (
                f"Reading changes {named}, and later samples depend on it. Each worker would change only its"
                f" own copy. {_USE_THE_INDEX}"
            )
            yield self.problem(message, *_bans_to_keep_one_copy(workload))
        elif change.effect is Effect.MAY_FEED_SAMPLES:
            message = (
                f"{_reading_changes(change)}, and the code lets later samples depend on it. Each worker"
                f" would change only its own copy. {_USE_THE_INDEX}"
            )
            yield self.problem(message, *_bans_for_a_suspicion(workload))
        elif change.effect is Effect.CHANGES_A_SECOND_READ and workload.epochs > 1:
            message = (
                f"Reading a sample changes {named}, so that its next read gives other values, but only in"
                " the same process. Copy a stored sample before you change it, and cache no random values."
            )
            if own.workers_restart:
                # The user's workers lose the change after each epoch. Persistent workers, or loading without
                # workers, would keep it.
                yield self.problem(message, Ban(persistent=True), NO_WORKERS)
            else:
                yield self.problem(message, *_bans_to_keep_one_copy(workload))
        elif change.effect is Effect.COUNTS_EPOCHS and workload.epochs > 1 and not own.workers_restart:
            message = f"The stream counts its epochs in {named}, which workers that restart would lose."
            yield REPEATED_EPOCH.finding(message, bans=[Ban(persistent=False)])
        elif change.effect is Effect.STORES_A_SHARE and workload.epochs > 1:
            message = (
                f"`__iter__` stores the worker's share in {named}, so a persistent worker splits that again"
                " in its second epoch. Keep the share in a local variable."
            )
            yield SAMPLES_DIFFER.finding(message, bans=[Ban(min_workers=2, persistent=True)])

    def _read_by_other_code(self, change: Change) -> Finding:
        """Returns the finding for a value that the dataset records and the user's other code reads."""
        message = (
            f"{_reading_changes(change)}, and {change.read_back_at} reads it. Workers would change only"
            " their own copies. Return it with the sample, and add it up in the training loop."
        )
        return self.problem(message, _ANY_WORKERS)

    def _advanced_by_the_training_loop(self, change: Change) -> Finding:
        """Returns the finding for a value that also changes when the training loop reads a sample itself."""
        message = (
            f"{change.sample_read_at} reads a sample itself, which also changes {_named(change)}. Even a"
            " single worker would miss that."
        )
        return self.problem(message, _ANY_WORKERS)


def _reading_changes(change: Change) -> str:
    """Returns the start of a message, which says that reading changes this value or could change it."""
    if change.was_seen:
        return f"Reading changes {_named(change)}"
    return f"Reading some samples can change {_named(change)}"


def _named(change: Change) -> str:
    """Returns the changed value's name for a message, with the line that writes it if that is known."""
    if not change.path:
        return "something that the dataset keeps"
    if change.written_at:
        return f"`{change.path}` ({change.written_at})"
    return f"`{change.path}`"


def _uses_one_copy(settings: Settings, workload: Workload) -> bool:
    """Returns True if one copy of the dataset reads every sample of the run, as it does without workers."""
    restarts = settings.workers_restart and workload.epochs > 1
    return settings.num_workers < 2 and not restarts


def _bans_to_keep_one_copy(workload: Workload) -> list[Ban]:
    """Returns bans on all settings under which more than one copy of the dataset would read samples."""
    bans = [Ban(min_workers=2)]
    if workload.epochs > 1:
        bans.append(Ban(persistent=False))
    return bans


def _bans_for_a_suspicion(workload: Workload) -> list[Ban]:
    """Returns bans for a changing value that samples may depend on, although none was seen to.

    They cover the settings that would copy the dataset differently from the user's own. A mere suspicion is
    no reason to overrule the user, so their worker count and persistence stay allowed.
    """
    own = workload.baseline
    if _uses_one_copy(own, workload):
        return _bans_to_keep_one_copy(workload)
    bans = [Ban(unless_workers=own.num_workers)]
    if workload.epochs > 1:
        bans.append(Ban(persistent=not own.persistent_workers))
    return bans


def _scratch_finding(scratch: Scratch) -> Finding:
    """Returns the finding for a file or a buffer that every read overwrites."""
    place = f" ({scratch.written_at})" if scratch.written_at else ""
    message = f"Every read overwrites `{scratch.name}`{place}, so workers would get each other's content."
    if scratch.is_shared_only_by_pickling:
        message += " Spawn and forkserver give all workers the same tensor. Make a new one for each read."
        return SCRATCH_FILE.finding(message, bans=[Ban(min_workers=2, contexts=PICKLING)])
    message += " Give each process its own. A file's name can hold `os.getpid()`."
    return SCRATCH_FILE.finding(message, bans=[Ban(min_workers=2)])
