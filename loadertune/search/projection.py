"""From the epochs that were timed to the length of the user's whole run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from loadertune.model.result import Estimate
from loadertune.model.settings import Settings
from loadertune.model.trial import Epoch, Trial
from loadertune.model.waves import steady_part, steady_rate
from loadertune.model.workload import Workload

PRIOR_NOISE = 0.05  # between repeats of one setting, until repeats say otherwise


def _rate(epochs: Iterable[Epoch]) -> tuple[float, float]:
    """Seconds a batch over all these epochs' steady parts, and its relative error."""
    batches = seconds = variance = 0.0
    for epoch in epochs:
        marks = epoch.marks or ((epoch.batches, epoch.seconds),)
        steady = steady_part(marks)
        count, span = steady[-1][0] - steady[0][0], steady[-1][1] - steady[0][1]
        if len(marks) == 1:
            span -= epoch.start
        batches, seconds = batches + count, seconds + span
        variance += (steady_rate(marks)[1] * span) ** 2
    return (seconds / batches, math.sqrt(variance) / seconds) if batches and seconds > 0 else (0.0, 0.0)


def _miss_share(settings: Settings, workload: Workload, epoch: int) -> float:
    """Of a dataset's own cache. Each worker fills one, and a shuffle deals it new samples."""
    return (1 - 1 / settings.num_workers) ** epoch if settings.num_workers and workload.shuffled else 0.0


def project(trial: Trial, workload: Workload) -> Estimate:
    settings, timed = trial.settings, trial.epochs[: workload.epochs]
    rate, rate_error = _rate(epoch for epoch in timed if not epoch.replayed)

    def whole(epoch: Epoch) -> float:
        missing = 0 if epoch.complete else workload.batches - epoch.batches
        seconds = epoch.seconds + missing * (_rate([epoch])[0] if epoch.replayed else rate)
        return max(seconds, epoch.first_batch) + workload.shuffle_seconds

    lengths = [whole(epoch) for epoch in timed]
    restarts = bool(settings.num_workers) and not settings.persistent_workers
    untimed = workload.epochs - len(timed)
    if len(timed) > 1:
        later = statistics.fmean(lengths[1:])
    else:
        later = lengths[0] if restarts else max(lengths[0] - timed[0].first_batch + rate, 0.0)
    loading = sum(lengths) + untimed * later
    if workload.cache and len(timed) > 1 and not restarts:
        loading = _with_cache(lengths, timed, settings, workload)
        later = (loading - lengths[0]) / (workload.epochs - 1)

    shutdown = statistics.fmean(epoch.shutdown for epoch in timed) if restarts else trial.epochs[-1].shutdown
    starts = [epoch.first_batch for epoch in timed]
    run_shutdown = shutdown * (workload.epochs if restarts else 1)
    total = max(trial.setup_seconds + loading + run_shutdown, 1e-6)
    complete = all(epoch.complete for epoch in timed)
    return Estimate(
        settings=settings,
        projected_seconds=total,
        error=0.0 if complete else rate_error,
        start_seconds=starts[0],
        epoch_seconds=later,
        shutdown_seconds=shutdown,
        run_start_seconds=sum(starts) + untimed * starts[-1] if restarts else starts[0],
        run_shutdown_seconds=run_shutdown,
        batch_seconds=rate,
        memory_bytes=trial.usage.host_bytes + trial.usage.worker_bytes if trial.usage else None,
        timed_whole=complete and not untimed,
        trials=1,
        stalls=trial.stalled_workers > 0,
    )


def _with_cache(
    lengths: list[float], timed: tuple[Epoch, ...], settings: Settings, workload: Workload
) -> float:
    """Mixes a cold epoch and a warm one by each epoch's share of misses."""
    cold, last = lengths[0], len(timed) - 1
    misses = 0.0 if timed[last].replayed else _miss_share(settings, workload, last)
    warm = min(
        cold, max((lengths[last] - cold * misses) / (1 - misses), workload.batches * workload.step_seconds)
    )
    known = lengths[:1] if timed[last].replayed else lengths
    shares = (_miss_share(settings, workload, epoch) for epoch in range(len(known), workload.epochs))
    return sum(known) + sum(warm + (cold - warm) * share for share in shares)


def noise_of(groups: Iterable[list[float]]) -> float:
    """The relative spread between repeats, pooled over settings and pulled towards the prior."""
    squares, freedom = 2 * PRIOR_NOISE**2, 2
    for values in groups:
        if len(values) > 1:
            squares += statistics.variance(map(math.log, values)) * (len(values) - 1)
            freedom += len(values) - 1
    return math.sqrt(squares / freedom)


def estimates_of(trials: Iterable[Trial], workload: Workload) -> dict[Settings, Estimate]:
    by_settings: dict[Settings, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.ok and trial.purpose != "if-fixed":
            by_settings[trial.settings].append(trial)
    runs = {}
    for settings, group in by_settings.items():
        thorough = [trial for trial in group if not trial.pruned and trial.purpose != "probe"]
        runs[settings] = [project(trial, workload) for trial in thorough or group]
    seconds = ([run.projected_seconds for run in group] for group in runs.values())
    noise = noise_of(group for group in seconds if min(group) > 0.05)
    return {settings: _pooled(group, noise, workload) for settings, group in runs.items()}


def _pooled(runs: list[Estimate], noise: float, workload: Workload) -> Estimate:
    means = {
        name: statistics.fmean(getattr(run, name) for run in runs)
        for name in Estimate.__dataclass_fields__
        if name.endswith("_seconds")
    }
    # A training step takes as long every time: only the waiting is noisy.
    waiting = 1 - workload.training_seconds / means["projected_seconds"]
    error = max(noise * max(waiting, 0.25), statistics.fmean(run.error for run in runs))
    return replace(
        runs[0],
        **means,  # type: ignore[arg-type]
        error=error / math.sqrt(len(runs)),
        memory_bytes=max((run.memory_bytes for run in runs if run.memory_bytes), default=None),
        timed_whole=all(run.timed_whole for run in runs),
        trials=len(runs),
        stalls=any(run.stalls for run in runs),
    )
