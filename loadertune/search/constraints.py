"""Says which settings are eligible, and why the others are not.

Settings are eligible if the user's options ask for them, if no finding rules them out, and if they fit in
the machine. Every part of the search asks this one class, so a trial that was resumed from a study obeys the
same rules as a new one.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from loadertune import remedies
from loadertune.checks.judging import data, failures, harms, memory
from loadertune.checks.judging.merging import merged
from loadertune.options import Options
from loadertune.results import Finding, Node, Settings, Trial, Workload
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace


@dataclass
class Constraints:
    """Decides which settings may be recommended, given the options, the findings and the machine's limits."""

    options: Options
    space: SearchSpace
    log: TrialLog
    nodes: tuple[Node, ...] = ()
    known: tuple[Finding, ...] = ()  # These were found before anything was measured.
    # A script's loaders run side by side. This is the memory and the open files of those already tuned.
    settled_beside: list[memory.Footprint] = field(default_factory=list)
    # Other loaders that the same line of the script builds will get the same settings. Each function returns
    # the memory and the open files that one of them would need with those settings.
    beside: list[Callable[[Settings], memory.Footprint]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.findings = self._without_allowed_bans(self.known)
        self._data_findings: list[Finding] = []

    def for_workload(self, workload: Workload) -> "Constraints":
        """Returns a copy that assumes other facts about the dataset and the run, to ask what they allow."""
        supposed = copy.copy(self)
        supposed.log = self.log.for_workload(workload)
        return supposed

    def update(self, data_findings: list[Finding] | None = None) -> None:
        """Recomputes `findings`, the known problems that rule settings out, from all evidence so far.

        The evidence is the timed trials and the results of the data checks. If `data_findings` is given, it
        replaces the earlier results of the data checks.
        """
        if data_findings is not None:
            self._data_findings = self._without_allowed_bans(data_findings)
        trials = self._trials_to_judge()
        findings = [*self.known, *self._data_findings]
        from_epochs = data.of_trials(trials, self.log.workload, findings)
        findings += failures.findings_of(trials)
        findings += from_epochs
        findings = self._without_allowed_bans(merged(findings))
        self.findings = harms.with_a_way_out(findings, self.log.workload.baseline, self.space.contexts)

    def _trials_to_judge(self) -> list[Trial]:
        """Returns the trials in which to look for new problems.

        Trials of settings that are already known to be faulty are left out, since their failures are no news.
        """
        faults = [finding for finding in self._data_findings if not harms.is_about_harm(finding)]
        trials = []
        for trial in self.log.trials:
            is_ruled_out = any(fault.rules_out(trial.settings) for fault in faults)
            if trial.purpose != "if-fixed" and not is_ruled_out:
                trials.append(trial)
        return trials

    def _without_allowed_bans(self, findings: Iterable[Finding]) -> list[Finding]:
        """Returns the findings, changed so that those which --allow names no longer rule out any settings."""
        kept = []
        for finding in findings:
            if finding.code in self.options.allow and finding.bans:
                finding = replace(finding, message=f"{finding.message} You allowed this.", bans=())
            kept.append(finding)
        return kept

    def allows(self, settings: Settings) -> bool:
        """Returns True if no detected problem, option or limit of the machine rules these settings out."""
        return self.objection_to(settings) is None

    def objection_to(self, settings: Settings) -> str | None:
        """Returns why these settings may not be recommended, as a clause for the log, or else None."""
        for finding in self.findings:
            if finding.rules_out(settings):
                return f"the finding {finding.code} rules it out"
        objection = self._objection_from_the_options(settings)
        if objection:
            return objection
        limit = self.limit_on(settings)
        if limit:
            return f"it would not fit in this machine ({limit.code})"
        return None

    @property
    def may_reorder(self) -> bool:
        """True if batches may come out of order, because the user asked for that or has it already."""
        workload = self.log.workload
        return self.space.out_of_order or workload.own_out_of_order or not workload.baseline.in_order

    def is_within_options(self, settings: Settings) -> bool:
        """Returns True if the user's options permit these settings, even if they are unsafe or too big."""
        return self._objection_from_the_options(settings) is None

    def _objection_from_the_options(self, settings: Settings) -> str | None:
        """Returns why the user's options or the calling code exclude these settings, or else None."""
        workload = self.log.workload
        most_workers = self.options.max_workers
        if most_workers is not None and settings.num_workers > most_workers:
            return f"--max-workers is {most_workers}"

        context = settings.multiprocessing_context
        keeps_own_context = settings == workload.baseline and not self.options.contexts
        if context and context not in self.space.contexts and not keeps_own_context:
            return f"{context} is not among the start methods to search"

        if not settings.in_order and not self.may_reorder:
            return "--out-of-order was not given"

        if settings.remedies and not self.space.remedies:
            return "--no-remedies was given"
        for name in settings.remedies:
            if not remedies.usable(name, settings, workload, self.space.platform):
                return f"the remedy {name} is not offered here"

        if not workload.can_express(settings):
            return "the call that builds the loader has no way to ask for it"
        return None

    def limit_on(self, settings: Settings) -> Finding | None:
        """Returns the finding about the first limit on memory or open files that these settings exceed."""
        others = self.settled_beside + [footprint(settings) for footprint in self.beside]
        return self._first_limit(settings, self.log.workload, others)

    def limit_on_one_pass(self, settings: Settings) -> Finding | None:
        """Returns the finding about the first limit that these settings exceed within one epoch, or None.

        A data check is short, so it may start workers that would exhaust memory or files only late in
        training.
        """
        return self._first_limit(settings, self.log.workload.but(epochs=1), [])

    def _first_limit(
        self, settings: Settings, workload: Workload, others: list[memory.Footprint]
    ) -> Finding | None:
        """Returns the first limit on memory or open files that the settings exceed on any machine.

        `others` has what the workers of a script's other loaders use at the same time. Returns None if all
        fit.
        """
        for node in self.nodes:
            limit = memory.exceeded(
                settings, workload, node, self.options.max_memory, self.log.trials, others
            )
            if limit:
                return limit
        return None
