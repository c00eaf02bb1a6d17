"""Fits the costs of loading, and of each start method, to the raw measurements.

A calibration fetches small batches of several sizes. A line through them separates the fixed cost of a batch
from the cost of each sample, and so gives the cost of a full batch without ever making one.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from loadertune.remedies import changing_loading, changing_start
from loadertune.remedies.costs import LARGE_BATCH, BatchCost, Costs, Line, StartCost
from loadertune.results import Calibration, Context, Fetch, Settings, Start, Trial, Workload, trial_figures
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.results.workload import CacheFit
from loadertune.search.costs.warm_epochs import is_warmed_by_a_remedy
from loadertune.search.log import TrialLog

# This identifies how workers start: the multiprocessing context, and the remedies that change the start.
StartMethod = tuple[Context | None, tuple[str, ...]]
# This identifies how batches are made and sent: the remedies that change loading, and `pin_memory`.
Route = tuple[tuple[str, ...], bool]

_CACHED_SHARE = 0.6  # A second read that takes less than this share of the first came from a cache.
_LEAST_SAVING = 1e-4  # The processor's own caches save fewer seconds than this for a sample.
_FIXED_SHARE = 0.5  # A fixed cost below this share of the smallest fetch may be only the samples' spread.
# The cost of a sample *drifts* if two parts of the epoch differ by this ratio, and by these seconds.
_DRIFT_RATIO = 1.6
_DRIFT_SECONDS = 0.005
# A fetch has paused if it took this many usual batches too long, and at least these seconds.
_PAUSE_BATCHES = 3
_PAUSE_SECONDS = 0.02


class CpuInTrials(NamedTuple):
    """The least CPU time that a full batch has taken on each side of the queue."""

    in_training_process: float = math.inf
    in_worker: float = math.inf


def start_method(settings: Settings) -> StartMethod:
    """Returns a key that is equal for settings whose workers start in the same way."""
    return settings.multiprocessing_context, changing_start(settings)


def route_of(settings: Settings) -> Route:
    """Returns a key that is equal for settings whose batches are made and sent in the same way."""
    return changing_loading(settings), settings.pin_memory


def line_of(fetches: Sequence[Fetch], cost: Callable[[Fetch], float] = lambda fetch: fetch.seconds) -> Line:
    """Fits a straight line to the `cost` of batches of several sizes: a fixed part, and one per sample.

    If noise overstated the fixed part, the cost of a full batch would be understated many times over. So the
    fixed part is only what the quickest small fetch and the median large one imply.
    """
    sizes = [fetch.samples for fetch in fetches]
    costs = [cost(fetch) for fetch in fetches]
    smallest = min(sizes)
    largest = max(sizes)
    small_cost = min(cost(fetch) for fetch in fetches if fetch.samples == smallest)
    large_cost = statistics.median(cost(fetch) for fetch in fetches if fetch.samples == largest)

    fixed = 0.0
    if largest > smallest:
        slope = (large_cost - small_cost) / (largest - smallest)
        intercept = small_cost - smallest * slope
        if intercept > _FIXED_SHARE * small_cost:
            fixed = min(intercept, *costs)
    samples = max(1, sum(sizes))
    per_sample = (sum(costs) - fixed * len(fetches)) / samples
    return Line(fixed, per_sample)


def first_calibration(log: TrialLog) -> Calibration | None:
    """Returns the timing of small batches that the cost of loading is fitted to, or None if there is none.

    In it, a single process loaded samples that were not cached yet.
    """
    alone = []
    for calibration in log.calibrations:
        if calibration.ok and calibration.settings.num_workers <= 1 and not calibration.warm:
            alone.append(calibration)
    if log.workload.drifts and len(alone) > 1:
        return alone[1]  # This one followed the first, with samples from all over the epoch.
    if alone:
        return alone[0]
    return None


def drifts(calibration: Calibration) -> bool:
    """Returns True if samples later in the epoch cost clearly more, or clearly less, than its first ones."""
    line = line_of(calibration.fetches)
    later = sum(fetch.seconds - fetch.core_wait_seconds for fetch in calibration.elsewhere)
    expected = sum(line.at(fetch.samples) for fetch in calibration.elsewhere)
    shorter = min(later, expected)
    longer = max(later, expected)
    return longer - shorter > _DRIFT_SECONDS and longer > _DRIFT_RATIO * shorter


def costs_of(log: TrialLog) -> Costs | None:
    """Returns the costs of a full batch as fitted to the measurements, or None if nothing has loaded yet."""
    workload = log.workload
    calibration = first_calibration(log)
    if calibration is None:
        return _costs_from_a_trial(log)
    fetches = calibration.fetches
    size = workload.batch_samples
    first_fetch = calibration.first or fetches[0]
    pause, pause_every = _pauses(fetches, size)
    send_seconds = 0.0
    if calibration.start:
        send_seconds = _transfer_seconds(fetches, lambda fetch: fetch.send_seconds, workload)
    return Costs(
        cold=_batch_cost(fetches, size),
        warm=_batch_cost(_warm_fetches(log, calibration), size),
        send=send_seconds,
        receive=_transfer_seconds(fetches, lambda fetch: fetch.receive_seconds, workload),
        warm_up=max(0.0, first_fetch.seconds - line_of(fetches).at(first_fetch.samples)),
        pause=pause,
        pause_every=pause_every,
    )


def _warm_fetches(log: TrialLog, cold: Calibration) -> Sequence[Fetch]:
    """Returns the fetches that best show what a sample costs when it is read for the second time.

    `cold` is the measurement of the first read. For a cache that processes share, those come from a second
    process.
    """
    if log.workload.shared_cache:
        for calibration in log.calibrations:
            if calibration.ok and calibration.warm:
                return calibration.fetches
    return cold.rereads or cold.fetches


def _batch_cost(fetches: Sequence[Fetch], size: int) -> BatchCost:
    """Returns the wall and CPU times of a batch of `size` samples, extrapolated from these fetches."""
    seconds = max(line_of(fetches).at(size), 1e-7)
    cpu_seconds = line_of(fetches, lambda fetch: fetch.cpu_seconds).at(size)
    total_seconds = max(sum(fetch.seconds for fetch in fetches), 1e-9)
    core_wait_share = sum(fetch.core_wait_seconds for fetch in fetches) / total_seconds
    system_share = sum(fetch.system_seconds for fetch in fetches) / total_seconds
    return BatchCost(seconds, cpu_seconds, core_wait_share * seconds, system_share * seconds)


def _transfer_seconds(fetches: Sequence[Fetch], cost: Callable[[Fetch], float], workload: Workload) -> float:
    """Returns the time to send a full batch between processes, or to receive it, as `cost` selects.

    Only the quickest fetches count, since the first ones also set up connections.
    """
    if workload.batch.bytes < LARGE_BATCH:  # A small batch takes the same time at any size.
        return min(map(cost, fetches))
    quickest = []
    for size in {fetch.samples for fetch in fetches}:
        of_this_size = [fetch for fetch in fetches if fetch.samples == size]
        quickest.append(min(of_this_size, key=cost))
    return line_of(quickest, cost).at(workload.batch_samples)


def _pauses(fetches: Sequence[Fetch], size: int) -> tuple[float, float]:
    """Returns the mean extra seconds of a rare slow fetch (a pause), and the batches between two pauses.

    It returns two zeros if pauses take no more than a quarter of the time. A batch has `size` samples.
    """
    fixed = line_of(fetches).fixed
    per_sample = statistics.median((fetch.seconds - fixed) / max(1, fetch.samples) for fetch in fetches)
    usual = Line(fixed, per_sample)
    shortest_pause = max(_PAUSE_SECONDS, _PAUSE_BATCHES * usual.at(size))
    pauses = []
    for fetch in fetches:
        extra_seconds = fetch.seconds - fetch.core_wait_seconds - usual.at(fetch.samples)
        if extra_seconds > shortest_pause:
            pauses.append(extra_seconds)
    total_seconds = sum(fetch.seconds for fetch in fetches)
    if sum(pauses) <= total_seconds / 4:
        return 0.0, 0.0
    batches = sum(fetch.samples for fetch in fetches) / size
    return statistics.fmean(pauses), max(1.0, batches / len(pauses))


def _costs_from_a_trial(log: TrialLog) -> Costs | None:
    """Returns the costs of a batch as the trial with the fewest workers shows them, or None without one.

    This is the fallback for a dataset on which no calibration (a short timing of small batches) succeeded.
    """
    finished = [trial for trial in log.trials if trial.ok]
    if not finished:
        return None
    trial = min(finished, key=lambda trial: trial.settings.num_workers)
    workers = trial.settings.num_workers
    in_training_process, in_workers = trial_figures.cpu_per_batch(trial)
    seconds_of_all_workers = max(1, workers) * trial_figures.loading_seconds(trial, log.workload)
    seconds = seconds_of_all_workers / trial.epochs[0].batches
    if workers == 0:
        cost = BatchCost(seconds, min(seconds, in_training_process))
        return Costs(cold=cost, warm=cost)
    cost = BatchCost(seconds, min(seconds, in_workers))
    return Costs(cold=cost, warm=cost, receive=in_training_process)


def is_faster(again: Sequence[Fetch], first: Sequence[Fetch]) -> bool:
    """Returns True if the fetches `again` were so much faster than `first` that a cache must have served.

    They must be faster in the median as well as in sum, since they may only have missed one slow sample.
    """
    if not again:
        return False
    fixed = line_of(again).fixed
    warm = _median_sample_seconds(again, fixed)
    cold = _median_sample_seconds(first[: len(again)], fixed)
    is_faster_in_sum = line_of(again).per_sample < _CACHED_SHARE * line_of(first).per_sample
    is_usually_faster = warm + fixed / 2 < _CACHED_SHARE * (cold + fixed / 2)
    return is_faster_in_sum and is_usually_faster and cold - warm > _LEAST_SAVING


def _median_sample_seconds(fetches: Sequence[Fetch], fixed: float) -> float:
    """Returns the median time of one sample, without a fetch's `fixed` cost or its wait for a free core."""
    sample_seconds = []
    for fetch in fetches:
        seconds = fetch.seconds - fetch.core_wait_seconds - fixed
        sample_seconds.append(seconds / max(1, fetch.samples))
    return statistics.median(sample_seconds)


