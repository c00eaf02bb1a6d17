"""Figures read off single trials, and the remedies that they call for."""

import itertools
import statistics

from loadertune.model.settings import Remedy
from loadertune.model.trial import Trial
from loadertune.model.workload import Workload

_MANY_TENSORS = 8


def loading_seconds(trial: Trial, workload: Workload) -> float:
    """The first epoch, less its training steps."""
    first = trial.epochs[0]
    return max(first.seconds - first.batches * (workload.step_seconds - trial.skipped_step_seconds), 1e-9)


def cpu_per_batch(trial: Trial) -> tuple[float, float]:
    """CPU seconds in the training process and in all workers."""
    usage = trial.usage
    return (
        (usage.host_cpu_seconds / usage.batches, usage.worker_cpu_seconds / usage.batches)
        if usage
        else (0, 0)
    )


def receiving_share(trial: Trial) -> float:
    """How much of the time the training process is busy just taking batches over."""
    return trial.usage.host_cpu_seconds / max(trial.usage.seconds, 1e-9) if trial.usage else 0.0


def saturates(trial: Trial, cpus: float) -> bool:
    """The cores were full with loading, so neither more workers nor a deeper queue can help."""
    usage = trial.usage
    started_earlier = trial.reused_workers or (trial.settings.persistent_workers and len(trial.epochs) > 1)
    loading_only = started_earlier or trial.settings.multiprocessing_context == "fork"  # no imports counted
    return bool(
        usage
        and loading_only
        and usage.host_cpu_seconds + usage.worker_cpu_seconds > 0.88 * cpus * usage.seconds
    )


def straggler_share(alone: Trial) -> float:
    """The share of in-process time in stretches far slower than is usual, or 0 if that is little."""
    pairs = (pair for epoch in alone.epochs for pair in itertools.pairwise(epoch.marks))
    stretches = [((t1 - t0) / (n1 - n0), t1 - t0) for (n0, t0), (n1, t1) in pairs]
    if len(stretches) < 6:
        return 0.0
    usual = statistics.median(rate for rate, _ in stretches)
    slow = [seconds for rate, seconds in stretches if rate > 3 * usual and seconds > 0.02]
    share = sum(slow) / max(sum(seconds for _, seconds in stretches), 1e-9)
    return share if share > 0.25 and len(slow) > 1 else 0.0


def foreseen(workload: Workload, stalls: bool) -> list[Remedy]:
    """Remedies whose symptoms show before any trial with workers."""
    signs: dict[Remedy, bool] = {
        "preload": True,  # without it, every forkserver worker imports torch
        "private-descriptors": stalls,
        "one-thread": workload.threaded,
        "by-value": workload.batch.small_tensors >= _MANY_TENSORS,
    }
    return [remedy for remedy, shows in signs.items() if shows]


def shown(trial: Trial, alone: Trial | None) -> list[Remedy]:
    """Remedies whose symptoms this trial with workers shows."""
    in_workers = cpu_per_batch(trial)[1]
    in_process = cpu_per_batch(alone)[0] if alone else 0.0
    signs: dict[Remedy, bool] = {
        "private-descriptors": trial.stalled_workers > 0,
        "one-thread": in_workers > 1.5 * in_process + 0.005 and receiving_share(trial) < 0.1,
        "by-value": trial.batch.small_tensors > 0 and receiving_share(trial) > 0.15,
    }
    return [remedy for remedy, shows in signs.items() if shows]
