"""Takes the cheap measurements that the cost model is fitted to, and says when each is worth its time.

There are three: what a sample costs, what one worker's start costs, and whether many workers slow each other
down. The last two go before a trial, because they may show that the trial would be wasted.
"""

from typing import Any

from loadertune import remedies
from loadertune.checks.judging import memory
from loadertune.results import PICKLING, Calibration, Context, Machine, Settings
from loadertune.search.constraints import Constraints
from loadertune.search.costs import fitting, trial_length
from loadertune.search.runner import TrialRunner

_SAMPLE_SECONDS = 0.35
_COSTLY_TRIAL_SECONDS = 4.0
_RISKY_TRIAL_SECONDS = 20.0
_PLACES_IN_THE_EPOCH = 16
_SCALES_ALIKE = 1.3  # A count within this ratio of a calibrated one needs no calibration of its own.


def quickest_start(runner: TrialRunner, context: Context, workers: int = 1) -> Settings:
    """Returns these workers with every remedy that shortens their start and needs no wrapper."""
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
    """Returns True if such workers are eligible, or are ruled out only by a guess at their size."""
    hopeful = runner.constraints.for_workload(memory.with_the_smallest_worker(runner.log.workload))
    return _allows_either_way(hopeful, settings)


def _allows_either_way(constraints: Constraints, settings: Settings) -> bool:
    return constraints.allows(settings) or constraints.allows(settings.but(persistent_workers=True))


def measure_a_worker_that_seems_too_large(runner: TrialRunner) -> None:
    """Starts one worker before a guess at its size rules out the user's own, or every worker there is."""
    constraints = runner.constraints
    baseline = runner.log.workload.baseline
    suspects = []
    if baseline.multiprocessing_context in PICKLING and constraints.limit_on(baseline):
        suspects.append(quickest_start(runner, baseline.multiprocessing_context))
    single_workers = [quickest_start(runner, context) for context in runner.space.contexts]
    if not any(_allows_either_way(constraints, settings) for settings in single_workers):
        suspects += single_workers
    for settings in suspects:
        if runner.log.workload.residence.unpickled:
            return
        is_wanted = needs_its_start_measured(runner, settings) and may_start(runner, settings)
        if is_wanted and runner.budget.could_fit(start_cost(runner, settings)):
            measure_a_start(runner, settings)


