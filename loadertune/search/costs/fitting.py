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

# A start method comes with the remedies that change the start.
StartMethod = tuple[Context | None, tuple[str, ...]]
# A route is what a batch goes through: the remedies that change loading, and pinning.
Route = tuple[tuple[str, ...], bool]

_CACHED_SHARE = 0.6  # A second read that takes less than this share of the first came from a cache.
_LEAST_SAVING = 1e-4  # The processor's own caches save fewer seconds than this for a sample.
_FIXED_SHARE = 0.5  # A fixed cost below this share of the smallest fetch may be only the samples' spread.
# Samples drift if those of two parts of the epoch differ by this ratio, and by these seconds.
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
    return settings.multiprocessing_context, changing_start(settings)


def route_of(settings: Settings) -> Route:
    return changing_loading(settings), settings.pin_memory


def line_of(fetches: Sequence[Fetch], cost: Callable[[Fetch], float] = lambda fetch: fetch.seconds) -> Line:
    """Splits a cost into a fixed part and a part for each sample.

    Noise that overstated the fixed part would understate a full batch many times over. So the fixed part is
    only what the quickest small fetch and a usual large one imply.
    """
    smallest = min(fetch.samples for fetch in fetches)
    largest = max(fetch.samples for fetch in fetches)
    small_cost = min(cost(fetch) for fetch in fetches if fetch.samples == smallest)
    large_cost = statistics.median(cost(fetch) for fetch in fetches if fetch.samples == largest)
    costs = [cost(fetch) for fetch in fetches]

    fixed = 0.0
    if largest > smallest:
        slope = (large_cost - small_cost) / (largest - smallest)
        intercept = small_cost - smallest * slope
        if intercept > _FIXED_SHARE * small_cost:
            fixed = min(intercept, *costs)
    samples = max(1, sum(fetch.samples for fetch in fetches))
    per_sample = (sum(costs) - fixed * len(fetches)) / samples
    return Line(fixed, per_sample)


def first_calibration(log: TrialLog) -> Calibration | None:
    """Returns the calibration of a process that loaded alone, on cold samples."""
    alone = []
    for calibration in log.calibrations:
        if calibration.ok and calibration.settings.num_workers <= 1 and not calibration.warm:
            alone.append(calibration)
    if log.workload.drifts and len(alone) > 1:
        return alone[1]  # This one followed the first, with samples from all over the epoch.
    return alone[0] if alone else None


def drifts(calibration: Calibration) -> bool:
    """Returns True if samples later in the epoch cost clearly more, or clearly less, than its first ones."""
    line = line_of(calibration.fetches)
    later = sum(fetch.seconds - fetch.core_wait_seconds for fetch in calibration.elsewhere)
    expected = sum(line.at(fetch.samples) for fetch in calibration.elsewhere)
    cheaper, dearer = sorted([later, expected])
    return dearer - cheaper > _DRIFT_SECONDS and dearer > _DRIFT_RATIO * cheaper


def costs_of(log: TrialLog) -> Costs | None:
    """Returns None until something has loaded."""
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
        send_seconds = _handover(fetches, lambda fetch: fetch.send_seconds, workload)
    return Costs(
        cold=_batch_cost(fetches, size),
        warm=_batch_cost(_warm_fetches(log, calibration), size),
        send=send_seconds,
        receive=_handover(fetches, lambda fetch: fetch.receive_seconds, workload),
        warm_up=max(0.0, first_fetch.seconds - line_of(fetches).at(first_fetch.samples)),
        pause=pause,
        pause_every=pause_every,
    )


def _warm_fetches(log: TrialLog, cold: Calibration) -> Sequence[Fetch]:
    """A cache that processes share is best timed from a second process."""
    if log.workload.shared_cache:
        for calibration in log.calibrations:
            if calibration.ok and calibration.warm:
                return calibration.fetches
    return cold.rereads or cold.fetches


def _batch_cost(fetches: Sequence[Fetch], size: int) -> BatchCost:
    seconds = max(line_of(fetches).at(size), 1e-7)
    cpu_seconds = line_of(fetches, lambda fetch: fetch.cpu_seconds).at(size)
    total_seconds = max(sum(fetch.seconds for fetch in fetches), 1e-9)
    core_wait_share = sum(fetch.core_wait_seconds for fetch in fetches) / total_seconds
    system_share = sum(fetch.system_seconds for fetch in fetches) / total_seconds
    return BatchCost(seconds, cpu_seconds, core_wait_share * seconds, system_share * seconds)


