"""Fits the costs of loading, and of each start method, to the raw measurements."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from loadertune.model import trial_figures
from loadertune.model.costs import LARGE_BATCH, BatchCost, Costs, Line, StartCost
from loadertune.remedies import changing_loading, changing_start
from loadertune.results import Calibration, Context, Fetch, Settings, Start, Trial, Workload
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.results.workload import CacheFit
from loadertune.search.log import TrialLog
from loadertune.search.warm_epochs import is_warmed_by_a_remedy

StartMethod = tuple[Context | None, tuple[str, ...]]  # and the remedies that change the start
Route = tuple[tuple[str, ...], bool]  # what a batch goes through: remedies, and pinning

_CACHED = 0.6  # a second read that takes less than this share of the first came from a cache
_LEAST_SAVING = 1e-4  # seconds a sample; the processor's own caches save less
_FIXED_SHARE = 0.5  # of the smallest fetch; less may be only the samples' own spread
_DRIFT, _LEAST_DRIFT = 1.6, 0.005  # a ratio, and seconds
_PAUSE = 3  # times the usual
_SHORTEST_PAUSE = 0.02


def line_of(fetches: Sequence[Fetch], cost: Callable[[Fetch], float] = lambda fetch: fetch.seconds) -> Line:
    """The fixed part is at least what the quickest small fetch and a usual large one imply. Noise that
    overstated it would understate a full batch many times over.
    """
    small, large = (pick(fetch.samples for fetch in fetches) for pick in (min, max))
    low = min(cost(fetch) for fetch in fetches if fetch.samples == small)
    high = statistics.median(cost(fetch) for fetch in fetches if fetch.samples == large)
    fixed = low - small * (high - low) / (large - small) if large > small else 0.0
    fixed = min(fixed, *map(cost, fetches)) if fixed > _FIXED_SHARE * low else 0.0
    samples = max(1, sum(fetch.samples for fetch in fetches))
    return Line(fixed, (sum(map(cost, fetches)) - fixed * len(fetches)) / samples)


def first_calibration(log: TrialLog) -> Calibration | None:
    """The first, or where samples drift, the one from all over the epoch that followed it."""
    alone = [c for c in log.calibrations if c.ok and c.settings.num_workers <= 1 and not c.warm]
    return next(iter(alone[log.workload.drifts :] or alone), None)


def drifts(calibration: Calibration) -> bool:
    """Whether samples later in the epoch cost clearly more, or clearly less, than its first ones."""
    line = line_of(calibration.fetches)
    pairs = [(f.seconds - f.core_wait_seconds, line.at(f.samples)) for f in calibration.elsewhere]
    later, first = (sum(pair[side] for pair in pairs) for side in (0, 1))
    return abs(later - first) > _LEAST_DRIFT and max(later, first) > _DRIFT * min(later, first)


def costs_of(log: TrialLog) -> Costs | None:
    workload, calibration = log.workload, first_calibration(log)
    if calibration is None:
        trial = min((t for t in log.trials if t.ok), key=lambda t: t.settings.num_workers, default=None)
        return _from_a_trial(trial, workload) if trial else None
    fetches, size = calibration.fetches, workload.batch_samples
    again = next((c.fetches for c in log.calibrations if c.ok and c.warm), calibration.rereads)
    again = again if workload.shared_cache else calibration.rereads
    first = calibration.first or fetches[0]
    pause, pause_every = _pauses(fetches, size)
    return Costs(
        cold=_batch_cost(fetches, size),
        warm=_batch_cost(again or fetches, size),
        send=_handover(fetches, lambda fetch: fetch.send_seconds, workload) if calibration.start else 0.0,
        receive=_handover(fetches, lambda fetch: fetch.receive_seconds, workload),
        warm_up=max(0.0, first.seconds - line_of(fetches).at(first.samples)),
        pause=pause,
        pause_every=pause_every,
    )


def _batch_cost(fetches: Sequence[Fetch], size: int) -> BatchCost:
    seconds = max(line_of(fetches).at(size), 1e-7)
    scale = seconds / max(sum(fetch.seconds for fetch in fetches), 1e-9)
    cpu = line_of(fetches, lambda fetch: fetch.cpu_seconds).at(size)
    return BatchCost(seconds, cpu, scale * sum(fetch.core_wait_seconds for fetch in fetches))


def _handover(fetches: Sequence[Fetch], cost: Callable[[Fetch], float], workload: Workload) -> float:
    """Takes the quickest, since the first set up connections. Only a large batch pays for its bytes."""
    quickest = [min((f for f in fetches if f.samples == n), key=cost) for n in {f.samples for f in fetches}]
    if workload.batch.bytes < LARGE_BATCH:
        return min(map(cost, quickest))
    return line_of(quickest, cost).at(workload.batch_samples)


def _pauses(fetches: Sequence[Fetch], size: int) -> tuple[float, float]:
    """How long the rare slow fetches take, and how many batches apart, if they are much of the time."""
    fixed = line_of(fetches).fixed
    usual = Line(fixed, statistics.median((f.seconds - fixed) / max(1, f.samples) for f in fetches))
    extras = (fetch.seconds - fetch.core_wait_seconds - usual.at(fetch.samples) for fetch in fetches)
    pauses = [extra for extra in extras if extra > max(_SHORTEST_PAUSE, _PAUSE * usual.at(size))]
    if sum(pauses) <= sum(fetch.seconds for fetch in fetches) / 4:
        return 0.0, 0.0
    return statistics.fmean(pauses), max(1.0, sum(fetch.samples for fetch in fetches) / size / len(pauses))


def _from_a_trial(trial: Trial, workload: Workload) -> Costs:
    """Where small batches could not be made."""
    in_main, in_workers = trial_figures.cpu_per_batch(trial)
    workers = trial.settings.num_workers
    seconds = max(1, workers) * trial_figures.loading_seconds(trial, workload) / trial.epochs[0].batches
    cost = BatchCost(seconds, min(seconds, in_workers if workers else in_main))
    return Costs(cost, cost, receive=in_main if workers else 0.0)


def is_faster(again: Sequence[Fetch], first: Sequence[Fetch]) -> bool:
    """Whether a second reading was served by a cache. Medians, since it may have missed a straggler."""
    if not again:
        return False
    fixed = line_of(again).fixed
    warm, cold = (
        statistics.median((f.seconds - f.core_wait_seconds - fixed) / max(1, f.samples) for f in fetches)
        for fetches in (again, first[: len(again)])
    )
    quicker_in_all = line_of(again).per_sample < _CACHED * line_of(first).per_sample
    return quicker_in_all and warm + fixed / 2 < _CACHED * (cold + fixed / 2) and cold - warm > _LEAST_SAVING


def cache_fit(cold: Calibration, workload: Workload, memory_free: int) -> CacheFit:
    """Whether an epoch's files stay in the page cache. Where reads cannot be counted, batches stand in."""
    size = workload.batch_samples
    read = line_of(cold.fetches, lambda fetch: fetch.bytes_read).at(size) or cold.batch.bytes
    if workload.batches_from == "given" and workload.shuffled:
        return "too-large"  # each epoch draws other samples
    return "fits" if read * workload.batches * workload.ranks < memory_free else "too-large"


