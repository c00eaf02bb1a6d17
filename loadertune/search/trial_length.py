"""How much of a run a trial or a calibration takes, and how long that will last."""

import math
from dataclasses import replace

from loadertune.model.messages import TrialLength
from loadertune.results import Settings, Workload
from loadertune.search.forecast import Forecast
from loadertune.search.warm_epochs import is_warmed_by_a_remedy, may_warm_up

COSTLY_START = 4.0  # seconds; such workers are kept for later trials

_WINDOW, _LONGEST_WINDOW = 0.3, 1.5  # seconds of an epoch, at a budget of a minute
_WINDOW_SHARE_OF_RUN = 1 / 60
_PAUSES_TO_MEET = 60
_COSTLY_WAVE = 1.0  # seconds; past this, waves are counted out beforehand
_SHORTEST_STEP = 0.05
_SMALL_FETCH = 0.1  # seconds
_SMALL_WAVES = 4


def before_any_forecast(workload: Workload) -> TrialLength:
    return TrialLength(_WINDOW, 2 * _WINDOW, workload.epochs)


def length_for(settings: Settings, forecast: Forecast, budget: float, unread_batches: int) -> TrialLength:
    model, workload, workers = forecast.model, forecast.model.workload, max(1, settings.num_workers)
    pace = forecast.pace(settings)
    supply = pace.supply_seconds if settings.num_workers else model.costs_with(settings).cold.seconds
    # Once the workers have caught up, the rest of a step would show nothing.
    step = min(workload.step_seconds, max(_SHORTEST_STEP, 2 * supply, pace.pauses and math.inf))
    run = forecast.estimate(settings).projected_seconds
    scale = min(max(budget / 60, 0.4), 8)
    least = scale * min(max(_WINDOW, _WINDOW_SHARE_OF_RUN * run), _LONGEST_WINDOW)
    if settings.num_workers and model.costs.pause:  # a window that met few pauses would look too good
        least = max(least, min(3 * least, _PAUSES_TO_MEET * model.costs.pause_every * pace.batch_seconds))
    length = TrialLength(least, (2.5 if settings.num_workers else 3) * least, workload.epochs)
    length = replace(length, skipped_step_seconds=workload.step_seconds - step)
    caches = is_warmed_by_a_remedy(settings, workload)
    if model.start_seconds(settings) + pace.warm_up > COSTLY_START and not caches:
        length = replace(length, epochs=1)
    wave = wave_seconds(settings, forecast, length)
    if wave > _COSTLY_WAVE * max(1.0, least):
        waves = 3 if wave < 3 else 2 if wave < 6 or settings.num_workers or workload.stream else 1
        # A trial that is neither all cold nor all warm tells nothing until it has read its samples again.
        is_mixed = workload.shared_cache == "fits" and unread_batches < waves * workers
        return replace(
            length, epochs=min(workload.epochs, 1 + (is_mixed or caches)), most_batches=waves * workers
        )
    if workload.shared_cache and unread_batches >= 3 * workers:  # leave cold ones for later trials
        return replace(length, most_batches=max(3, unread_batches // 4 // workers) * workers)
    return length


def wave_seconds(settings: Settings, forecast: Forecast, length: TrialLength) -> float:
    """For each worker to deliver one batch."""
    pace = forecast.pace(settings)
    if not settings.num_workers:
        return pace.making - length.skipped_step_seconds
    return pace.workers * max(pace.supply_seconds, pace.batch_seconds - length.skipped_step_seconds)


def trial_seconds(settings: Settings, forecast: Forecast, length: TrialLength, reuses_workers: bool) -> float:
    workload, workers = forecast.model.workload, max(1, settings.num_workers)
    pace, wave = forecast.pace(settings), wave_seconds(settings, forecast, length)
    whole = math.ceil(workload.batches / workers)
    in_flight = settings.prefetch_factor if settings.num_workers else 0
    waves = min(whole, max(2, length.least / wave) + in_flight, (length.most_batches or math.inf) / workers)
    filling = pace.first_wave if settings.num_workers and wave > pace.first_wave else 0
    epoch = pace.warm_up + waves * wave + filling
    is_cached = may_warm_up(settings, workload)
    epochs = min(2, length.epochs) if waves == whole or is_cached else 1
    starts = 0 if reuses_workers else 1 if settings.persistent_workers else epochs
    return epochs * epoch + starts * start_and_stop_seconds(settings, forecast)


def start_and_stop_seconds(settings: Settings, forecast: Forecast) -> float:
    """In a trial, which does not wait out torch's timeout for each worker."""
    model = forecast.model
    cost = replace(model.start_cost(settings), stall=0.0)
    shutdown = cost.shutdown_seconds(settings.num_workers, model.cores)
    return cost.once + model.start_seconds(settings) + shutdown


def small_batch(settings: Settings, forecast: Forecast) -> int:
    """Samples enough that the workers, not the hand-over, set the pace."""
    costs, size = forecast.model.costs, forecast.model.workload.batch_samples
    seconds = max(_SMALL_FETCH, 2 * settings.num_workers * min(costs.receive, 0.001))
    return min(size, math.ceil(size * seconds / costs.cold.seconds))


def small_run(settings: Settings, forecast: Forecast) -> tuple[int, float]:
    """The samples that a calibration with many workers reads, and the seconds that it takes."""
    size = small_batch(settings, forecast)
    pace = forecast.pace(settings)
    loading = _SMALL_WAVES * pace.first_wave * size / forecast.model.workload.batch_samples
    seconds = start_and_stop_seconds(settings, forecast) + pace.warm_up + loading
    return _SMALL_WAVES * size * settings.num_workers, seconds