def _handover(fetches: Sequence[Fetch], cost: Callable[[Fetch], float], workload: Workload) -> float:
    """Takes the quickest fetches, since the first ones also set up connections."""
    if workload.batch.bytes < LARGE_BATCH:  # Only a large batch pays for its bytes.
        return min(map(cost, fetches))
    quickest = []
    for size in {fetch.samples for fetch in fetches}:
        of_this_size = [fetch for fetch in fetches if fetch.samples == size]
        quickest.append(min(of_this_size, key=cost))
    return line_of(quickest, cost).at(workload.batch_samples)


def _pauses(fetches: Sequence[Fetch], size: int) -> tuple[float, float]:
    """Returns the length of the rare slow fetches and the batches between them, if they matter."""
    fixed = line_of(fetches).fixed
    per_sample = statistics.median((fetch.seconds - fixed) / max(1, fetch.samples) for fetch in fetches)
    usual = Line(fixed, per_sample)
    shortest_pause = max(_PAUSE_SECONDS, _PAUSE_BATCHES * usual.at(size))
    pauses = []
    for fetch in fetches:
        extra_seconds = fetch.seconds - fetch.core_wait_seconds - usual.at(fetch.samples)
        if extra_seconds > shortest_pause:
            pauses.append(extra_seconds)
    if sum(pauses) <= sum(fetch.seconds for fetch in fetches) / 4:
        return 0.0, 0.0
    batches = sum(fetch.samples for fetch in fetches) / size
    return statistics.fmean(pauses), max(1.0, batches / len(pauses))


def _costs_from_a_trial(log: TrialLog) -> Costs | None:
    """Where small batches could not be made, the trial with the fewest workers stands in."""
    finished = [trial for trial in log.trials if trial.ok]
    if not finished:
        return None
    trial = min(finished, key=lambda trial: trial.settings.num_workers)
    workers = trial.settings.num_workers
    in_training_process, in_workers = trial_figures.cpu_per_batch(trial)
    seconds = max(1, workers) * trial_figures.loading_seconds(trial, log.workload) / trial.epochs[0].batches
    if workers == 0:
        cost = BatchCost(seconds, min(seconds, in_training_process))
        return Costs(cold=cost, warm=cost)
    cost = BatchCost(seconds, min(seconds, in_workers))
    return Costs(cold=cost, warm=cost, receive=in_training_process)


def is_faster(again: Sequence[Fetch], first: Sequence[Fetch]) -> bool:
    """Returns True if a cache served the second reading.

    It must be faster in the median as well as in sum, since it may only have missed a straggler.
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
    seconds = [(fetch.seconds - fetch.core_wait_seconds - fixed) / max(1, fetch.samples) for fetch in fetches]
    return statistics.median(seconds)


def cache_fit(cold: Calibration, workload: Workload, memory_free: int) -> CacheFit:
    """Says whether an epoch's files stay in the page cache. If reads are not counted, batches stand in."""
    if workload.batches_from == "given" and workload.shuffled:
        return "too-large"  # Each epoch draws other samples.
    bytes_read = line_of(cold.fetches, lambda fetch: fetch.bytes_read).at(workload.batch_samples)
    epoch_bytes = (bytes_read or cold.batch.bytes) * workload.batches * workload.ranks
    return "fits" if epoch_bytes < memory_free else "too-large"


def slowdown_of(calibration: Calibration, alone: Calibration, cores: float) -> float:
    """Returns how much longer a fetch took beside other workers, less what sharing the cores explains."""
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
    """Begins with one worker's start. The trials with the most workers then add their crowding."""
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
    if trial.blocked_seconds:
        cost = replace(cost, serial=trial.blocked_seconds)
    if trial.stalled_workers:
        return replace(cost, stall=JOIN_TIMEOUT)
    if trial.kept_workers:
        return cost
    crowding = max(1.0, trial.settings.num_workers / cores)
    return replace(cost, exit=trial.epochs[-1].shutdown / crowding)


def _start_cost(start: Start) -> StartCost:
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
