"""Takes one measurement at a time, and keeps the log, the constraints and the forecast up to date.

The forecast sizes each measurement: how long to sample, what that will cost, and how long the watchdog should
wait for a batch.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from loadertune.answer.snippet import snippet_for_trials
from loadertune.protocol.messages import Calibrate, Measure, TrialLength, Waits
from loadertune.results import PICKLING, Calibration, Estimate, Settings, Trial, Workload
from loadertune.results.trial import Purpose
from loadertune.search.backend import Listener, TrialBackend
from loadertune.search.budget import Budget
from loadertune.search.choice import choose
from loadertune.search.constraints import Constraints
from loadertune.search.costs import trial_length
from loadertune.search.costs.fitting import route_of
from loadertune.search.costs.forecast import Forecast, forecast_of
from loadertune.search.costs.projection import project
from loadertune.search.costs.warm_epochs import is_warmed_by_a_remedy
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace
from loadertune.units import format_seconds

logger = logging.getLogger(__name__)

_VERBS: dict[Purpose, str] = {
    "search": "Timing",
    "confirm": "Repeating",
    "race": "Racing",
    "if-fixed": "Timing, as if fixed,",
}
# A trial is assumed to take this long while there is nothing to predict its length from.
_UNKNOWN_TRIAL_SECONDS = 2.0


@dataclass
class TrialRunner:
    """Runs the trials and calibrations of one loader, and records what each has shown."""

    backend: TrialBackend
    space: SearchSpace
    log: TrialLog
    constraints: Constraints
    budget: Budget
    listener: Listener
    _forecast: Forecast | None = field(default=None, init=False)
    _forecast_made_from: object = field(default=None, init=False)

    @property
    def forecast(self) -> Forecast | None:
        """The estimated run times for all settings, from the measurements so far.

        It is None until something has loaded. The forecast is cached, and is made again only after a
        measurement or a change to the workload.
        """
        inputs = (len(self.log.trials), len(self.log.calibrations), self.log.workload)
        if inputs != self._forecast_made_from:
            self._forecast = forecast_of(self.log, self.space, self.backend.busy_cpus())
            self._forecast_made_from = inputs
        return self._forecast

    def forecast_for(self, workload: Workload) -> Forecast | None:
        """Returns the run time estimates that the same measurements would give for another workload."""
        return forecast_of(self.log.for_workload(workload), self.space)

    def eligible(self) -> list[Estimate]:
        """Returns the estimates of the settings that were timed, and that nothing rules out."""
        if self.forecast is None:
            return []
        measured = self.forecast.measured.values()
        return [estimate for estimate in measured if self.constraints.allows(estimate.settings)]

    def best_timed(self) -> Estimate | None:
        """Returns the best timed settings that are not ruled out, or None. The simplest wins a tie."""
        return choose(self.eligible(), self.space)

    def length(self, settings: Settings) -> TrialLength:
        """Returns how many epochs, seconds and batches a trial of these settings should sample."""
        if self.forecast is None:
            return trial_length.before_any_forecast(self.log.workload)
        length = trial_length.length_for(settings, self.forecast, self.budget.base, self.log.unread_batches)
        if self._can_reuse_workers(settings):
            return replace(length, epochs=1)
        return length

    def cost(self, settings: Settings) -> float:
        """Returns the seconds that a trial of these settings would take now.

        The figure comes from an earlier trial of the same settings, or else is predicted. It includes the
        time to build the dataset again, where that is needed.
        """
        reuses_workers = self._can_reuse_workers(settings)
        earlier_seconds = []
        for trial in self.log.finished_trials(settings):
            if trial.reused_workers == reuses_workers:
                earlier_seconds.append(trial.wall_seconds)
        seconds = min(earlier_seconds, default=0.0)
        if not seconds and self.forecast:
            length = self.length(settings)
            seconds = trial_length.trial_seconds(settings, self.forecast, length, reuses_workers)
        if not seconds:
            seconds = _UNKNOWN_TRIAL_SECONDS
        return seconds + self.backend.seconds_to_ready(settings)

    def reads_cold(self, settings: Settings) -> bool:
        """Returns True if a trial would read only samples that are not cached yet, as a first epoch does."""
        if not self.log.workload.shared_cache:
            return True
        most_batches = self.length(settings).most_batches
        return most_batches is not None and most_batches <= self.log.unread_batches

    def _can_reuse_workers(self, settings: Settings) -> bool:
        """Returns True if an earlier trial left enough workers of the same kind running to serve this one.

        That saves starting them again, where they are slow to start.
        """
        kept = self.backend.kept_workers(settings)
        if kept is None or not 0 < settings.num_workers <= kept.num_workers:
            return False
        if self.log.workload.stream:
            return settings == kept  # A stream's workers keep the shares that they were started with.
        starts_alike = settings.multiprocessing_context == kept.multiprocessing_context
        return starts_alike and route_of(settings) == route_of(kept) and settings.in_order == kept.in_order

    def waits(self, settings: Settings) -> Waits:
        """Returns how long a batch and the workers' start should take, so that a hang can be detected."""
        workload = self.log.workload
        import_seconds = 0.0
        if settings.multiprocessing_context in PICKLING:
            import_seconds = workload.startup_seconds
        if self.forecast is None:
            if settings.num_workers == 0:
                return Waits()
            return Waits(batch_seconds=0.0, start_seconds=settings.num_workers * import_seconds)
        model = self.forecast.model
        pace = self.forecast.pace(settings)
        workers_per_core = max(1.0, settings.num_workers / self.space.cpus)
        making_seconds = max(model.costs.cold.seconds * workers_per_core, pace.first_wave)
        batch_seconds = making_seconds + model.costs.pause + workload.step_seconds
        start_seconds = max(model.start_seconds(settings) + pace.warm_up, import_seconds)
        return Waits(batch_seconds, start_seconds)

    def measure(self, settings: Settings, purpose: Purpose, prune_above: float | None = None) -> Trial:
        """Times a DataLoader with these settings, and records and reports the trial.

        It then updates which settings are ruled out, and the time budget. The trial stops early if a batch
        clearly takes more than `prune_above` seconds.
        """
        self.listener.doing(f"{_VERBS[purpose]} {settings}", True)  # True marks the activity as a trial.
        reads_cold = self.reads_cold(settings)
        request = self._request(settings, purpose, prune_above, reads_cold)
        trial = self.backend.measure(request, self.waits(settings))
        trial = replace(trial, purpose=purpose)
        if self.log.workload.shared_cache:
            trial = _with_warm_epochs_marked(trial, reads_cold)
        self.log.add_trial(trial)
        self.constraints.update()
        self._update_the_budget()
        estimate = self.projection_of(trial)
        if estimate:
            run = format_seconds(estimate.projected_seconds)
            logger.debug("The %s trial of %s projects a run of %s.", purpose, settings, run)
        elif trial.failure:
            logger.debug("The %s trial of %s failed (%s).", purpose, settings, trial.failure.code)
        self.listener.measured(trial, estimate)
        return trial

    def projection_of(self, trial: Trial) -> Estimate | None:
        """Returns the whole training run as extrapolated from this one trial, or None if that failed."""
        if not trial.ok or self.forecast is None:
            return None
        return project(trial, self.forecast.model)

    def _request(
        self, settings: Settings, purpose: Purpose, prune_above: float | None, reads_cold: bool
    ) -> Measure:
        """Returns the message that tells a trial process how to time these settings."""
        workload = self.log.workload
        batch_limit = None
        if workload.batches_from == "given" or purpose == "if-fixed":
            batch_limit = workload.batches
        offset = 0
        if reads_cold:
            offset = self.log.batches_read  # The trial skips the batches that earlier measurements read.
        is_warmed = is_warmed_by_a_remedy(settings, workload)
        is_slow_to_start = False
        if self.forecast:
            is_slow_to_start = self.forecast.model.start_seconds(settings) > trial_length.COSTLY_START
        could_serve_later_trials = settings.persistent_workers and purpose != "if-fixed" and not is_warmed
        return Measure(
            settings=settings,
            snippet=snippet_for_trials(settings, workload),
            length=replace(self.length(settings), hopeless_batch_seconds=prune_above),
            limit=batch_limit,
            expected_batches=workload.batches,
            offset=offset,
            replay=is_warmed or bool(workload.cache) or workload.shared_cache == "fits",
            stall_known=self.log.has_stalled(settings),
            has_own_cache=bool(workload.cache),
            scatters=workload.drifts,
            keep_workers=is_slow_to_start and could_serve_later_trials,
            reuse_workers=self._can_reuse_workers(settings),
            batch=workload.batch,
        )

    def calibrate(self, settings: Settings, what: str, offset: int | None = None, **plan: Any) -> Calibration:
        """Times a few small batches with these settings, and records that for predicting run times.

        `what` describes the measurement in the progress display. `plan` holds further fields of the
        `Calibrate` request. By default it reads samples that nothing has read yet. With an `offset`, it
        starts at that batch, to read samples that another process has read.
        """
        self.listener.doing(f"Measuring {what}")
        workload = self.log.workload
        reads_again = offset is not None
        if offset is None:
            offset = self.log.batches_read
        request = Calibrate(
            settings=settings,
            snippet=snippet_for_trials(settings, workload),
            offset=offset,
            scatters=workload.drifts,
            stall_known=self.log.has_stalled(settings),
            **plan,
        )
        calibration = self.backend.calibrate(request, self.waits(settings))
        calibration = replace(calibration, warm=reads_again)
        self.log.add_calibration(calibration)
        self._update_the_budget()
        return calibration

    def _update_the_budget(self) -> None:
        """Updates the time budget after a measurement.

        How far it may extend follows the latest estimate of the user's run. If the measurement overran the
        budget, that is extended now.
        """
        if self.forecast:
            self.budget.limit_by(self.forecast.seconds(self.log.workload.baseline))
        self.budget.make_room(0.0, "finish a measurement that took longer than predicted")


def _with_warm_epochs_marked(trial: Trial, first_was_cold: bool) -> Trial:
    """Returns the trial with `replayed` set on every epoch whose samples came from a shared cache.

    That is every epoch but the first, and the first too unless `first_was_cold`.
    """
    epochs = []
    for number, epoch in enumerate(trial.epochs):
        is_cold = number == 0 and first_was_cold
        epochs.append(replace(epoch, replayed=not is_cold))
    return replace(trial, epochs=tuple(epochs))
