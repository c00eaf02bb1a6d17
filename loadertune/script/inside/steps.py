"""Estimates the training step from the gaps between batches.

A script's first steps are not like its later ones. They allocate, tune kernels and compile, and
`torch.compile` does so again at the first new shape. So the step is taken from *warm* optimizer cycles only:
not the first, none in which torch compiled, and none of a slow beginning. Timing goes on until several of
them agree.
"""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from loadertune.protocol.found import TrainingStep

_AGREEING_CYCLES = 3
_PRECISE_CYCLES = 8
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
class Gap:
    """The time from getting one batch to asking for the next."""

    seconds: float
    cpu_seconds: float
    stepped: frozenset[int] = frozenset()  # These are the ids of the optimizers that stepped.
    learned: bool = False  # True if there was a step or a backward pass.
    waited: float = 0.0  # The script waited this long for the batch before it.
    compiled: bool = False
    # A device still had this much of the step to do as the script asked for the next batch.
    overlap_seconds: float = 0.0


Cycle = list[Gap]


def _cycles(gaps: list[Gap]) -> list[Cycle]:
    """With gradient accumulation the gaps differ, so only whole optimizer cycles count."""
    counts = Counter(optimizer for gap in gaps for optimizer in gap.stepped)
    rarest = min(counts, key=lambda optimizer: counts[optimizer], default=None)  # Such as a GAN's generator.
    ends = [place + 1 for place, gap in enumerate(gaps) if rarest in gap.stepped or not counts]
    return [gaps[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _without_compiling(cycles: list[Cycle]) -> list[Cycle]:
    return [cycle for cycle in cycles if not any(gap.compiled for gap in cycle)]


def _median(cycles: list[Cycle], figure: Callable[[Gap], float] = lambda gap: gap.seconds) -> float:
    """Returns a figure for one batch. A mean would count the one cycle that also logged or saved."""
    return statistics.median(statistics.fmean(map(figure, cycle)) for cycle in cycles)


def _is_far_above(seconds: float, other_seconds: float) -> bool:
    return seconds > _AGREEING_RATIO * other_seconds + _JITTER_SECONDS


def _warm_cycles(gaps: list[Gap]) -> list[Cycle]:
    """Leaves a slow beginning out too, since cuDNN, CUDA graphs and other compilers warm up unseen."""
    cycles = _without_compiling(_cycles(gaps)[1:])
    while len(cycles) > 1:
        latest = cycles[1:][-_AGREEING_CYCLES:]
        if not _is_far_above(_median(cycles[:1]), _median(latest)):
            break
        cycles = cycles[1:]
    return cycles


def _agreeing(cycles: list[Cycle]) -> int:
    """Counts the cycles near the usual one. None count while the latest is much faster still."""
    if not cycles:
        return 0
    usual = _median(cycles)
    each = [_median([cycle]) for cycle in cycles]
    if _is_far_above(usual, each[-1]):
        return 0
    near = [seconds for seconds in each if not _is_far_above(max(seconds, usual), min(seconds, usual))]
    return len(near)


def is_enough(gaps: list[Gap]) -> bool:
    if not any(gap.stepped for gap in gaps):
        return len(gaps) >= _LONGEST_CYCLE or _seconds_spent([gaps[1:]]) > _MOST_SECONDS

    later = _without_compiling(_cycles(gaps)[1:])
    spent = _seconds_spent(later)
    if len(gaps) >= _MOST_BATCHES or len(later) >= _MOST_CYCLES:
        return True
    if len(later) >= _AGREEING_CYCLES and spent >= _MOST_SECONDS:
        return True

    warm = _warm_cycles(gaps)
    agreeing = _agreeing(warm)
    if agreeing < _AGREEING_CYCLES:
        return _is_a_close_pair(warm) and _seconds_spent(warm) >= _SLOW_SECONDS
    step_seconds = sum(gap.seconds for cycle in warm for gap in cycle)
    is_precise = len(warm) >= _PRECISE_CYCLES or step_seconds >= _PRECISE_SECONDS
    return is_precise or _seconds_spent(warm) >= _LONG_SECONDS


def _is_a_close_pair(cycles: list[Cycle]) -> bool:
    each = [_median([cycle]) for cycle in cycles]
    return len(each) == 2 and max(each) <= _CLOSE_RATIO * min(each) + _JITTER_SECONDS


def _seconds_spent(cycles: list[Cycle]) -> float:
    return sum(gap.seconds + gap.waited for cycle in cycles for gap in cycle if not gap.compiled)


def in_cycles_of(batches: int, gaps: list[Gap]) -> list[Gap]:
    """Divides the gaps of a script that has no optimizer, as if one stepped after every so many batches."""
    ends = range(batches - 1, len(gaps), batches)
    return [replace(gap, stepped=frozenset([0])) if place in ends else gap for place, gap in enumerate(gaps)]


def cycle_length(gaps: list[Gap]) -> int:
    return max(map(len, _cycles(gaps)), default=1)


def step_of(gaps: list[Gap]) -> TrainingStep:
    """Returns a step of no length if torch compiled in every cycle, since those say nothing about it."""
    cycles = _warm_cycles(gaps) or _without_compiling(_cycles(gaps))
    if not cycles:
        return TrainingStep(warm_up_seconds=sum(gap.seconds for gap in gaps))
    seconds = _median(cycles)
    cpu_seconds = _median(cycles, lambda gap: gap.cpu_seconds)
    return TrainingStep(
        seconds=seconds,
        cores=cpu_seconds / max(seconds, 1e-9),
        batches=sum(map(len, cycles)),
        overlap_seconds=_median(cycles, lambda gap: gap.overlap_seconds),
        warm_up_seconds=max(0.0, sum(gap.seconds - seconds for gap in gaps)),
    )