def slowdown_of(calibration: Calibration, alone: Calibration, cores: float) -> float:
    """How much longer a fetch took beside the other workers, less what sharing the cores explains."""
    line, cpu = line_of(alone.fetches), line_of(alone.fetches, lambda fetch: fetch.cpu_seconds)
    expected = max(1e-9, sum(line.at(fetch.samples) for fetch in calibration.fetches))
    busy = sum(cpu.at(fetch.samples) for fetch in calibration.fetches) / expected
    slowdown = sum(fetch.seconds for fetch in calibration.fetches) / expected
    crowding = max(1.0, calibration.settings.num_workers * busy / cores)
    return slowdown if slowdown < 1 else max(1.0, slowdown / crowding)


def start_method(settings: Settings) -> StartMethod:
    return settings.multiprocessing_context, changing_start(settings)


def start_costs(log: TrialLog, cores: float) -> dict[StartMethod, StartCost]:
    """From one worker's start, then from the trials with the most workers, which crowd each other."""
    costs = {start_method(start.settings): _start_cost(start) for start in reversed(log.starts)}
    trials = (trial for trial in log.trials if trial.ok and not trial.reused_workers)
    for trial in sorted(trials, key=lambda trial: trial.settings.num_workers):
        method, workers = start_method(trial.settings), trial.settings.num_workers
        if cost := costs.get(method):
            cost = replace(cost, serial=trial.blocked_seconds or cost.serial)
            if trial.stalled_workers:
                cost = replace(cost, stall=JOIN_TIMEOUT)
            elif not trial.kept_workers:
                cost = replace(cost, exit=trial.epochs[-1].shutdown / max(1.0, workers / cores))
            costs[method] = cost
    return costs


def _start_cost(start: Start) -> StartCost:
    return StartCost(
        once=start.server_seconds,
        serial=start.blocked_seconds,
        parallel=start.ready_seconds,
        parallel_cpu=min(start.ready_seconds, start.cpu_seconds),
        exit=start.cpu_seconds / 3 if start.stalled else start.shutdown_seconds,  # the stall hid its own
        stall=JOIN_TIMEOUT if start.stalled else 0.0,
    )


def cpu_in_trials(log: TrialLog) -> dict[Route, tuple[float, float]]:
    """The least that a full batch has taken in the training process, and in its worker."""
    least: dict[Route, tuple[float, float]] = {}
    for trial in log.trials:
        if trial.ok and trial.usage and trial.settings.num_workers:
            in_main, in_worker = trial_figures.cpu_per_batch(trial)
            caches = log.workload.cache or is_warmed_by_a_remedy(trial.settings, log.workload)
            was_cold = not (caches or any(epoch.replayed for epoch in trial.epochs))
            before = least.get(route_of(trial.settings), (math.inf, math.inf))
            in_worker = in_worker if was_cold and in_worker else math.inf
            least[route_of(trial.settings)] = min(before[0], in_main), min(before[1], in_worker)
    return least


def route_of(settings: Settings) -> Route:
    return changing_loading(settings), settings.pin_memory
