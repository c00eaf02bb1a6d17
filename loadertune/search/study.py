"""The search, which is an ordinary Optuna study.

The sampler chooses settings, a trial times them, and its value is the projected length of the whole run.
Each trial of the study also carries its raw timings, from which the log is rebuilt when a study is resumed.
The race stays outside the study, since it tests one answer and searches nothing.
"""

import contextlib
import logging

import optuna
from optuna.trial import TrialState

from loadertune.errors import LoadertuneError
from loadertune.results import Choice, Settings, Trial
from loadertune.results.codec import encode
from loadertune.search import tolerance
from loadertune.search.budget import SEARCH_RESERVE
from loadertune.search.choice import fastest
from loadertune.search.costs.warm_epochs import may_warm_up
from loadertune.search.parameters import parameters_for
from loadertune.search.runner import TrialRunner
from loadertune.search.samplers.base import SettingsSampler
from loadertune.search.space import Filter, anything
from loadertune.search.storage import RAW_TIMINGS, StudyStorage

logger = logging.getLogger(__name__)

# A trial that is clearly this many times slower than the best is stopped early (pruned).
_HOPELESS = 1.5
# At most this many of the settings that are close to the best get a second trial.
_FINALISTS = 2
_SURE_ERROR = 0.02  # A repeat would not improve on a relative error as small as this.


