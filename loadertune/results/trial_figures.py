"""Works out figures from a single trial: its steady rate, and where its time went.

Several functions take an epoch's `marks`, which are pairs of the batches done so far and the seconds so far.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from loadertune.results import Trial, Workload

# The cores count as full from this share up, because even a CPU-bound loader leaves them idle at times.
_FULL_SHARE = 0.88
_SHORTEST_SECONDS = 1e-9  # This keeps a divisor above zero.

_FEWEST_STRETCHES = 6  # With fewer stretches between marks, there is no usual pace to compare with.
_STRAGGLER_RATIO = 3  # A slow stretch takes more than this many times the usual time for each batch.
_SHORTEST_STRAGGLER_SECONDS = 0.02
_NOTABLE_STRAGGLER_SHARE = 0.25

_FEWEST_MARKS_TO_DROP_ONE = 5
_CHUNKS = 8  # The error of a rate comes from about this many parts of the epoch.
_ASSUMED_ERROR = 0.1  # This is the relative error of a rate that has too few parts to measure one.


def _stretches(marks: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Return the number of batches and the seconds between each mark and the next."""
    stretches = []
    for (batches_before, seconds_before), (batches_after, seconds_after) in itertools.pairwise(marks):
        stretches.append((batches_after - batches_before, seconds_after - seconds_before))
    return stretches


def loading_seconds(trial: Trial, workload: Workload) -> float:
    """Return the time of the trial's first epoch, without the time of its training steps."""
    first = trial.epochs[0]
    step_seconds = workload.step_seconds - trial.skipped_step_seconds
    return max(first.seconds - first.batches * step_seconds, _SHORTEST_SECONDS)


def cpu_per_batch(trial: Trial) -> tuple[float, float]:
    """Return the CPU seconds for one batch in the training process, and in all workers together."""
    usage = trial.usage
    if usage is None:
        return 0.0, 0.0
    return usage.host_cpu_seconds / usage.batches, usage.worker_cpu_seconds / usage.batches


def receiving_share(trial: Trial) -> float:
    """Return the share of the time in which the training process was using CPU to receive batches."""
    usage = trial.usage
    if usage is None:
        return 0.0
    return usage.host_cpu_seconds / max(usage.seconds, _SHORTEST_SECONDS)


def saturates(trial: Trial, cpus: float) -> bool:
    """Return True if loading filled the cores, so that neither more workers nor more prefetching can help."""
    usage = trial.usage
    if usage is None:
        return False
    # The CPU time of a spawned worker that has only just started includes its imports, which are not loading.
    started_earlier = trial.reused_workers or (trial.settings.persistent_workers and len(trial.epochs) > 1)
    if not started_earlier and trial.settings.multiprocessing_context != "fork":
        return False
    cpu_seconds = usage.host_cpu_seconds + usage.worker_cpu_seconds
    busy_cores = cpu_seconds / max(usage.seconds, _SHORTEST_SECONDS)
    return busy_cores > _FULL_SHARE * cpus


def straggler_share(alone: Trial) -> float:
    """Return the share of a trial's time that went to unusually slow batches. `alone` had no workers.

    Return 0 if that share is small, or if only one stretch was slow, which may have been chance.
    """
    stretches = []
    for epoch in alone.epochs:
        stretches += _stretches(epoch.marks)
    if len(stretches) < _FEWEST_STRETCHES:
        return 0.0

    usual_rate = statistics.median(seconds / batches for batches, seconds in stretches)
    slow = []
    for batches, seconds in stretches:
        if seconds / batches > _STRAGGLER_RATIO * usual_rate and seconds > _SHORTEST_STRAGGLER_SECONDS:
            slow.append(seconds)
    total_seconds = sum(seconds for _, seconds in stretches)
    share = sum(slow) / max(total_seconds, _SHORTEST_SECONDS)
    if share > _NOTABLE_STRAGGLER_SHARE and len(slow) > 1:
        return share
    return 0.0


def steady_part(marks: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """Return the (batches done, seconds) marks from which an epoch's steady rate should be measured.

    The first mark is dropped if enough remain, because the batches just after it were prefetched by early
    workers while later ones were starting. With fewer than two marks, the epoch's start serves as one.
    """
    if len(marks) < 2:
        return [(0, 0.0), *marks]
    if len(marks) >= _FEWEST_MARKS_TO_DROP_ONE:
        return marks[1:]
    return marks


def steady_rate(marks: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """Return an epoch's mean seconds for a batch after start-up, and that mean's relative standard error.

    `marks` holds pairs of batches done and seconds. A median would hide the rare slow batches.
    """
    steady = steady_part(marks)
    first_batches, first_seconds = steady[0]
    last_batches, last_seconds = steady[-1]
    batches = last_batches - first_batches
    seconds = last_seconds - first_seconds
    if batches <= 0 or seconds <= 0:
        return 0.0, 0.0
    rate = seconds / batches

    # The error comes from how far each of a few chunks of the epoch is from the mean rate.
    stride = max(1, (len(steady) - 1) // _CHUNKS)
    edges = [*steady[:-1:stride], steady[-1]]
    residuals = [chunk_seconds - rate * chunk_batches for chunk_batches, chunk_seconds in _stretches(edges)]
    if len(residuals) < 2:
        return rate, _ASSUMED_ERROR
    sum_of_squares = sum(residual**2 for residual in residuals)
    variance_of_the_total = sum_of_squares * len(residuals) / (len(residuals) - 1)
    return rate, math.sqrt(variance_of_the_total) / seconds