def measure_a_sample(runner: TrialRunner, machine: Machine, in_process: bool = False) -> Calibration | None:
    """Measures what a sample costs, with the first settings that have not been calibrated yet.

    It prefers one worker to none, since reading in-process changes what later workers inherit.
    """
    settings = _next_to_calibrate(runner, in_process)
    if settings is None:
        return None
    log = runner.log
    offset = log.batches_read
    room = min(machine.memory_free, machine.shared_memory_free or machine.memory_free)
    plan: dict[str, Any] = {"seconds": _SAMPLE_SECONDS, "most_bytes": room // (4 * log.workload.ranks)}
    cold = runner.calibrate(settings, "what a sample costs", explores=True, **plan)
    if not cold.ok:
        return cold
    log.learn(batch=log.workload.batch.widened(cold.batch))

    is_cached = fitting.is_faster(cold.rereads, cold.fetches)
    if is_cached and settings.num_workers > 0:
        # Only a second process tells a cache that all share from one that each process has for itself.
        samples = sum(fetch.samples for fetch in cold.fetches) // 2
        again = runner.calibrate(settings, "a second read", offset, most_samples=samples, **plan)
        is_cached = fitting.is_faster(again.fetches, cold.fetches)
    if is_cached:
        log.learn(shared_cache=fitting.cache_fit(cold, log.workload, machine.memory_free))

    if fitting.drifts(cold):
        log.learn(drifts=True)
        size = min(2, log.workload.batch_samples)
        runner.calibrate(
            settings,
            "samples from all over the epoch",
            seconds=_COSTLY_TRIAL_SECONDS,
            size=size,
            most_samples=_PLACES_IN_THE_EPOCH * size,
        )
    return cold


def _next_to_calibrate(runner: TrialRunner, in_process: bool) -> Settings | None:
    candidates = []
    if not in_process:
        candidates = [quickest_start(runner, context) for context in runner.space.contexts]
    tried = {calibration.settings for calibration in runner.log.calibrations}
    for settings in (*candidates, Settings()):
        if settings not in tried and may_start(runner, settings):
            return settings
    return None


def needs_its_start_measured(runner: TrialRunner, settings: Settings) -> bool:
    calibrated = {fitting.start_method(calibration.settings) for calibration in runner.log.calibrations}
    return settings.num_workers > 0 and fitting.start_method(settings) not in calibrated


def start_cost(runner: TrialRunner, settings: Settings) -> float:
    """Returns the seconds that `measure_a_start` would take."""
    forecast = runner.forecast
    one_worker = _one_worker_like(settings)
    seconds = runner.backend.seconds_to_ready(one_worker)
    if forecast is None:
        return seconds + runner.log.workload.import_seconds
    seconds += trial_length.start_and_stop_seconds(one_worker, forecast)
    seconds += forecast.model.pace(one_worker).warm_up
    if not runner.log.has_stalled(one_worker):  # A stall is waited out only the first time.
        seconds += forecast.model.start_cost(one_worker).stall
    return seconds


def measure_a_start(runner: TrialRunner, settings: Settings) -> None:
    one_worker = _one_worker_like(settings)
    runner.calibrate(one_worker, f"the start of {one_worker}", seconds=0.0, size=1)


def _one_worker_like(settings: Settings) -> Settings:
    return Settings(1, settings.multiprocessing_context, remedies=remedies.changing_start(settings))


def small_batches_cost(runner: TrialRunner, settings: Settings) -> float | None:
    """Returns the seconds that `measure_small_batches` would take, or None if it is not worth them."""
    log = runner.log
    forecast = runner.forecast
    workers = settings.num_workers
    if forecast is None or workers < 3 or fitting.first_calibration(log) is None:
        return None
    if settings != remedies.without_speed_ups(settings):
        return None  # What the speed-ups gain would pass for the scaling of plain workers.
    calibrated_counts = [calibration.settings.num_workers for calibration in log.calibrations]
    if any(workers / _SCALES_ALIKE <= count <= workers * _SCALES_ALIKE for count in calibrated_counts):
        return None

    samples, seconds = trial_length.small_run(settings, forecast)
    seconds += runner.backend.seconds_to_ready(settings)
    if log.workload.shared_cache:
        # Here it is cold samples that are scarce, and small batches use up fewer of them.
        unread_samples = log.unread_batches * log.workload.batch_samples
        return seconds if 2 * samples < unread_samples else None
    trial_seconds = runner.cost(settings)
    if trial_seconds > _COSTLY_TRIAL_SECONDS and seconds < trial_seconds / 2:
        return seconds

    # If storage gives out far below this count, a trial would take as long as a few workers need for it.
    timed_counts = [timed.num_workers for timed in forecast.measured]
    most_known = max(calibrated_counts + timed_counts)
    if workers <= 4 * most_known:
        return None
    batches = min(3 * workers, log.workload.batches)
    seconds_at_worst = batches * forecast.model.costs.cold.storage_wait / most_known
    if seconds_at_worst > _RISKY_TRIAL_SECONDS and seconds < 2 * trial_seconds:
        return seconds
    return None


def measure_small_batches(runner: TrialRunner, settings: Settings) -> None:
    """Shows, much sooner than a trial would, whether these workers slow each other down."""
    assert runner.forecast
    samples, seconds = trial_length.small_run(settings, runner.forecast)
    size = trial_length.small_batch(settings, runner.forecast)
    what = f"{settings} on small batches"
    runner.calibrate(settings, what, seconds=4 * seconds, size=size, most_samples=samples)
