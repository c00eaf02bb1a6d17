"""Decides how much of a run a trial or a calibration takes, and predicts how long that will last.

Batches arrive in *waves*, with one batch from each worker, so a trial samples whole waves.
"""

import math
from dataclasses import replace

from loadertune.protocol.messages import TrialLength
from loadertune.results import Settings, Workload
from loadertune.search.costs.forecast import Forecast
from loadertune.search.costs.warm_epochs import is_warmed_by_a_remedy, may_warm_up

COSTLY_START = 4.0  # Workers that take more seconds than this to start are kept for later trials.

# At a budget of a minute, an epoch is sampled for this share of the run, but within these seconds.
_WINDOW_SHARE_OF_RUN = 1 / 60
_SHORTEST_WINDOW = 0.3
_LONGEST_WINDOW = 1.5
# If some fetches are far slower than the rest, an epoch is sampled until about this many have occurred.
_PAUSES_TO_MEET = 60
# If a wave takes longer than this, the trial is limited to a number of waves, and not to a time.
_COSTLY_WAVE_SECONDS = 1.0
# A trial shortens the training step to no less than these seconds, with workers and without them.
_SHORTEST_STEP_SECONDS = 0.05
_SHORTEST_STEP_SECONDS_ALONE = 0.002
# In a calibration with many workers, a fetch takes at least this long, and there are this many waves.
_SMALL_FETCH_SECONDS = 0.1
_SMALL_WAVES = 4


def before_any_forecast(workload: Workload) -> TrialLength:
    """Returns the short trial that is used while nothing is known about the cost of loading."""
    return TrialLength(_SHORTEST_WINDOW, 2 * _SHORTEST_WINDOW, workload.epochs)


