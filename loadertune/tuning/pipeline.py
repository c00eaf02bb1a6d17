"""Runs a tuning's stages, the most useful first: calibrate, check the data, search, race, explain."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from loadertune.checks import DATA_CODES
from loadertune.diagnose import bottleneck
from loadertune.errors import DeviceBusy
from loadertune.execution.supervisor.launcher import RankLost
from loadertune.model.messages import Profile
from loadertune.model.options import Options
from loadertune.model.reading import TimeSpent
from loadertune.remedies import used_by, without_speed_ups
from loadertune.results import RANK_LOST, Context, Finding, Result, Settings, Trial
from loadertune.results.finding import device_busy
from loadertune.results.trial import Purpose
from loadertune.search import calibrating, race, strategies
from loadertune.search.bench import Filter, Listener, anything
from loadertune.search.candidates import Candidates
from loadertune.search.choice import choose, is_hidden
from loadertune.search.projection import project
from loadertune.search.real_race import RealRace
from loadertune.search.strategies import SEARCH_RESERVE
from loadertune.tuning import wrapping
from loadertune.tuning.answer import recommend
from loadertune.tuning.environment import Environment
from loadertune.tuning.setup import Tools, set_up
from loadertune.tuning.summary import Summary

_MOST_VERIFICATIONS = 6
_PROFILE_SECONDS = 0.25
_LONGEST_PROFILE = 3.0


def run(options: Options, listener: Listener, environment: Environment) -> Result:
    """Ctrl-C or a lost rank, once the dataset is built, gives the best so far, marked `interrupted`."""
    return even_if_the_device_is_busy(lambda given: _run(given, listener, environment), options)


def even_if_the_device_is_busy(tune: Callable[[Options], Result], options: Options) -> Result:
    try:
        return tune(options)
    except DeviceBusy as error:  # afresh, since times with the copy and without it do not compare
        result = tune(replace(options, device="cpu", study=None))
        return replace(result, findings=(device_busy(str(error)), *result.findings))


def _run(options: Options, listener: Listener, environment: Environment) -> Result:
    check_the_study(options)
    tuning = Tuning(options, set_up(options, listener, environment))
    try:
        tuning.run_stages()
    except KeyboardInterrupt:
        return tuning.result(interrupted=True)
    except RankLost as error:
        result = tuning.result(interrupted=True)
        return replace(result, findings=(Finding(RANK_LOST, str(error), "problem"), *result.findings))
    return tuning.result(interrupted=False)


def check_the_study(options: Options) -> None:
    if options.study:
        from loadertune.search.study import check_is_study  # late: only a study or a sampler needs Optuna

        check_is_study(options.study)


class Tuning:
    def __init__(self, options: Options, tools: Tools) -> None:
        self._options, self._pool, self._checks = options, tools.pool, tools.checks
        self._runner, self._log, self._budget = tools.runner, tools.runner.log, tools.runner.budget
        self._allows = tools.runner.constraints.allows
        self._machine = tools.runner.constraints.nodes[0].machine
        self._tools, self._summary = tools, Summary(tools, options)

    def run_stages(self, races: bool = True) -> None:
        with contextlib.ExitStack() as stack:
            self._resume(stack)
            self._stages(races)

    def result(
        self, interrupted: bool, answer: Settings | None = None, race: RealRace | None = None
    ) -> Result:
        """`answer` overrules the search's own."""
        if interrupted:
            self._checks.judge()
        return self._summary.result(interrupted, answer, race)

    def _resume(self, stack: contextlib.ExitStack) -> None:
        if not (path := self._options.study):
            return
        from loadertune.search.study import identity, open_study

        runner = self._runner
        ours = identity(self._options, self._log.workload, self._machine)
        study = stack.enter_context(open_study(path, ours))
        stack.callback(study.mark_eligible, self._allows)
        for trial in study.trials:
            self._log.add_trial(trial)
        runner.constraints.update()

        def record(trial: Trial) -> None:
            if trial.purpose == "search":
                model = runner.forecast and runner.forecast.model
                study.record(trial, project(trial, model).projected_seconds if trial.ok and model else None)
            study.mark_eligible(self._allows)

        runner.after_a_trial = record

    def _stages(self, races: bool) -> None:
        self._calibrate()
        if self._checks.is_cheap():
            self._checks.check_first_start_method()
        winner = self._search_in_one_process() if self._pool.one_at_a_time else self._search()
        baseline = self._log.workload.baseline
        self._time_if_only_data_rules_out(baseline, "race")
        if (
            races
            and winner
            and winner != baseline
            and self._allows(baseline)
            and self._can_take_turns(winner)
        ):
            race.race(self._runner, winner)
        if self._allows(baseline) and recommend(self._runner, self._checks.evidence) == baseline:
            self._checks.verify(baseline)
        self._time_as_if_fixed()
        self._summary.time_spent = self._profile()
        if not (self._log.workload.wraps or self._is_hidden()):
            wrapping.inspect(self._tools)
        if not self._pool.one_at_a_time:
            self._compare_start_methods(reserve=0.02)

    def _calibrate(self) -> None:
        """A calibration finds no fault itself. If one fails, the data checks find out why."""
        in_process = False
        while calibration := calibrating.measure_a_sample(self._runner, self._machine, in_process):
            failure = calibration.failure
            if calibration.ok or (failure and failure.code == "out-of-time"):
                break
            # Only loading in-process tells a long, silent warm-up from a hang.
            in_process = not in_process and failure is not None and failure.is_silence
            if not in_process:
                self._checks.check_first_start_method()
        if self._runner.forecast is None:
            self._budget.limit_by(0.0)
        self._pool.weigh_builds_against(self._budget.ceiling)

    def _search(self) -> Settings | None:
        if not self._checks.is_cheap():
            self._check_the_leader()  # before the reference, so that one trial process serves both
        self._checks.ensure_a_reference()
        self._check_the_leader()
        self._inspect_if_asked()
        return self._find_winner(anything)

    def _search_in_one_process(self) -> Settings | None:
        """Forked workers go first: pickling the dataset, or reading it in-process, changes it for good."""
        self._check_the_leader()
        has_read = bool(self._checks.evidence.references)

        def leaves_time_to_read(settings: Settings) -> bool:
            cost = self._runner.cost(settings) + self._checks.reference_seconds()
            return settings.num_workers > 0 and self._budget.could_fit(cost)

        provisional = self._find_winner(anything if has_read else leaves_time_to_read)
        self._compare_start_methods(SEARCH_RESERVE)
        self._checks.ensure_a_reference()
        self._inspect_if_asked()
        needs_build = self._pool.seconds_to_ready
        return self._find_winner(
            lambda s: not (provisional and self._allows(provisional) and s.num_workers and needs_build(s))
        )

    def _check_the_leader(self) -> None:
        """From here on there is an answer, though only a predicted one."""
        for _ in range(_MOST_VERIFICATIONS):
            proposals = (proposal.settings for proposal in strategies.proposals(self._runner) if proposal.why)
            plain = (s for s in proposals if s == without_speed_ups(s))  # those are never just predicted
            leader = next((s for s in plain if s != self._log.workload.baseline), None)
            if leader is None or not leader.num_workers:
                return
            if calibrating.needs_its_start_measured(self._runner, leader):
                if not self._budget.could_fit(calibrating.start_cost(self._runner, leader)):
                    return
                calibrating.measure_a_start(self._runner, leader)
                continue
            self._checks.verify(leader)
            if self._allows(leader):
                return

    def _find_winner(self, only: Filter) -> Settings | None:
        """Searches again for as long as a close look at the winner's data rules it out."""
        runner, baseline = self._runner, self._log.workload.baseline
        for _ in range(_MOST_VERIFICATIONS):
            if self._options.sampler == "structured":
                strategies.search(runner, only)
            else:
                from loadertune.search import samplers

                samplers.search(runner, self._options.sampler, only)
            race.confirm(runner, only)
            chosen = choose(race.eligible(runner), runner.space)
            if chosen is None:
                return None
            self._checks.verify(chosen.settings)
            if self._allows(baseline) and self._checks.is_cheap():
                self._checks.verify(baseline)
            if self._allows(chosen.settings):
                return chosen.settings
        return None

    def _can_take_turns(self, winner: Settings) -> bool:
        contenders = winner, self._log.workload.baseline
        in_one_process = all(s.num_workers and not self._pool.seconds_to_ready(s) for s in contenders)
        return in_one_process or not self._pool.one_at_a_time

    def _time_if_only_data_rules_out(self, settings: Settings, purpose: Purpose) -> None:
        """So that the output can say what the safe answer costs."""
        constraints = self._runner.constraints
        codes = {finding.code for finding in constraints.findings if finding.rules_out(settings)}
        could_run = codes and codes <= DATA_CODES and not constraints.limit_on(settings)
        if could_run and self._budget.fits(self._runner.cost(settings)):
            self._runner.measure(settings, purpose)

    def _time_as_if_fixed(self) -> None:
        runner = self._runner
        cured = {remedy.cures for remedy in used_by(recommend(runner, self._checks.evidence))}
        if runner.forecast is None or not any(
            f.code in DATA_CODES - cured for f in runner.constraints.findings
        ):
            return
        family = Settings(1, runner.space.contexts[0], persistent_workers=self._log.workload.epochs > 1)
        held_back = Candidates(
            runner.forecast, runner.space, lambda s: not (self._allows(s) or runner.constraints.limit_on(s))
        )
        freed = held_back.best_count(family)
        if freed:
            self._time_if_only_data_rules_out(freed.settings, "if-fixed")

    def _is_hidden(self) -> bool:
        forecast, best = self._runner.forecast, recommend(self._runner, self._checks.evidence)
        return forecast is None or is_hidden(forecast.estimate(best), self._log.workload)

    def _inspect_if_asked(self) -> None:
        if self._log.workload.wraps:
            wrapping.inspect(self._tools)

    def _profile(self) -> TimeSpent:
        limit, forecast = self._summary.bottleneck(), self._runner.forecast
        if not (limit and forecast and limit.code in bottleneck.WORTH_A_PROFILE):
            return TimeSpent()
        costs = forecast.model.costs
        loading = 2 * costs.warm_up + 3 * costs.cold.seconds
        needed = _PROFILE_SECONDS + loading + self._pool.seconds_to_look
        if needed > _LONGEST_PROFILE or not self._budget.fits(needed):
            return TimeSpent()
        return self._pool.profile(Profile(_PROFILE_SECONDS, self._log.batches_read))

    def _compare_start_methods(self, reserve: float) -> None:
        """Every platform has spawn, so any two results have that row in common. A forkserver's start costs
        another import of torch, which is worth it only where the user cannot simply fork.
        """
        self._time_one_start("fork", reserve)
        self._checks.check_pickling(reserve)
        self._time_one_start("spawn", reserve)
        if self._runner.space.contexts[0] != "fork" or not self._allows(Settings(2, "fork", True)):
            self._time_one_start("forkserver", reserve)

    def _time_one_start(self, context: Context, reserve: float) -> None:
        runner, settings, workload = self._runner, Settings(1, context), self._log.workload
        own = runner.forecast and runner.forecast.measured.get(workload.baseline)
        if own and self._allows(workload.baseline) and is_hidden(own, workload):
            return
        is_new = calibrating.needs_its_start_measured(runner, settings)
        is_wanted = is_new and calibrating.may_start(runner, settings)
        if is_wanted and self._budget.fits(calibrating.start_cost(runner, settings), reserve):
            calibrating.measure_a_start(runner, settings)
