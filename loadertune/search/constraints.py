"""Which settings are eligible: within the options, within the machine, and ruled out by no finding."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from loadertune.diagnose import data, failures, memory, precautions
from loadertune.model.options import Options
from loadertune.remedies import is_offered, used_by
from loadertune.results import Finding, Node, Settings
from loadertune.search.bench import SearchSpace
from loadertune.search.log import TrialLog


@dataclass
class Constraints:
    options: Options
    space: SearchSpace
    log: TrialLog
    nodes: tuple[Node, ...] = ()
    known: tuple[Finding, ...] = ()  # before anything was measured
    # What each of a script's other loaders would hold meanwhile, if this one had these settings.
    beside: list[Callable[[Settings], memory.Footprint]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.findings, self._data_findings = self._less_allowed(self.known), list[Finding]()

    def update(self, data_findings: list[Finding] | None = None) -> None:
        """From the log's trials, and from what the data checks have found by now."""
        self._data_findings = (
            self._data_findings if data_findings is None else self._less_allowed(data_findings)
        )
        # A ruled-out setting is timed only to say what it would gain, and misbehaves as expected.
        trials = [trial for trial in self.log.trials if trial.purpose != "if-fixed"]
        faults = [finding for finding in self._data_findings if finding.code not in precautions.CODES]
        trials = [t for t in trials if not any(f.rules_out(t.settings) for f in faults)]
        known = [*self.known, *self._data_findings]
        found = [*failures.findings_of(trials), *data.of_trials(trials, self.log.workload, known)]
        findings = self._less_allowed(data.merged([*known, *found]))
        self.findings = precautions.affordable(findings, self.space.contexts)

    def _less_allowed(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that --allow names lose their bans."""
        return [
            replace(f, message=f"{f.message} You allowed this.", bans=())
            if f.code in self.options.allow and f.bans
            else f
            for f in findings
        ]

    def allows(self, settings: Settings) -> bool:
        is_ruled_out = any(finding.rules_out(settings) for finding in self.findings)
        return self.is_within_options(settings) and not is_ruled_out and self.limit_on(settings) is None

    def is_within_options(self, settings: Settings) -> bool:
        context, workload = settings.multiprocessing_context, self.log.workload
        is_users_own = settings == workload.baseline and not self.options.contexts
        asked_for = context is None or context in self.space.contexts or is_users_own
        most = self.options.max_workers
        asked_for &= all(is_offered(remedy, settings, workload) for remedy in used_by(settings))
        return asked_for and workload.can_express(settings) and (most is None or settings.num_workers <= most)

    def limit_on(self, settings: Settings) -> Finding | None:
        log, most = self.log, self.options.max_memory
        others = [footprint(settings) for footprint in self.beside]
        found = (
            memory.exceeded(settings, log.workload, node, most, log.trials, others) for node in self.nodes
        )
        return next(filter(None, found), None)
