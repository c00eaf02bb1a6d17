"""Estimates the usual time of a script's training step from the timings of its first steps.

Those first steps are not like the later ones. They allocate, tune kernels and compile, and `torch.compile`
does so again at the first new shape. So the estimate uses only *warm* cycles. A cycle is the batches from one
optimizer step to the next. The first cycle is not warm, nor is one in which torch compiled, nor any in a slow
beginning. Timing goes on until several warm cycles agree.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from loadertune.protocol.found import TrainingStep

_AGREEING_CYCLES = 3  # Timing normally goes on until this many warm cycles agree.
_PRECISE_CYCLES = 8  # This many warm cycles are enough, however short they are.
# Timing always ends after this many cycles or batches.
_MOST_CYCLES = 32
_MOST_BATCHES = 256
_LONGEST_CYCLE = 64  # After this many batches without a step, the script has no optimizer that we can see.
# Two cycles agree if they are within this ratio, give or take these seconds for a batch.
_AGREEING_RATIO = 2.0
_JITTER_SECONDS = 0.005
_PRECISE_SECONDS = 1.0  # Warm steps that add up to this long need no more beside them.
# The limits below count loading too, but no compiling.
_LONG_SECONDS = 5.0  # After this long, cycles that agree are enough, however few.
_SLOW_SECONDS = 15.0  # After this long, two are enough if they are within the next ratio.
_CLOSE_RATIO = 1.2
_MOST_SECONDS = 60.0  # After this long, cycles need not agree.


@dataclass(frozen=True)
class StepTiming:
    """One measured step, which is the time from getting one batch to asking for the next."""

    seconds: float
    cpu_seconds: float
    stepped: frozenset[int] = frozenset()  # These are the ids of the optimizers that stepped.
    learned: bool = False  # True if there was a step or a backward pass.
    waited: float = 0.0  # The script waited this long for the batch before it.
    compiled: bool = False  # True if torch compiled a graph during it.
    # A device still had this much of the step to do as the script asked for the next batch.
    overlap_seconds: float = 0.0


Cycle = list[StepTiming]


def _cycles(timings: list[StepTiming]) -> list[Cycle]:
    """Split the timings into cycles that each end with an optimizer step, and drop an unfinished last one.

    With gradient accumulation, the steps within a cycle differ, so only whole cycles can be compared. With
    several optimizers, the one that steps least often ends the cycles. With none, each timing is a cycle.
    """
    steps_by_optimizer: Counter[int] = Counter()
    for timing in timings:
        steps_by_optimizer.update(timing.stepped)
    if not steps_by_optimizer:
        return [[timing] for timing in timings]

    rarest = min(steps_by_optimizer, key=lambda optimizer: steps_by_optimizer[optimizer])
    cycles = []
    cycle = []
    for timing in timings:
        cycle.append(timing)
        if rarest in timing.stepped:
            cycles.append(cycle)
            cycle = []
    return cycles


def _without_compiling(cycles: list[Cycle]) -> list[Cycle]:
    """Return the cycles (the batches of one optimizer step) in which `torch.compile` compiled nothing."""
    kept = []
    for cycle in cycles:
        if not any(timing.compiled for timing in cycle):
            kept.append(cycle)
    return kept


def _median(
    cycles: list[Cycle], figure: Callable[[StepTiming], float] = lambda timing: timing.seconds
) -> float:
    """Return the median over the cycles of a figure's mean for one batch, by default the step's seconds.

    A cycle is the batches from one optimizer step to the next. A mean over the cycles would count the one in
    which the script also logged or saved.
    """
    means = []
    for cycle in cycles:
        figures = [figure(timing) for timing in cycle]
        means.append(statistics.fmean(figures))
    return statistics.median(means)


def _is_far_above(seconds: float, other_seconds: float) -> bool:
    """Return True if `seconds` exceeds `other_seconds` by more than timing noise could explain."""
    return seconds > _AGREEING_RATIO * other_seconds + _JITTER_SECONDS


def _warm_cycles(timings: list[StepTiming]) -> list[Cycle]:
    """Return the cycles that are like those of a long run, without the first and any that compile.

    A cycle is the batches from one optimizer step to the next. A leading one is also dropped while it is far
    slower than the latest ones, since cuDNN, CUDA graphs and other compilers warm up without our seeing it.
    """
    cycles = _without_compiling(_cycles(timings)[1:])
    while len(cycles) > 1:
        first, *rest = cycles
        latest = rest[-_AGREEING_CYCLES:]
        if not _is_far_above(_median([first]), _median(latest)):
            break
        cycles = rest
    return cycles


def _count_agreeing(cycles: list[Cycle]) -> int:
    """Return how many cycles (the batches of one optimizer step) take about as long as the median one.

    The result is 0 if the latest cycle is much faster than the median, since the script is then still warming
    up.
    """
    if not cycles:
        return 0
    usual = _median(cycles)
    seconds_of_each = [_median([cycle]) for cycle in cycles]
    if _is_far_above(usual, seconds_of_each[-1]):
        return 0
    count = 0
    for seconds in seconds_of_each:
        if not _is_far_above(seconds, usual) and not _is_far_above(usual, seconds):
            count += 1
    return count


def is_enough(timings: list[StepTiming]) -> bool:
    """Return True if these timings estimate the step well, or if timing more would take too long.

    A cycle is the batches from one optimizer step to the next. The limits count every cycle after the first
    (`later`), and the time that was spent waiting for its batches. The precision is judged only from the
    cycles that came after the model had warmed up (`warm`), and only from the time of their steps.
    """
    if not any(timing.stepped for timing in timings):
        return len(timings) >= _LONGEST_CYCLE or _seconds_spent([timings[1:]]) > _MOST_SECONDS

    later = _without_compiling(_cycles(timings)[1:])
    spent = _seconds_spent(later)
    if len(timings) >= _MOST_BATCHES or len(later) >= _MOST_CYCLES:
        return True
    if len(later) >= _AGREEING_CYCLES and spent >= _MOST_SECONDS:
        return True

    warm = _warm_cycles(timings)
    agreeing = _count_agreeing(warm)
    if agreeing < _AGREEING_CYCLES:
        return _is_a_close_pair(warm) and _seconds_spent(warm) >= _SLOW_SECONDS
    step_seconds = sum(timing.seconds for timing in itertools.chain.from_iterable(warm))
    is_precise = len(warm) >= _PRECISE_CYCLES or step_seconds >= _PRECISE_SECONDS
    return is_precise or _seconds_spent(warm) >= _LONG_SECONDS


def _is_a_close_pair(cycles: list[Cycle]) -> bool:
    """Return True if there are exactly two cycles, and they take nearly the same time.

    A cycle is the batches of one optimizer step. For a very slow script, two that agree are enough to time
    it.
    """
    if len(cycles) != 2:
        return False
    faster, slower = sorted(_median([cycle]) for cycle in cycles)
    return slower <= _CLOSE_RATIO * faster + _JITTER_SECONDS


def _seconds_spent(cycles: list[Cycle]) -> float:
    """Return the time that these groups of steps took, with waits for batches but not steps that compiled."""
    timings = itertools.chain.from_iterable(cycles)
    return sum(timing.seconds + timing.waited for timing in timings if not timing.compiled)


def in_cycles_of(batches: int, timings: list[StepTiming]) -> list[StepTiming]:
    """Mark the timings of a script without an optimizer, as if one stepped every `batches` batches.

    The step's time is estimated from the batches between optimizer steps, so this makes that work for
    inference.
    """
    made_up_optimizer = frozenset([0])
    marked = []
    for number, timing in enumerate(timings, start=1):
        if number % batches == 0:
            timing = replace(timing, stepped=made_up_optimizer)
        marked.append(timing)
    return marked


def cycle_length(timings: list[StepTiming]) -> int:
    """Return how many batches the script takes for one optimizer step, which gradient accumulation raises."""
    lengths = [len(cycle) for cycle in _cycles(timings)]
    return max(lengths, default=1)


def step_of(timings: list[StepTiming]) -> TrainingStep:
    """Return the usual time and CPU use of the script's step for one batch, from its first timings.

    Each figure is a median over cycles, which are the batches from one optimizer step to the next. Cycles
    that were still warming up are used only if there are no others. Those in which torch compiled are never
    used, so if all did, the step takes 0 seconds.
    """
    cycles = _warm_cycles(timings) or _without_compiling(_cycles(timings))
    if not cycles:
        return TrainingStep(warm_up_seconds=sum(timing.seconds for timing in timings))
    seconds = _median(cycles)
    cpu_seconds = _median(cycles, lambda timing: timing.cpu_seconds)
    extra_seconds = sum(timing.seconds - seconds for timing in timings)
    return TrainingStep(
        seconds=seconds,
        cores=cpu_seconds / max(seconds, 1e-9),  # The lower bound avoids a division by zero.
        batches=sum(len(cycle) for cycle in cycles),
        overlap_seconds=_median(cycles, lambda timing: timing.overlap_seconds),
        warm_up_seconds=max(0.0, extra_seconds),
    )
