"""Estimates the training step from the gaps between batches."""

import statistics
from collections import Counter
from dataclasses import dataclass

_FEWEST_CYCLES, _MOST_CYCLES = 4, 9
_MOST_BATCHES = 256
_ENOUGH_SECONDS, _TOO_MANY_SECONDS = 1.0, 5.0
_LONGEST_CYCLE = 64  # batches; past this, the script has no optimizer that we can see


@dataclass(frozen=True)
class Gap:
    """From getting one batch to asking for the next."""

    seconds: float
    cpu_seconds: float
    stepped: frozenset[int] = frozenset()  # the optimizers that did
    learned: bool = False  # by a step or a backward pass
    waited: float = 0.0  # for the batch before it


def _cycles(gaps: list[Gap]) -> list[list[Gap]]:
    """With gradient accumulation the gaps differ, so only whole optimizer cycles count."""
    counts = Counter(optimizer for gap in gaps for optimizer in gap.stepped)
    rarest = min(counts, key=lambda optimizer: counts[optimizer], default=None)  # such as a GAN's generator
    ends = [place + 1 for place, gap in enumerate(gaps) if rarest in gap.stepped or not counts]
    return [gaps[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def is_enough(gaps: list[Gap]) -> bool:
    if not any(gap.stepped for gap in gaps):
        return (
            len(gaps) >= _LONGEST_CYCLE
            or sum(g.seconds + g.waited for g in gaps[1:]) > 12 * _TOO_MANY_SECONDS
        )
    cycles = _cycles(gaps)
    warm = sum(gap.seconds for gap in gaps[len(cycles[0]) :])
    is_precise = len(cycles) >= _MOST_CYCLES or (len(cycles) >= _FEWEST_CYCLES and warm >= _ENOUGH_SECONDS)
    spent = sum(gap.seconds + gap.waited for cycle in cycles[1:] for gap in cycle)
    return is_precise or len(gaps) >= _MOST_BATCHES or spent >= _TOO_MANY_SECONDS


def cycle_length(gaps: list[Gap]) -> int:
    return max(map(len, _cycles(gaps)), default=1)


def step_of(gaps: list[Gap]) -> tuple[float, float, int]:
    """Seconds a batch, the cores that it keeps busy, and the batches behind those figures."""
    cycles = _cycles(gaps)
    cycles = cycles[1:] or cycles  # the first allocates, compiles and tunes
    if not cycles:
        return 0.0, 0.0, 0
    # The median, since one cycle may also have logged, validated or saved.
    seconds = statistics.median(statistics.fmean(gap.seconds for gap in cycle) for cycle in cycles)
    cpu_seconds = statistics.median(statistics.fmean(gap.cpu_seconds for gap in cycle) for cycle in cycles)
    return seconds, cpu_seconds / max(seconds, 1e-9), sum(map(len, cycles))