class Search:
    """Runs the trials that the sampler chooses, and records each one in the Optuna study."""

    def __init__(self, runner: TrialRunner, sampler: SettingsSampler, storage: StudyStorage) -> None:
        """Attaches the sampler to the study, and copies the trials of a resumed study into the log."""
        self._runner = runner
        self._sampler = sampler
        self._storage = storage
        self.study = storage.study
        self.study.sampler = sampler
        for trial in storage.finished_trials():
            logger.debug("Reusing the study's trial of %s.", trial.settings)
            runner.log.add_trial(trial)
        runner.constraints.update()

    def run(self, only: Filter = anything) -> None:
        """Times settings that pass `only` until the sampler has none left, and then repeats near ties.

        It may be called again once more settings are ruled out.
        """
        while self._sampler.prepare(only):
            self._run_a_trial()
        for settings in self._close_contenders():
            is_affordable = self._runner.budget.fits(self._runner.cost(settings), SEARCH_RESERVE)
            if only(settings) and self._runner.reads_cold(settings) and is_affordable:
                self.time(settings, "the fastest of several close trials is partly luck")

    def time(self, settings: Settings, reason: str) -> None:
        """Times these settings as a trial of the study, without asking the sampler. `reason` is logged."""
        verb = "Repeating" if self._runner.log.was_searched(settings) else "Trying"
        logger.debug("%s %s, because %s.", verb, settings, reason)
        self._sampler.parameters = parameters_for(self._runner, settings)
        with self._storage.in_use():
            self.study.enqueue_trial(self._sampler.parameters.values_of(settings))
        self._run_a_trial()

    def _run_a_trial(self) -> None:
        """Takes the study's next trial, times its settings, and reports the outcome to the study.

        It uses `ask` and `tell`, because `optimize` turns Ctrl-C or a locked file into errors of its own.
        """
        with self._storage.in_use():
            trial = self.study.ask()
        try:
            settings = self._eligible_settings_of(trial)
            measured = None
            if settings:
                measured = self._measure(settings)
        except BaseException:
            with contextlib.suppress(LoadertuneError):
                self._tell(trial, None)
            raise
        self._tell(trial, measured)
        self._storage.mark_eligible(self._runner.constraints.allows)

    def _eligible_settings_of(self, trial: optuna.Trial) -> Settings | None:
        """Returns the settings of an Optuna trial, or None if they are invalid or ruled out.

        Our samplers choose only eligible settings, but anyone can put a trial into a saved study's queue.
        """
        try:
            with self._storage.in_use():
                settings = self._sampler.parameters.suggest(trial)
                trial.set_user_attr("settings", str(settings))
        except ValueError as error:
            logger.debug("Skipping a queued trial, because its parameters are wrong (%s).", error)
            return None
        objection = self._runner.constraints.objection_to(settings)
        if objection:
            logger.debug("Skipping the queued trial of %s, because %s.", settings, objection)
            return None
        return settings

    def _measure(self, settings: Settings) -> Trial:
        """Times these settings. A first trial is stopped early if it is hopeless, but a repeat never is."""
        if self._runner.log.was_searched(settings):
            return self._runner.measure(settings, "confirm")
        return self._runner.measure(settings, "search", self._hopeless_batch_seconds(settings))

    def _tell(self, trial: optuna.Trial, measured: Trial | None) -> None:
        """Reports a trial to Optuna as failed, pruned or complete. Its value is the whole run's time."""
        estimate = None
        if measured:
            estimate = self._runner.projection_of(measured)
        with self._storage.in_use():
            if measured:
                trial.set_user_attr(RAW_TIMINGS, encode(measured))
            if measured is None or estimate is None:
                self.study.tell(trial, state=TrialState.FAIL)
            elif measured.pruned:
                trial.report(estimate.projected_seconds, step=0)  # A pruned trial keeps this as its value.
                self.study.tell(trial, state=TrialState.PRUNED)
            else:
                self.study.tell(trial, estimate.projected_seconds)

    def _hopeless_batch_seconds(self, settings: Settings) -> float | None:
        """Returns the time of a batch above which a trial is stopped early (pruned), or None for never.

        The user's own settings and loading without workers are never pruned, since others are compared with
        them. Nor are settings that a cache may speed up later.
        """
        workload = self._runner.log.workload
        is_a_reference = settings.num_workers == 0 or settings == workload.baseline
        best = fastest(self._runner.eligible())
        if best is None or is_a_reference or may_warm_up(settings, workload):
            return None
        return _HOPELESS * best.projected_seconds / (workload.epochs * workload.batches)

    def _close_contenders(self) -> list[Settings]:
        """Returns the settings so near the fastest that they need a second trial to tell them apart."""
        forecast = self._runner.forecast
        baseline = self._runner.log.workload.baseline
        estimates = self._runner.eligible()
        best = fastest(estimates)
        chosen = self._runner.best_timed()
        if forecast is None or best is None or chosen is None or chosen.settings == baseline:
            return []
        longest_tie = forecast.tolerance.timed_tie * best.projected_seconds
        close = []
        for estimate in estimates:
            could_tie = tolerance.LEAST_SECONDS < estimate.projected_seconds < longest_tie
            if could_tie and estimate.settings != baseline:  # The baseline has its turn in the race.
                close.append(estimate)
        if len(close) < 2 or all(estimate.error < _SURE_ERROR for estimate in close):
            return []
        # The cost model is independent of these trials' noise, so no repeat is needed if it agrees.
        favoured = min(close, key=lambda estimate: forecast.model.run_seconds(estimate.settings))
        if chosen is best and favoured is chosen:
            return []
        # The chosen settings come first, and then the others from the fastest to the slowest.
        close.sort(key=lambda estimate: (estimate is not chosen, estimate.projected_seconds))
        finalists = close[:_FINALISTS]
        return [estimate.settings for estimate in finalists if estimate.trials == 1]

    def record(self, recommendation: Choice) -> None:
        """Saves the recommended settings and the timings of small batches as attributes of the study."""
        with self._storage.in_use():
            self.study.set_user_attr("calibrations", encode(self._runner.log.calibrations))
            self.study.set_user_attr("recommendation", encode(recommendation))

    def close(self) -> None:
        """Marks the saved trials of settings that have since been ruled out, and closes the storage.

        An error in writing the file is ignored here, since `record` has reported it already.
        """
        with contextlib.closing(self._storage), contextlib.suppress(LoadertuneError):
            self._storage.mark_eligible(self._runner.constraints.allows)
