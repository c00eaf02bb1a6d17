"""The order of a tuning's stages, which is the order of their value."""

import contextlib
from dataclasses import replace

from loadertune.diagnose import bottleneck
from loadertune.diagnose.data import DATA_CODES
from loadertune.model.finding import RANK_LOST, Finding
from loadertune.model.messages import Profile
from loadertune.model.options import Options
from loadertune.model.reading import Hotspot
from loadertune.model.result import Result
from loadertune.model.settings import Context, Settings
from loadertune.model.trial import Trial
from loadertune.runner.crew import Crew, RankLost
from loadertune.search import calibrating, race, strategies
from loadertune.search.bench import Listener
from loadertune.search.candidates import Candidates
from loadertune.search.choice import choose, is_hidden
from loadertune.search.projection import project
from loadertune.search.strategies import SEARCH_RESERVE, Filter
from loadertune.tuning.answer import recommend
from loadertune.tuning.setup import Tools, set_up
from loadertune.tuning.summary import Summary

_MOST_VERIFICATIONS = 6
_PROFILE_SECONDS = 0.25
_LONGEST_PROFILE = 3.0


def run(options: Options, listener: Listener, crew: Crew) -> Result:
    """Ctrl-C or a lost rank, once the dataset is built, gives the best so far, marked `interrupted`."""
    if options.study:
        from loadertune.search.study import check_is_study  # late: only a study or a sampler needs Optuna

        check_is_study(options.study)
    return _Tuning(options, set_up(options, listener, crew)).run()


def _anything(settings: Settings) -> bool:
    return True