def cache_fit(cold: Calibration, workload: Workload, memory_free: int) -> CacheFit:
    """Returns whether the bytes that an epoch reads fit in free memory, and so stay in the page cache.

    Where the platform does not count the bytes that are read, the size of the batches is used instead.
    """
    if workload.batches_from == "given" and workload.shuffled:
        return "too-large"  # Each epoch draws other samples.
    bytes_read = line_of(cold.fetches, lambda fetch: fetch.bytes_read).at(workload.batch_samples)
    batch_bytes = bytes_read or cold.batch.bytes
    epoch_bytes = batch_bytes * workload.batches * workload.ranks
    if epoch_bytes < memory_free:
        return "fits"
    return "too-large"


def slowdown_of(calibration: Calibration, alone: Calibration, cores: float) -> float:
    """Returns how many times longer batches took to make beside other workers than in a single process.

    `calibration` has the timings with several workers, and `alone` those of one. The part that a shortage of
    cores explains is left out, since the cost model accounts for that itself.
    """
    seconds_alone = line_of(alone.fetches)
    cpu_alone = line_of(alone.fetches, lambda fetch: fetch.cpu_seconds)
    expected_seconds = max(1e-9, sum(seconds_alone.at(fetch.samples) for fetch in calibration.fetches))
    slowdown = sum(fetch.seconds for fetch in calibration.fetches) / expected_seconds
    if slowdown < 1:
        return slowdown
    cpu_share = sum(cpu_alone.at(fetch.samples) for fetch in calibration.fetches) / expected_seconds
    crowding = max(1.0, calibration.settings.num_workers * cpu_share / cores)
    return max(1.0, slowdown / crowding)