def length_for(settings: Settings, forecast: Forecast, budget: float, unread_batches: int) -> TrialLength:
    """Returns how much of the run a trial of these settings should time.

    Usually each epoch is sampled for a window of time, which grows with `budget`, the tuning's seconds. The
    trial is limited to a number of batches instead where batches are slow, or where the `unread_batches` that
    no cache holds yet must last for later trials.
    """
    model = forecast.model
    workload = model.workload
    workers = max(1, settings.num_workers)
    window = _window_seconds(settings, forecast, budget)
    # A trial goes on beyond its window if the waits vary, but for no longer than this.
    longest_window = 3 * window
    if settings.num_workers > 0:
        longest_window = 2.5 * window
    skipped_seconds = workload.step_seconds - _shortened_step(settings, forecast)
    length = TrialLength(window, longest_window, workload.epochs, skipped_step_seconds=skipped_seconds)

    is_warmed = is_warmed_by_a_remedy(settings, workload)
    is_slow_to_begin = model.start_seconds(settings) + forecast.pace(settings).warm_up > COSTLY_START
    if is_slow_to_begin and not is_warmed:
        length = replace(length, epochs=1)

    wave = _wave_seconds(settings, forecast, length)
    if wave > _COSTLY_WAVE_SECONDS * max(1.0, window):
        batches = workers * _affordable_waves(wave, settings, workload)
        # A trial that is neither all cold nor all warm tells nothing until it has read its samples again.
        is_mixed = workload.shared_cache == "fits" and unread_batches < batches
        epochs = 1
        if is_mixed or is_warmed:
            epochs = 2
        return replace(length, epochs=min(workload.epochs, epochs), most_batches=batches)
    if workload.shared_cache and unread_batches >= 3 * workers:
        waves = max(3, unread_batches // 4 // workers)  # The other cold samples are left for later trials.
        return replace(length, most_batches=waves * workers)
    return length


def _window_seconds(settings: Settings, forecast: Forecast, budget: float) -> float:
    """Returns the least time for which a trial times each epoch. A longer run or `budget` gives more."""
    costs = forecast.model.costs
    budget_minutes = budget / 60
    scale = _within(budget_minutes, lowest=0.4, highest=8)
    wanted = _WINDOW_SHARE_OF_RUN * forecast.seconds(settings)
    window = scale * _within(wanted, _SHORTEST_WINDOW, _LONGEST_WINDOW)
    if settings.num_workers > 0 and costs.pause:  # A window that met few pauses would look too good.
        to_meet_the_pauses = _PAUSES_TO_MEET * costs.pause_every * forecast.pace(settings).batch_seconds
        return _within(to_meet_the_pauses, window, 3 * window)
    return window


def _within(value: float, lowest: float, highest: float) -> float:
    return min(max(value, lowest), highest)


def _shortened_step(settings: Settings, forecast: Forecast) -> float:
    """Returns the length of the simulated training step in a trial, which may be less than the real one.

    Once the workers have refilled the queue, the rest of a step shows nothing, and is skipped to save time.
    The step stays whole if rare slow fetches make training wait, since a longer step hides more of those.
    """
    step_seconds = forecast.model.workload.step_seconds
    pace = forecast.pace(settings)
    if pace.pauses:
        return step_seconds
    if settings.num_workers > 0:
        return min(step_seconds, max(_SHORTEST_STEP_SECONDS, 2 * pace.supply_seconds))
    # Without workers, a longer step would only leave time for fewer batches, and so miss the rare slow ones.
    loading_seconds = forecast.model.costs_with(settings).cold.seconds
    return min(step_seconds, max(_SHORTEST_STEP_SECONDS_ALONE, 2 * loading_seconds))


def _affordable_waves(wave_seconds: float, settings: Settings, workload: Workload) -> int:
    """Returns how many waves (one batch from each worker) a trial times if each takes `wave_seconds`."""
    if wave_seconds < 3:
        return 3
    first_wave_is_untypical = settings.num_workers > 0 or workload.stream
    if wave_seconds < 6 or first_wave_is_untypical:
        return 2
    return 1


def _wave_seconds(settings: Settings, forecast: Forecast, length: TrialLength) -> float:
    """Returns the time in a trial for one batch from each worker, with the trial's shortened step."""
    pace = forecast.pace(settings)
    if settings.num_workers == 0:
        return pace.making - length.skipped_step_seconds
    return pace.workers * max(pace.supply_seconds, pace.batch_seconds - length.skipped_step_seconds)


def trial_seconds(settings: Settings, forecast: Forecast, length: TrialLength, reuses_workers: bool) -> float:
    """Predicts how long a trial of this length will take."""
    workload = forecast.model.workload
    workers = max(1, settings.num_workers)
    pace = forecast.pace(settings)
    wave = _wave_seconds(settings, forecast, length)

    waves = max(2, length.least / wave)
    if settings.num_workers > 0:
        waves += settings.prefetch_factor  # The queue is drained when the window ends.
    if length.most_batches:
        waves = min(waves, length.most_batches / workers)
    waves_in_an_epoch = math.ceil(workload.batches / workers)
    waves = min(waves, waves_in_an_epoch)
    epoch_seconds = pace.warm_up + waves * wave
    if settings.num_workers > 0 and wave > pace.first_wave:
        epoch_seconds += pace.first_wave  # The steps begin only once the first batches are made.

    epochs = 1
    if waves == waves_in_an_epoch or may_warm_up(settings, workload):
        epochs = min(2, length.epochs)
    if reuses_workers:
        return epochs * epoch_seconds
    starts = epochs
    if settings.persistent_workers:
        starts = 1
    return epochs * epoch_seconds + starts * start_and_stop_seconds(settings, forecast)


def start_and_stop_seconds(settings: Settings, forecast: Forecast) -> float:
    """Returns the time that a trial spends on starting and stopping its workers once.

    It leaves out torch's timeout for each worker that hangs at exit, since a trial does not wait for that.
    """
    model = forecast.model
    cost = replace(model.start_cost(settings), stall=0.0)
    shutdown_seconds = cost.shutdown_seconds(settings.num_workers, model.cores)
    return cost.once + model.start_seconds(settings) + shutdown_seconds


def small_batch(settings: Settings, forecast: Forecast) -> int:
    """Returns the batch size for a quick test of whether these workers slow each other down.

    It is just large enough that making batches, and not receiving them, is the bottleneck.
    """
    costs = forecast.model.costs
    full_size = forecast.model.workload.batch_samples
    receiving_a_wave = settings.num_workers * min(costs.receive, 0.001)
    seconds = max(_SMALL_FETCH_SECONDS, 2 * receiving_a_wave)
    return min(full_size, math.ceil(full_size * seconds / costs.cold.seconds))


def small_run(settings: Settings, forecast: Forecast) -> tuple[int, float]:
    """Returns the samples read and the seconds taken by a quick test of these workers on small batches."""
    size = small_batch(settings, forecast)
    pace = forecast.pace(settings)
    loading_seconds = _SMALL_WAVES * pace.first_wave * size / forecast.model.workload.batch_samples
    seconds = start_and_stop_seconds(settings, forecast) + pace.warm_up + loading_seconds
    return _SMALL_WAVES * size * settings.num_workers, seconds
