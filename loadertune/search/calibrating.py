"""Takes calibrations, which are the cheap measurements that the cost model is fitted to.

There are three kinds: what a sample costs, what one worker's start costs, and whether many workers slow each
other down. The last two are taken before a full trial, because they may show that the trial would be wasted.
"""

from typing import Any

from loadertune import remedies
from loadertune.checks.judging import memory
from loadertune.results import PICKLING, Calibration, Context, Machine, Settings
from loadertune.search.constraints import Constraints
from loadertune.search.costs import fitting, trial_length
from loadertune.search.runner import TrialRunner

# The cost of a sample is measured for about this long.
_SAMPLE_SECONDS = 0.35
# A trial that takes longer than this is worth a cheaper test on small batches first.
_COSTLY_TRIAL_SECONDS = 4.0
# The same test comes first if slow storage could make a trial take longer than this.
_RISKY_TRIAL_SECONDS = 20.0
# If the cost of a sample changes along the epoch, it is measured at this many positions.
_PLACES_IN_THE_EPOCH = 16
# A worker count within this ratio of a calibrated one needs no calibration of its own.
_SIMILAR_COUNT_RATIO = 1.3
# A worker count of more than this many times the highest measured one may overload the storage.
_UNEXPLORED_COUNT_RATIO = 4
_FEWEST_WORKERS_FOR_SMALL_BATCHES = 3


def quickest_start(runner: TrialRunner, context: Context, workers: int = 1) -> Settings:
    """Returns the settings with which this start method should start its workers soonest.

    They have every usable remedy (extra code) that shortens the start, except those that wrap the dataset.
    """
    settings = Settings(workers, context)
    if not runner.space.remedies:
        return settings
    for name, remedy in remedies.REMEDIES.items():
        if remedy.changes != "start" or remedy.flag:
            continue
        if remedies.usable(name, settings, runner.log.workload, runner.space.platform):
            settings = settings.adding(name)
    return settings


def may_start(runner: TrialRunner, settings: Settings) -> bool:
    """Returns True if nothing rules these workers out, except perhaps a guess at their memory use.

    Such workers may be started for a measurement, which then replaces the guess.
    """
    hopeful = runner.constraints.for_workload(memory.with_the_smallest_worker(runner.log.workload))
    return _allows_with_or_without_persistence(hopeful, settings)


def _allows_with_or_without_persistence(constraints: Constraints, settings: Settings) -> bool:
    """Returns True if nothing rules the settings out, either as they are or with `persistent_workers`."""
    return constraints.allows(settings) or constraints.allows(settings.but(persistent_workers=True))


def measure_a_worker_that_seems_too_large(runner: TrialRunner) -> None:
    """Measures the memory of one real worker, where a mere guess at it would rule out important settings.

    That is the case if the guess rules out the user's own workers, or even one worker of every start method.
    """
    constraints = runner.constraints
    baseline = runner.log.workload.baseline
    suspects = []
    if baseline.multiprocessing_context in PICKLING and constraints.limit_on(baseline):
        suspects.append(quickest_start(runner, baseline.multiprocessing_context))
    single_workers = [quickest_start(runner, context) for context in runner.space.contexts]
    if not any(_allows_with_or_without_persistence(constraints, settings) for settings in single_workers):
        suspects += single_workers
    for settings in suspects:
        if runner.log.workload.residence.unpickled:
            return  # An unpickled worker has been measured, so its size is no longer a guess.
        is_wanted = needs_its_start_measured(runner, settings) and may_start(runner, settings)
        if is_wanted and runner.budget.could_fit(start_cost(runner, settings)):
            measure_a_start(runner, settings)


def measure_a_sample(runner: TrialRunner, machine: Machine, in_process: bool = False) -> Calibration | None:
    """Measures what a sample costs to load, with the first start method that has not been tried yet.

    It prefers one worker to none, since reading in the main process changes what later workers inherit. With
    `in_process`, it uses no worker. It also records whether a second read is served by a cache, and whether
    the cost changes along the epoch. Returns None if no way of loading is left to try.
    """
    settings = _next_to_calibrate(runner, in_process)
    if settings is None:
        return None
    log = runner.log
    offset = log.batches_read
    free_bytes = min(machine.memory_free, machine.shared_memory_free or machine.memory_free)
    most_bytes = free_bytes // (4 * log.workload.ranks)  # All ranks together use a quarter of what is free.
    plan: dict[str, Any] = {"seconds": _SAMPLE_SECONDS, "most_bytes": most_bytes}
    cold = runner.calibrate(settings, "what a sample costs", explores=True, **plan)
    if not cold.ok:
        return cold
    log.learn(batch=log.workload.batch.widened(cold.batch))

    is_cached = fitting.is_faster(cold.rereads, cold.fetches)
    if is_cached and settings.num_workers > 0:
        # A second process shows whether the cache is shared, or whether each process has its own.
        samples = sum(fetch.samples for fetch in cold.fetches) // 2
        again = runner.calibrate(settings, "a second read", offset, most_samples=samples, **plan)
        is_cached = fitting.is_faster(again.fetches, cold.fetches)
    if is_cached:
        log.learn(shared_cache=fitting.cache_fit(cold, log.workload, machine.memory_free))

    if fitting.drifts(cold):
        log.learn(drifts=True)
        _measure_all_over_the_epoch(runner, settings)
    return cold


