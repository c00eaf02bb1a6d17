"""The cheap measurements, and when each is taken."""

from typing import Any

from loadertune import remedies
from loadertune.results import Calibration, Context, Machine, Settings
from loadertune.search import fitting, trial_length
from loadertune.search.runner import TrialRunner

_COSTLY_TRIAL = 4.0  # seconds; small batches go first
_RISKY_TRIAL = 20.0
_PLACES = 16
_NEAR = 1.3  # a count this close to a measured one scales alike


def quickest_start(runner: TrialRunner, context: Context, workers: int = 1) -> Settings:
    settings, space = Settings(workers, context), runner.space
    for name, remedy in remedies.REMEDIES.items():
        is_wanted = space.remedies and remedy.changes == "start" and not remedy.flag
        if is_wanted and remedies.usable(name, settings, runner.log.workload, space.platform):
            settings = settings.adding(name)
    return settings


def may_start(runner: TrialRunner, settings: Settings) -> bool:
    allows = runner.constraints.allows
    return allows(settings) or allows(settings.but(persistent_workers=True))


def measure_a_sample(runner: TrialRunner, machine: Machine, in_process: bool = False) -> Calibration | None:
    """In one worker if there may be one, since reading in-process changes what later workers inherit."""
    log = runner.log
    tried = {calibration.settings for calibration in log.calibrations}
    contexts = () if in_process else runner.space.contexts
    options = [*(quickest_start(runner, context) for context in contexts), Settings()]
    settings = next((s for s in options if s not in tried and may_start(runner, s)), None)
    if settings is None:
        return None
    offset, room = log.batches_read, machine.shared_memory_free
    most_bytes = min(machine.memory_free, room or machine.memory_free) // (4 * log.workload.ranks)
    plan: dict[str, Any] = {"seconds": trial_length.CALIBRATION_SECONDS, "most_bytes": most_bytes}
    cold = runner.calibrate(settings, "what a sample costs", explores=True, **plan)
    if not cold.ok:
        return cold
    log.workload = log.workload.with_batch_of(cold.batch)
    if fitting.is_faster(cold.rereads, cold.fetches):
        is_shared = True  # without workers, no other process reads
        if settings.num_workers:
            samples = sum(fetch.samples for fetch in cold.fetches) // 2
            again = runner.calibrate(settings, "a second read", offset, most_samples=samples, **plan)
            is_shared = fitting.is_faster(again.fetches, cold.fetches)
        if is_shared:
            fit = fitting.cache_fit(cold, log.workload, machine.memory_free)
            log.workload = log.workload.but(shared_cache=fit)
    if fitting.drifts(cold):
        log.workload = log.workload.but(drifts=True)
        size = min(2, log.workload.batch_samples)
        what = "samples from all over the epoch"
        runner.calibrate(settings, what, seconds=_COSTLY_TRIAL, size=size, most_samples=_PLACES * size)
    return cold


def one_worker_like(settings: Settings) -> Settings:
    return Settings(1, settings.multiprocessing_context, remedies=remedies.changing_start(settings))


def needs_its_start_measured(runner: TrialRunner, settings: Settings) -> bool:
    calibrated = {fitting.start_method(calibration.settings) for calibration in runner.log.calibrations}
    return settings.num_workers > 0 and fitting.start_method(settings) not in calibrated


def start_cost(runner: TrialRunner, settings: Settings) -> float:
    """The seconds that `measure_a_start` would take."""
    forecast, one = runner.forecast, one_worker_like(settings)
    if forecast is None:
        return runner.log.workload.import_seconds + runner.bench.seconds_to_ready(one)
    stall = 0.0 if runner.log.has_stalled(one) else forecast.model.start_cost(one).stall
    seconds = trial_length.start_and_stop_seconds(one, forecast) + forecast.model.pace(one).warm_up + stall
    return seconds + runner.bench.seconds_to_ready(one)


def measure_a_start(runner: TrialRunner, settings: Settings) -> None:
    one = one_worker_like(settings)
    runner.calibrate(one, f"the start of {one}", seconds=0.0, size=1)


def small_batches_cost(runner: TrialRunner, settings: Settings) -> float | None:
    """The seconds to test on small batches whether these workers slow each other down, if worth it."""
    log, forecast, workers = runner.log, runner.forecast, settings.num_workers
    if settings != remedies.without_speed_ups(settings):
        return None  # they would pass for the scaling of plain workers
    if forecast is None or workers < 3 or fitting.first_calibration(log) is None:
        return None
    known = [calibration.settings.num_workers for calibration in log.calibrations]
    if any(workers / _NEAR <= count <= workers * _NEAR for count in known):
        return None
    samples, seconds = trial_length.small_run(settings, forecast)
    seconds += runner.bench.seconds_to_ready(settings)
    if log.workload.shared_cache:  # cold samples are what is scarce
        return seconds if 2 * samples < log.unread_batches * log.workload.batch_samples else None
    trial = runner.cost(settings)
    if trial > _COSTLY_TRIAL and seconds < trial / 2:
        return seconds
    # If storage gives out far below this count, a trial would take as long as a few workers need for it.
    most_known = max([*known, *(settings.num_workers for settings in forecast.measured)])
    at_worst = min(3 * workers, log.workload.batches) * forecast.model.costs.cold.storage_wait / most_known
    return seconds if workers > 4 * most_known and at_worst > _RISKY_TRIAL and seconds < 2 * trial else None


def measure_small_batches(runner: TrialRunner, settings: Settings) -> None:
    assert runner.forecast
    samples, seconds = trial_length.small_run(settings, runner.forecast)
    size, what = trial_length.small_batch(settings, runner.forecast), f"{settings} on small batches"
    runner.calibrate(settings, what, seconds=4 * seconds, size=size, most_samples=samples)
