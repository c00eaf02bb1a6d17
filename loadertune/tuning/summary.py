"""Turns whatever has been measured so far into a result."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.checks import DATA_CODES
from loadertune.diagnose import bottleneck, data, failures, memory, notes
from loadertune.errors import LoadertuneError
from loadertune.model.options import ALLOWABLE, Options
from loadertune.model.privacy import scrub, scrubbed_finding
from loadertune.model.reading import TimeSpent
from loadertune.remedies import used_by, without_speed_ups, wraps
from loadertune.results import SCHEMA, Estimate, Finding, Result, Settings
from loadertune.search.explanation import facts_about
from loadertune.search.gain import gain_of
from loadertune.search.projection import project
from loadertune.search.real_race import RealRace
from loadertune.snippet import choice_of
from loadertune.tuning import wrapping
from loadertune.tuning.answer import recommend
from loadertune.tuning.budget_notes import budget_notes
from loadertune.tuning.setup import Tools
from loadertune.version import VERSION


class Summary:
    def __init__(self, tools: Tools, options: Options) -> None:
        self.time_spent = TimeSpent()
        self._runner, self._log, self._constraints = tools.runner, tools.runner.log, tools.runner.constraints
        self._evidence, self._secrets, self._options = tools.checks.evidence, tools.secrets, options
        self._checks = tools.checks
        self._machine = self._constraints.nodes[0].machine

    def _estimates(self, chosen: Settings, real: dict[Settings, Estimate]) -> list[Estimate]:
        """All that were timed. Predictions stand in for the two choices, and for each start method's row."""
        log, forecast, workload = self._log, self._runner.forecast, self._log.workload
        if forecast is None:
            return []
        plain_starts = (start.settings for start in log.starts if not start.settings.remedies)
        shown = [*forecast.measured, *real, chosen, *plain_starts]
        is_wrong = any(
            f.code in ALLOWABLE and f.rules_out(workload.baseline) for f in self._constraints.findings
        )
        shown += [workload.baseline] * (is_wrong or self._constraints.allows(workload.baseline))
        return [
            replace(
                real.get(settings) or forecast.estimate(settings),
                eligible=self._constraints.allows(settings),
                memory_bytes=memory.footprint(settings, workload, log.trials, self._machine.rules_of).memory,
            )
            for settings in dict.fromkeys(shown)
            if settings in forecast.measured or settings not in log.failed
        ]

    def bottleneck(self, chosen: Settings | None = None) -> Finding | None:
        facts = facts_about(chosen or recommend(self._runner, self._evidence), self._runner)
        return bottleneck.explain(facts) if facts else None

    def result(self, interrupted: bool, answer: Settings | None, race: RealRace | None) -> Result:
        log, workload, forecast = self._log, self._log.workload, self._runner.forecast
        settings = answer or recommend(self._runner, self._evidence)
        if not self._constraints.allows(settings):
            raise self._nothing_loads()
        estimates = self._estimates(settings, race.estimates if race else {})
        seconds = {estimate.settings: estimate.projected_seconds for estimate in estimates}
        doubt = data.doubt_about(settings, self._evidence, workload)
        allowed = [f.code for f in self._constraints.findings if f.code in self._options.allow]
        doubt = f"{allowed[0]} was found, and allowed" if allowed and settings.num_workers else doubt
        machine = replace(self._machine, busy_cpus=round(self._runner.bench.busy_cpus(), 1))
        costs = forecast.model.costs if forecast else None
        findings = [
            *self._faults(settings, seconds.get(settings)),
            *self._limits(settings),
            *(self._about_the_race(race, settings) if race else ()),
            *notes.side_effects(settings, workload),
            *notes.conditions(machine, workload, costs, seconds.get(settings)),
            *([Finding("unverified", f"Data unverified: {doubt}.")] if doubt else []),
            *(
                []
                if interrupted
                else budget_notes(self._runner, self._evidence, race.challenger if race else settings)
            ),
        ]
        if lagging := notes.lagging_rank(log.trials, settings, self._constraints.nodes, workload):
            findings.append(lagging)
        was_overruled = settings != (
            race.challenger if race and race.gain else recommend(self._runner, self._evidence)
        )
        if not was_overruled and (limit := self.bottleneck(settings)):
            findings.append(bottleneck.with_details(limit, self.time_spent, workload))
        findings += wrapping.findings(self._runner, settings)

        readings = *self._evidence.readings, *self._evidence.references
        failed = [run.failure for runs in (log.trials, readings) for run in runs if run.failure]
        was_timed = forecast is not None and workload.baseline in forecast.measured
        is_compared = settings != workload.baseline and workload.baseline in seconds
        is_compared &= was_timed or self._constraints.allows(workload.baseline)
        return Result(
            schema=SCHEMA,
            version=VERSION,
            machine=machine,
            workload=workload,
            baseline=choice_of(workload.baseline, workload, seconds.get(workload.baseline)),
            recommendation=choice_of(settings, workload, seconds.get(settings)),
            gain=((race and race.gain) or gain_of(log.trials, forecast, settings))
            if forecast and is_compared
            else None,
            findings=tuple(scrubbed_finding(finding, failed, self._secrets) for finding in findings),
            estimates=tuple(estimates),
            trials=(*log.trials, *(race.trials if race else ())),
            sizing=() if workload.step_seconds else bottleneck.sizing(estimates),
            data_check="unverified" if doubt else "passed",
            tuning_seconds=self._runner.budget.spent,
            check_seconds=self._checks.seconds,
            interrupted=interrupted,
            nodes=self._constraints.nodes if workload.ranks > 1 else (),
            calibrations=tuple(log.calibrations),
        )

    def _about_the_race(self, race: RealRace, chosen: Settings) -> Iterator[Finding]:
        if race.gain and chosen != race.challenger:
            message = (
                f"With a stand-in step, {race.challenger} looked faster. On the script's own steps it ran at"
                f" {race.gain.ratio:.2f}× your speed ({race.gain.low:.2f}× to {race.gain.high:.2f}×),"
                " which is no sure gain, so it was dropped."
            )
            yield Finding("lost-on-real-steps", message)
        elif not race.gain:
            why = f"with a stand-in step, not timed on real ones: {scrub(race.why_not, self._secrets)}."
            if chosen == race.challenger:
                yield Finding("gain-projected", f"The gain is projected {why}")
            else:
                yield Finding(
                    "gain-projected",
                    f"{race.challenger} may be faster, but its gain is small, and only projected {why}",
                )

    def _nothing_loads(self) -> LoadertuneError:
        reasons = ["\n".join(filter(None, (f.message, f.fix))) for f in self._constraints.findings if f.bans]
        return LoadertuneError("\n".join(["No setting could load the data.", *reasons]), 1)

    def _faults(self, chosen: Settings, seconds: float | None) -> Iterator[Finding]:
        log, forecast = self._log, self._runner.forecast
        fixed = next((trial for trial in log.trials if trial.purpose == "if-fixed" and trial.ok), None)
        cures = {remedy.cures: remedy.name for remedy in used_by(chosen)}
        for finding in self._constraints.findings:
            if finding.code in cures and finding.code in log.workload.curable:
                cured = f"The snippet cures this ({cures[finding.code]}), and passed the same check."
                yield replace(finding, message=f"{finding.message} {cured}")
                continue
            held_back = fixed and finding.code in DATA_CODES and finding.rules_out(fixed.settings)
            if fixed and held_back and forecast and seconds:
                speedup = seconds / project(fixed, forecast.model).projected_seconds
                finding = replace(finding, speedup_if_fixed=speedup)
            yield finding
        is_mac = self._machine.rules_of == "darwin"
        if slow := failures.slow_shutdown(log.trials, log.starts, log.workload, is_mac):
            yield slow
        context = chosen.multiprocessing_context or self._runner.space.contexts[0]
        if slow := failures.slow_start(log.starts, context, wraps(chosen)):
            yield slow

    def _limits(self, chosen: Settings) -> Iterator[Finding]:
        """Reports a limit only if it rules out the baseline, or twice the recommended workers."""
        constraints, workload = self._constraints, self._log.workload
        context = chosen.multiprocessing_context or self._runner.space.contexts[0]
        more = without_speed_ups(chosen).but(
            num_workers=max(2 * chosen.num_workers, 2), multiprocessing_context=context
        )
        limit = constraints.limit_on(workload.baseline)
        if limit:
            yield replace(limit, level="problem")
        elif constraints.is_within_options(more):
            limit = constraints.limit_on(more) or constraints.limit_on(more.but(remedies=()))
            if limit and all(finding.code != limit.code for finding in constraints.findings):
                yield replace(limit, bans=())
        is_held_back = limit is not None and limit.code == "memory-limit" and not chosen.num_workers
        if copied := memory.copied_objects(more if is_held_back else chosen, workload, self._log.trials):
            yield copied
