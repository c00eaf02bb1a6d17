"""Tells random values that agree by chance from random values that repeat."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from loadertune.protocol.reading import Reading

IMPROBABLE = 9.0  # A surprise of this many nats happens by chance about once in 8,000 times.


def surprise(draws: Sequence[Hashable]) -> float:
    """Returns how unlikely an independent source like this one is to give the very same draws, in nats."""
    return -sum(count * math.log(count / len(draws)) for count in Counter(draws).values())


def advanced(reading: Reading) -> list[str]:
    """Returns the paths of the attributes that changed in a worker as it read."""
    first = reading.passes[0]
    changed = []
    for path, old_value in first.main_state.items():
        if any(state.get(path, old_value) != old_value for state in first.states.values()):
            changed.append(path)
    return changed


def copied_generators(reading: Reading) -> list[str]:
    """Returns the paths of the generators that every worker advanced to the same state."""
    worker_states = reading.passes[0].states.values()
    copied = []
    for path in advanced(reading):
        values = {state.get(path) for state in worker_states}
        if path in reading.generators and len(values) == 1:
            copied.append(path)
    return copied
