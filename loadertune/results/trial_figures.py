"""Figures from a single trial: its steady rate, and where its time went."""

import itertools
import math
import statistics
from collections.abc import Sequence

from loadertune.results import Trial, Workload

_FULL = 0.88  # of the cores; a loader that is bound by them still leaves some idle
_CHUNKS = 8


def loading_seconds(trial: Trial, workload: Workload) -> float:
    """The first epoch, less its training steps."""
    first = trial.epochs[0]
    return max(first.seconds - first.batches * (workload.step_seconds - trial.skipped_step_seconds), 1e-9)


def cpu_per_batch(trial: Trial) -> tuple[float, float]:
    """CPU seconds in the training process and in all workers."""
    usage = trial.usage
    if usage is None:
        return 0.0, 0.0
    return usage.host_cpu_seconds / usage.batches, usage.worker_cpu_seconds / usage.batches


def receiving_share(trial: Trial) -> float:
    """How much of the time the training process is busy just taking batches over."""
    return trial.usage.host_cpu_seconds / max(trial.usage.seconds, 1e-9) if trial.usage else 0.0


def saturates(trial: Trial, cpus: float) -> bool:
    """The cores were full with loading, so neither more workers nor a deeper queue can help."""
    usage = trial.usage
    started_earlier = trial.reused_workers or (trial.settings.persistent_workers and len(trial.epochs) > 1)
    loading_only = started_earlier or trial.settings.multiprocessing_context == "fork"  # no imports counted
    busy = (usage.host_cpu_seconds + usage.worker_cpu_seconds) / max(usage.seconds, 1e-9) if usage else 0.0
    return loading_only and busy > _FULL * cpus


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


def steady_part(marks: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """The first waves hold the start-up, and what early workers prefetched while late ones started."""
    if len(marks) < 2:
        return [(0, 0.0), *marks]
    return marks[1:] if len(marks) >= 5 else marks


def steady_rate(marks: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """Mean seconds a batch, and its relative standard error. A median would hide stragglers."""
    steady = steady_part(marks)
    batches, seconds = steady[-1][0] - steady[0][0], steady[-1][1] - steady[0][1]
    if batches <= 0 or seconds <= 0:
        return 0.0, 0.0
    rate = seconds / batches
    edges = [*steady[: -1 : max(1, (len(steady) - 1) // _CHUNKS)], steady[-1]]
    misses = [(t1 - t0) - rate * (n1 - n0) for (n0, t0), (n1, t1) in itertools.pairwise(edges)]
    if len(misses) < 2:
        return rate, 0.1
    return rate, math.sqrt(sum(miss**2 for miss in misses) * len(misses) / (len(misses) - 1)) / seconds
