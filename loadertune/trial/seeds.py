"""Seeds, saves and restores random generators: the three global ones, and those that a dataset holds.

The global generators are those of Python's `random`, of NumPy and of torch.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, Any]


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and torch. It touches no GPU's generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_generator(generator: Any, seed: int) -> None:
    """Seeds a generator of any of the three libraries in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)


def state_of_generator(generator: Any) -> Any:
    """Returns the state of a Python, NumPy or torch generator, for `restore_generator`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def restore_generator(generator: Any, state: Any) -> None:
    """Puts a generator back into a state that `state_of_generator` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def states() -> States:
    """Returns the states of the global generators of Python, NumPy and torch, for `restore`."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore(saved: States) -> None:
    """Puts the three global generators back into the states that `states` returned."""
    python_state, numpy_state, torch_state = saved
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the three global generators for the block, and restores their earlier states afterwards."""
    saved = states()
    seed_everything(seed)
    try:
        yield
    finally:
        restore(saved)


def fingerprint() -> bytes:
    """Returns bytes that change whenever one of the three generators is drawn from."""
    python, numpy, pytorch = states()
    return pickle.dumps((python, numpy, pytorch.numpy()))