def start_costs(log: TrialLog, cores: float) -> dict[StartMethod, StartCost]:
    """Returns the cost of starting and stopping workers, for each start method that was timed.

    Each cost begins as the timed start of a single worker. Full trials then correct it, and the trial with
    the most workers is applied last, since it shows best how workers hold each other up.
    """
    costs: dict[StartMethod, StartCost] = {}
    for start in log.starts:
        costs.setdefault(start_method(start.settings), _start_cost(start))
    trials = [trial for trial in log.trials if trial.ok and not trial.reused_workers]
    for trial in sorted(trials, key=lambda trial: trial.settings.num_workers):
        method = start_method(trial.settings)
        if method in costs:
            costs[method] = _corrected_by(trial, costs[method], cores)
    return costs


def _corrected_by(trial: Trial, cost: StartCost, cores: float) -> StartCost:
    """Returns the start cost, updated with the start and the shutdown times that this trial measured."""
    if trial.blocked_seconds:
        cost = replace(cost, serial=trial.blocked_seconds)
    if trial.stalled_workers:
        return replace(cost, stall=JOIN_TIMEOUT)
    if trial.kept_workers:
        return cost
    crowding = max(1.0, trial.settings.num_workers / cores)
    return replace(cost, exit=trial.epochs[-1].shutdown / crowding)


def _start_cost(start: Start) -> StartCost:
    """Returns the cost model's form of one worker's measured start and shutdown."""
    cost = StartCost(
        once=start.server_seconds,
        serial=start.blocked_seconds,
        parallel=start.ready_seconds,
        parallel_cpu=min(start.ready_seconds, start.cpu_seconds),
        exit=start.shutdown_seconds,
    )
    if start.stalled:  # The stall hid the worker's own exit, so that is guessed from its start.
        return replace(cost, exit=start.cpu_seconds / 3, stall=JOIN_TIMEOUT)
    return cost


def cpu_in_trials(log: TrialLog) -> dict[Route, CpuInTrials]:
    """Returns the least CPU time that a batch took in trials, in a worker and in the training process.

    There is one entry for each way of making and sending batches. The cost model uses these figures to
    correct those that it extrapolated from small batches.
    """
    least: dict[Route, CpuInTrials] = {}
    for trial in log.trials:
        if not trial.ok or trial.usage is None or trial.settings.num_workers == 0:
            continue
        in_training_process, in_worker = trial_figures.cpu_per_batch(trial)
        is_cached = bool(log.workload.cache) or is_warmed_by_a_remedy(trial.settings, log.workload)
        was_warm = is_cached or any(epoch.replayed for epoch in trial.epochs)
        if was_warm or not in_worker:
            in_worker = math.inf  # This trial says nothing about a cold batch.
        route = route_of(trial.settings)
        before = least.get(route, CpuInTrials())
        least[route] = CpuInTrials(
            min(before.in_training_process, in_training_process), min(before.in_worker, in_worker)
        )
    return least
