"""How much of a run a trial or a calibration takes, and how long that will last."""

import math
from dataclasses import replace

from loadertune.model.messages import Effort
from loadertune.model.settings import Settings
from loadertune.search.forecast import Forecast

CALIBRATION_SECONDS = 0.35
DEAR_START = 4.0  # seconds; such workers are kept for later trials

_WINDOW, _LONGEST_WINDOW = 0.3, 1.5  # seconds of an epoch, at a budget of a minute
_WINDOW_SHARE_OF_RUN = 1 / 60
_PAUSES_TO_MEET = 60
_DEAR_WAVE = 1.0  # seconds; past this, waves are counted out beforehand
_SHORTEST_STEP = 0.05
_SMALL_FETCH = 0.1  # seconds
_SMALL_WAVES = 4


def unknown_effort(epochs: int) -> Effort:
    """Before anything has loaded."""
    return Effort(_WINDOW, 2 * _WINDOW, epochs)


def effort_for(settings: Settings, forecast: Forecast, budget_seconds: float, unread_batches: int) -> Effort:
    model, workload, workers = forecast.model, forecast.model.workload, max(1, settings.num_workers)
    pace = model.pace(settings, slowdown=forecast.slowdown(settings))
    supply = pace.supply_seconds if settings.num_workers else model.costs.cold.seconds
    # Once the workers have caught up, the rest of a step would show nothing.
    step = min(workload.step_seconds, max(_SHORTEST_STEP, 2 * supply, pace.pauses and math.inf))
    run = forecast.estimate(settings).projected_seconds
    least = min(max(_WINDOW, _WINDOW_SHARE_OF_RUN * run), _LONGEST_WINDOW) * min(
        max(budget_seconds / 60, 0.4), 8
    )
    if settings.num_workers and model.costs.pause:  # a window that met few pauses would look too good
        least = max(least, min(3 * least, _PAUSES_TO_MEET * model.costs.pause_every * pace.batch_seconds))
    effort = Effort(least, (2.5 if settings.num_workers else 3) * least, workload.epochs)
    effort = replace(effort, skipped_step_seconds=workload.step_seconds - step)
    if model.start_seconds(settings) + pace.warm_up > DEAR_START:
        effort = replace(effort, epochs=1)
    wave = wave_seconds(settings, forecast, effort)
    if wave > _DEAR_WAVE * max(1.0, least):
        waves = 3 if wave < 3 else 2 if wave < 6 or settings.num_workers or workload.stream else 1
        # A trial that is neither all cold nor all warm tells nothing until it has read its samples again.
        is_mixed = workload.shared_cache == "fits" and unread_batches < waves * workers
        return replace(
            effort, epochs=min(workload.epochs, 2 if is_mixed else 1), most_batches=waves * workers
        )
    if workload.shared_cache and unread_batches >= 3 * workers:  # leave some cold ones for the next trial
        return replace(effort, most_batches=max(3, unread_batches // 4 // workers) * workers)
    return effort


def wave_seconds(settings: Settings, forecast: Forecast, effort: Effort) -> float:
    """For each worker to deliver one batch."""
    pace = forecast.model.pace(settings, slowdown=forecast.slowdown(settings))
    if not settings.num_workers:
        return pace.making - effort.skipped_step_seconds
    return pace.workers * max(pace.supply_seconds, pace.batch_seconds - effort.skipped_step_seconds)


def trial_seconds(settings: Settings, forecast: Forecast, effort: Effort, reuses_workers: bool) -> float:
    model, workload, workers = forecast.model, forecast.model.workload, max(1, settings.num_workers)
    pace, wave = (
        model.pace(settings, slowdown=forecast.slowdown(settings)),
        wave_seconds(settings, forecast, effort),
    )
    whole = math.ceil(workload.batches / workers)
    in_flight = settings.prefetch_factor if settings.num_workers else 0
    waves = min(whole, max(2, effort.least / wave) + in_flight, (effort.most_batches or math.inf) / workers)
    epoch = (
        pace.warm_up
        + waves * wave
        + (pace.first_wave if settings.num_workers and wave > pace.first_wave else 0)
    )
    epochs = min(2, effort.epochs) if waves == whole or workload.cache or workload.shared_cache else 1
    starts = 0 if reuses_workers else 1 if settings.persistent_workers else epochs
    return epochs * epoch + starts * start_and_stop_seconds(settings, forecast)


def start_and_stop_seconds(settings: Settings, forecast: Forecast) -> float:
    """As a measurement pays them: it waits out no stall."""
    model = forecast.model
    cost = replace(model.start_cost(settings), stall=0.0)
    return (
        cost.once + model.start_seconds(settings) + cost.shutdown_seconds(settings.num_workers, model.cores)
    )


def small_batch(settings: Settings, forecast: Forecast) -> int:
    """Samples enough that the workers, not the hand-over, set the pace."""
    costs, size = forecast.model.costs, forecast.model.workload.batch_samples
    seconds = max(_SMALL_FETCH, 2 * settings.num_workers * min(costs.receive, 0.001))
    return min(size, math.ceil(size * seconds / costs.cold.seconds))


def small_run(settings: Settings, forecast: Forecast) -> tuple[int, float]:
    """The samples that a calibration with many workers reads, and the seconds that it takes."""
    size = small_batch(settings, forecast)
    pace = forecast.model.pace(settings, slowdown=forecast.slowdown(settings))
    loading = _SMALL_WAVES * pace.first_wave * size / forecast.model.workload.batch_samples
    seconds = start_and_stop_seconds(settings, forecast) + pace.warm_up + loading
    return _SMALL_WAVES * size * settings.num_workers, seconds
