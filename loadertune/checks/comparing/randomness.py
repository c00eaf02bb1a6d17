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
    # A generator that is built on first use has no value in the trial process.
    old_values = dict.fromkeys(reading.generators, "") | first.main_state
    for path, old_value in old_values.items():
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


def generators_in_use(reading: Reading) -> list[str]:
    """Returns those that reach another state when a fetch is repeated, unlike one seeded by the index."""
    first = reading.passes[0]
    after_first_fetch = first.states.get(0, {})
    in_use = []
    for path in reading.generators:
        if path in after_first_fetch and first.later_state.get(path) not in (None, after_first_fetch[path]):
            in_use.append(path)
    return in_use


def restarted_generators(reading: Reading) -> list[str]:
    """Returns the paths of the generators that worker 0 advanced to the same state in two epochs."""
    if len(reading.passes) < 2:
        return []
    first, second, *_ = (seen.states.get(0, {}) for seen in reading.passes)
    return [
        path
        for path in advanced(reading)
        if path in reading.generators and first.get(path) == second.get(path)
    ]


def is_built_on_first_use(path: str, reading: Reading) -> bool:
    return path not in reading.passes[0].main_state
