"""Tells random values that agree by chance from random values that repeat."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from loadertune.protocol.reading import Reading

IMPROBABLE = 9.0  # A surprise of this many nats happens by chance about once in 8,000 times.


def surprise(draws: Sequence[Hashable]) -> float:
    """Returns how unlikely it is that an independent source would give these very draws again.

    The result is the negative log-probability, in nats, with each value's probability estimated from `draws`.
    It is 0 if all draws are equal.
    """
    log_probability = 0.0
    for count in Counter(draws).values():
        log_probability += count * math.log(count / len(draws))
    return -log_probability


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
    """Returns the attribute paths of the random generators that reach the same state in every worker.

    Such a generator was copied into each worker with one seed, so all workers draw the same numbers from it.
    """
    worker_states = reading.passes[0].states.values()
    copied = []
    for path in advanced(reading):
        values = {state.get(path) for state in worker_states}
        if path in reading.generators and len(values) == 1:
            copied.append(path)
    return copied


def generators_in_use(reading: Reading) -> list[str]:
    """Returns the paths of the random generators whose state changes when worker 0 repeats a fetch.

    That leaves out generators that are never used, and those that are seeded from the index.
    """
    first = reading.passes[0]
    after_first_fetch = first.states.get(0, {})
    in_use = []
    for path in reading.generators:
        if path not in after_first_fetch:
            continue
        after_repeat = first.later_state.get(path)
        if after_repeat is not None and after_repeat != after_first_fetch[path]:
            in_use.append(path)
    return in_use


def restarted_generators(reading: Reading) -> list[str]:
    """Returns the paths of the random generators that worker 0 advanced to the same state in two epochs.

    Such a generator starts over in each epoch, and so gives the same numbers again.
    """
    if len(reading.passes) < 2:
        return []
    in_first_epoch = reading.passes[0].states.get(0, {})
    in_second_epoch = reading.passes[1].states.get(0, {})
    restarted = []
    for path in advanced(reading):
        if path in reading.generators and in_first_epoch.get(path) == in_second_epoch.get(path):
            restarted.append(path)
    return restarted


def is_built_on_first_use(path: str, reading: Reading) -> bool:
    """Returns True if the main process did not have the random generator at `path` when workers started."""
    return path not in reading.passes[0].main_state