def _measure_all_over_the_epoch(runner: TrialRunner, settings: Settings) -> None:
    """Times tiny batches from many positions, for a dataset whose first samples are not typical."""
    size = min(2, runner.log.workload.batch_samples)
    runner.calibrate(
        settings,
        "samples from all over the epoch",
        seconds=_COSTLY_TRIAL_SECONDS,
        size=size,
        most_samples=_PLACES_IN_THE_EPOCH * size,
    )


def _next_to_calibrate(runner: TrialRunner, in_process: bool) -> Settings | None:
    """Returns the next untried way to load a sample: one worker of each start method, and then no worker.

    With `in_process`, only loading without workers is considered. Returns None if nothing is left.
    """
    candidates = []
    if not in_process:
        candidates = [quickest_start(runner, context) for context in runner.space.contexts]
    tried = {calibration.settings for calibration in runner.log.calibrations}
    for settings in (*candidates, Settings()):
        if settings not in tried and may_start(runner, settings):
            return settings
    return None


def needs_its_start_measured(runner: TrialRunner, settings: Settings) -> bool:
    """Returns True if these settings have workers, and no worker that starts in their way was timed alone.

    Until one is, the predicted cost of starting and stopping them is a guess.
    """
    calibrated = {fitting.start_method(calibration.settings) for calibration in runner.log.calibrations}
    return settings.num_workers > 0 and fitting.start_method(settings) not in calibrated


def start_cost(runner: TrialRunner, settings: Settings) -> float:
    """Returns the seconds that it would take to time the start and shutdown of one such worker.

    That is the work of `measure_a_start`, and includes building the dataset again where that is needed.
    """
    forecast = runner.forecast
    one_worker = _one_worker_like(settings)
    seconds = runner.backend.seconds_to_ready(one_worker)
    if forecast is None:
        return seconds + runner.log.workload.import_seconds
    seconds += trial_length.start_and_stop_seconds(one_worker, forecast)
    seconds += forecast.model.pace(one_worker).warm_up
    if not runner.log.has_stalled(one_worker):  # A stuck exit is waited for only the first time.
        seconds += forecast.model.start_cost(one_worker).stall
    return seconds


def measure_a_start(runner: TrialRunner, settings: Settings) -> None:
    """Times the start and the shutdown of one worker that starts as those of these settings do."""
    one_worker = _one_worker_like(settings)
    runner.calibrate(one_worker, f"the start of {one_worker}", seconds=0.0, size=1)


def _one_worker_like(settings: Settings) -> Settings:
    """Returns settings for one worker that starts in the same way as those of `settings`.

    Of their remedies (extra code), only those that affect the start are kept.
    """
    return Settings(1, settings.multiprocessing_context, remedies=remedies.changing_start(settings))


def small_batches_cost(runner: TrialRunner, settings: Settings) -> float | None:
    """Returns the seconds to run these workers on small batches, or None if that is not worth doing.

    That test, `measure_small_batches`, shows whether the workers slow each other down. It is worth taking
    where it is much cheaper than a full trial of these settings, or much less risky.
    """
    log = runner.log
    forecast = runner.forecast
    workers = settings.num_workers
    if forecast is None or fitting.first_calibration(log) is None:
        return None
    if workers < _FEWEST_WORKERS_FOR_SMALL_BATCHES:
        return None
    if settings != remedies.without_speed_ups(settings):
        return None  # The gain of the speed-ups would be mistaken for good scaling of plain workers.
    calibrated_counts = [calibration.settings.num_workers for calibration in log.calibrations]
    for count in calibrated_counts:
        if workers / _SIMILAR_COUNT_RATIO <= count <= workers * _SIMILAR_COUNT_RATIO:
            return None

    samples, seconds = trial_length.small_run(settings, forecast)
    seconds += runner.backend.seconds_to_ready(settings)
    if log.workload.shared_cache:
        # Here samples that are not cached yet are what is scarce, and small batches use up fewer of them.
        unread_samples = log.unread_batches * log.workload.batch_samples
        if 2 * samples < unread_samples:
            return seconds
        return None
    trial_seconds = runner.cost(settings)
    if trial_seconds > _COSTLY_TRIAL_SECONDS and seconds < trial_seconds / 2:
        return seconds

    # If the storage is saturated by far fewer workers, the trial would take as long as those few need.
    timed_counts = [timed.num_workers for timed in forecast.measured]
    highest_measured_count = max(calibrated_counts + timed_counts)
    if workers <= _UNEXPLORED_COUNT_RATIO * highest_measured_count:
        return None
    batches = min(3 * workers, log.workload.batches)  # A trial takes about three batches from each worker.
    seconds_at_worst = batches * forecast.model.costs.cold.storage_wait / highest_measured_count
    if seconds_at_worst > _RISKY_TRIAL_SECONDS and seconds < 2 * trial_seconds:
        return seconds
    return None


def measure_small_batches(runner: TrialRunner, settings: Settings) -> None:
    """Runs these workers on small batches, to learn sooner than by a trial if they slow each other down."""
    assert runner.forecast
    samples, seconds = trial_length.small_run(settings, runner.forecast)
    size = trial_length.small_batch(settings, runner.forecast)
    what = f"{settings} on small batches"
    runner.calibrate(settings, what, seconds=4 * seconds, size=size, most_samples=samples)
