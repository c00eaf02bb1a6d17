"""Tells random values that agree by chance from random values that repeat."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from loadertune.model.reading import Reading

IMPROBABLE = 9.0  # nats: about one in 8,000


def surprise(draws: Sequence[Hashable]) -> float:
    """How unlikely an independent source like this one is to give the very same draws, in nats."""
    return -sum(count * math.log(count / len(draws)) for count in Counter(draws).values())


def advanced(reading: Reading) -> list[str]:
    """Attributes that changed in a worker as it read."""
    first = reading.passes[0]
    workers = first.states.values()
    return [path for path, was in first.main_state.items() if any(w.get(path, was) != was for w in workers)]


def copied_generators(reading: Reading) -> list[str]:
    """Those that every worker advanced to the same state."""
    states = reading.passes[0].states.values()
    generators = (path for path in advanced(reading) if path in reading.generators)
    return [path for path in generators if len({state.get(path) for state in states}) == 1]
