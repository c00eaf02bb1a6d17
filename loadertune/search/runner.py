"""Runs one trial or calibration on a bench, sized by the forecast, and logs it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from loadertune.model.messages import Calibrate, Measure, TrialLength, Waits
from loadertune.remedies import cached_share
from loadertune.results import Calibration, Settings, Trial, Workload
from loadertune.results.trial import Purpose
from loadertune.search import trial_length
from loadertune.search.bench import Bench, Listener, SearchSpace
from loadertune.search.budget import Budget
from loadertune.search.constraints import Constraints
from loadertune.search.fitting import route_of
from loadertune.search.forecast import Forecast, forecast_of
from loadertune.search.log import TrialLog
from loadertune.search.projection import project
from loadertune.snippet import snippet_for_trials

_VERBS: dict[Purpose, str] = {
    "search": "Timing",
    "confirm": "Repeating",
    "race": "Racing",
    "if-fixed": "Timing, as if fixed,",
}
_UNKNOWN_TRIAL_SECONDS = 2.0


@dataclass
class TrialRunner:
    bench: Bench
    space: SearchSpace
    log: TrialLog
    constraints: Constraints
    budget: Budget
    listener: Listener
    after_a_trial: Callable[[Trial], None] | None = None
    _forecast: tuple[object, Forecast | None] = None, None

    @property
    def forecast(self) -> Forecast | None:
        """None until something has loaded."""
        known = len(self.log.trials), len(self.log.calibrations), self.log.workload
        if self._forecast[0] != known:
            self._forecast = known, forecast_of(self.log, self.space, self.bench.busy_cpus())
        return self._forecast[1]

    def forecast_for(self, workload: Workload) -> Forecast | None:
        """Returns the forecast that the same measurements would give if the workload were this one."""
        return forecast_of(self.log.for_workload(workload), self.space)

    def limit_the_budget(self) -> None:
        if forecast := self.forecast:
            self.budget.limit_by(forecast.estimate(self.log.workload.baseline).projected_seconds)
        self.budget.make_room(0.0, "finish a measurement that took longer than predicted")

    def length(self, settings: Settings) -> TrialLength:
        if (forecast := self.forecast) is None:
            return TrialLength(*trial_length.BEFORE_ANY_FORECAST, self.log.workload.epochs)
        length = trial_length.length_for(settings, forecast, self.budget.base, self.log.unread_batches)
        return replace(length, epochs=1) if self._can_reuse(settings) else length

    def cost(self, settings: Settings) -> float:
        """The seconds that a trial of these settings would take now."""
        reuses, forecast = self._can_reuse(settings), self.forecast
        like = (t for t in self.log.trials if t.ok and t.settings == settings and t.reused_workers == reuses)
        seconds = min((trial.wall_seconds for trial in like), default=0.0)
        if not seconds and forecast:
            seconds = trial_length.trial_seconds(settings, forecast, self.length(settings), reuses)
        return (seconds or _UNKNOWN_TRIAL_SECONDS) + self.bench.seconds_to_ready(settings)

    def reads_cold(self, settings: Settings) -> bool:
        """Whether a trial would meet the samples as a first epoch does."""
        most = self.length(settings).most_batches
        return not self.log.workload.shared_cache or (most or math.inf) <= self.log.unread_batches

    def _can_reuse(self, settings: Settings) -> bool:
        """A stream's workers keep the shares that they were started with."""
        kept = self.bench.kept_workers(settings)
        if kept is None or not 0 < settings.num_workers <= kept.num_workers:
            return False
        alike = ((s.multiprocessing_context, route_of(s), s.in_order) for s in (settings, kept))
        return next(alike) == next(alike) and (settings == kept or not self.log.workload.stream)

    def waits(self, settings: Settings) -> Waits:
        workload, forecast = self.log.workload, self.forecast
        importing = workload.startup_seconds
        if forecast is None:
            if not settings.num_workers:
                return Waits()
            return Waits(0.0, settings.num_workers * importing * (settings.multiprocessing_context != "fork"))
        costs, pace = forecast.model.costs, forecast.pace(settings)
        crowded = costs.cold.seconds * max(1.0, settings.num_workers / self.space.cpus)
        start = forecast.model.start_seconds(settings) + pace.warm_up
        if settings.multiprocessing_context not in (None, "fork"):
            start = max(start, importing)
        return Waits(max(crowded, pace.first_wave) + costs.pause + workload.step_seconds, start)

    def measure(self, settings: Settings, purpose: Purpose, prune_above: float | None = None) -> Trial:
        self.listener.doing(f"{_VERBS[purpose]} {settings}", True)
        log, workload, forecast = self.log, self.log.workload, self.forecast
        is_cut = workload.batches_from == "given" or purpose == "if-fixed"
        is_cold = self.reads_cold(settings)
        is_costly = bool(forecast and forecast.model.start_seconds(settings) > trial_length.COSTLY_START)
        caches = cached_share(settings, workload) > 0
        request = Measure(
            settings=settings,
            snippet=snippet_for_trials(settings, workload),
            length=replace(self.length(settings), hopeless_batch_seconds=prune_above),
            limit=workload.batches if is_cut else None,
            expected_batches=workload.batches,
            offset=log.batches_read if is_cold else 0,
            replay=caches or bool(workload.cache) or workload.shared_cache == "fits",
            stall_known=log.has_stalled(settings),
            has_own_cache=bool(workload.cache),
            scatters=workload.drifts,
            keep_workers=is_costly and settings.persistent_workers and purpose != "if-fixed" and not caches,
            reuse_workers=self._can_reuse(settings),
            batch=workload.batch,
        )
        trial = replace(self.bench.measure(request, self.waits(settings)), purpose=purpose)
        if workload.shared_cache:
            warm = (replace(epoch, replayed=bool(n) or not is_cold) for n, epoch in enumerate(trial.epochs))
            trial = replace(trial, epochs=tuple(warm))
        log.add_trial(trial)
        self.constraints.update()
        self.limit_the_budget()
        if self.after_a_trial:
            self.after_a_trial(trial)
        estimate = project(trial, self.forecast.model) if trial.ok and self.forecast else None
        self.listener.measured(trial, estimate)
        return trial

    def calibrate(self, settings: Settings, what: str, offset: int | None = None, **plan: Any) -> Calibration:
        """`plan` holds fields of the request. An `offset` reads again what another process has read."""
        self.listener.doing(f"Measuring {what}")
        log = self.log
        request = Calibrate(
            settings,
            snippet_for_trials(settings, log.workload),
            log.batches_read if offset is None else offset,
            scatters=log.workload.drifts,
            stall_known=log.has_stalled(settings),
            **plan,
        )
        calibration = replace(self.bench.calibrate(request, self.waits(settings)), warm=offset is not None)
        log.add_calibration(calibration)
        self.limit_the_budget()
        return calibration