class _Tuning:
    def __init__(self, options: Options, tools: Tools) -> None:
        self._options, self._pool, self._runner, self._checks = (
            options,
            tools.pool,
            tools.runner,
            tools.checks,
        )
        self._log, self._budget, self._allows = (
            tools.runner.log,
            tools.runner.budget,
            tools.runner.constraints.allows,
        )
        self._machine = tools.runner.constraints.nodes[0].machine
        self._summary = Summary(tools, options)

    def run(self) -> Result:
        interrupted, lost = False, []
        try:
            with contextlib.ExitStack() as stack:
                self._resume(stack)
                self._stages()
        except KeyboardInterrupt:
            interrupted = True
        except RankLost as error:
            interrupted, lost = True, [Finding(RANK_LOST, str(error), "problem")]
        if interrupted:
            self._checks.judge()
        result = self._summary.result(interrupted)
        return replace(
            result,
            findings=(*lost, *result.findings),
            tuning_seconds=self._budget.spent,
            check_seconds=self._checks.seconds,
        )

    def _resume(self, stack: contextlib.ExitStack) -> None:
        if not (path := self._options.study):
            return
        from loadertune.search.study import identity, open_study

        runner = self._runner
        study = stack.enter_context(
            open_study(path, identity(self._options, self._log.workload, self._machine))
        )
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

    def _stages(self) -> None:
        self._calibrate()
        if self._checks.is_cheap():
            self._checks.survey()
        winner = self._search_in_one_host() if self._pool.frugal else self._search()
        self._time_a_ruled_out_baseline()
        baseline = self._log.workload.baseline
        if winner and winner != baseline and self._allows(baseline) and self._can_take_turns(winner):
            race.race(self._runner, winner)
        if self._allows(baseline) and self._recommendation() == baseline:
            self._checks.verify(baseline)
        self._time_as_if_fixed()
        self._summary.hotspots = self._profile()
        if not self._pool.frugal:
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
                self._checks.survey()
        if self._runner.forecast is None:
            self._budget.limit_by(0.0)
        self._pool.weigh_builds_against(self._budget.ceiling)

    def _recommendation(self) -> Settings:
        return recommend(self._runner, self._checks.evidence)

    def _search(self) -> Settings | None:
        if not self._checks.is_cheap():
            self._check_the_leader()  # before the reference, so that one host serves both
        self._checks.ensure_a_reference()
        self._check_the_leader()
        return self._find_winner(_anything)

    def _search_in_one_host(self) -> Settings | None:
        """Forked workers go first: pickling the dataset, or reading it in-process, changes it for good."""
        self._check_the_leader()
        has_read = bool(self._checks.evidence.references)

        def leaves_time_to_read(settings: Settings) -> bool:
            cost = self._runner.cost(settings) + self._checks.reference_seconds()
            return settings.num_workers > 0 and self._budget.could_fit(cost)

        provisional = self._find_winner(_anything if has_read else leaves_time_to_read)
        self._compare_start_methods(SEARCH_RESERVE)
        self._checks.ensure_a_reference()
        return self._find_winner(
            lambda s: not (provisional and s.num_workers and self._pool.seconds_to_ready(s))
        )

    def _check_the_leader(self) -> None:
        """From here on there is an answer, though only a predicted one."""
        for _ in range(_MOST_VERIFICATIONS):
            wishes = (wish.settings for wish in strategies.wishes(self._runner) if wish.why)
            leader = next((s for s in wishes if s != self._log.workload.baseline), None)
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
        in_one_host = all(s.num_workers and not self._pool.seconds_to_ready(s) for s in contenders)
        return in_one_host or not self._pool.frugal

    def _only_its_data_rules_out(self, settings: Settings) -> bool:
        constraints = self._runner.constraints
        codes = {finding.code for finding in constraints.findings if finding.rules_out(settings)}
        return bool(codes) and codes <= DATA_CODES and not constraints.limit_on(settings)

    def _time_a_ruled_out_baseline(self) -> None:
        """So that the output can say what the safe answer costs."""
        baseline = self._log.workload.baseline
        if self._only_its_data_rules_out(baseline) and self._budget.fits(self._runner.cost(baseline)):
            self._runner.measure(baseline, "race")

    def _time_as_if_fixed(self) -> None:
        runner = self._runner
        if runner.forecast is None or not any(f.code in DATA_CODES for f in runner.constraints.findings):
            return
        family = Settings(1, runner.space.contexts[0], persistent_workers=self._log.workload.epochs > 1)
        fitting = Candidates(runner.forecast, runner.space, lambda s: not runner.constraints.limit_on(s))
        freed = fitting.best_count(family)
        if (
            freed
            and self._only_its_data_rules_out(freed.settings)
            and self._budget.fits(runner.cost(freed.settings))
        ):
            runner.measure(freed.settings, "if-fixed")

    def _profile(self) -> list[Hotspot]:
        limit, forecast = self._summary.bottleneck(), self._runner.forecast
        if not (limit and forecast and limit.code in bottleneck.OWN_CODE):
            return []
        costs = forecast.model.costs
        needed = (
            _PROFILE_SECONDS
            + costs.warm_up
            + 2 * costs.cold.seconds
            + self._pool.seconds_to_ready(Settings())
        )
        if needed > _LONGEST_PROFILE or not self._budget.fits(needed):
            return []
        return self._pool.profile(Profile(_PROFILE_SECONDS, self._log.batches_read))

    def _compare_start_methods(self, reserve: float) -> None:
        """Every platform has spawn, so any two results have that row in common. A forkserver's start costs
        another import of torch, which is worth it only where the user cannot simply fork.
        """
        self._time_one_start("fork", reserve)
        self._checks.survey_pickling(reserve)
        self._time_one_start("spawn", reserve)
        if self._runner.space.contexts[0] != "fork" or not self._allows(Settings(2, "fork", True)):
            self._time_one_start("forkserver", reserve)

    def _time_one_start(self, context: Context, reserve: float) -> None:
        runner, settings, workload = self._runner, Settings(1, context), self._log.workload
        own = runner.forecast and runner.forecast.measured.get(workload.baseline)
        if own and self._allows(workload.baseline) and is_hidden(own, workload):
            return
        is_wanted = calibrating.may_start(runner, settings) and calibrating.needs_its_start_measured(
            runner, settings
        )
        if is_wanted and self._budget.fits(calibrating.start_cost(runner, settings), reserve):
            calibrating.measure_a_start(runner, settings)
