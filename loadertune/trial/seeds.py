"""Seeds and restores the three global generators, which are Python's, NumPy's and torch's, and others."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, Any]


def seed_everything(seed: int) -> None:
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
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def restore_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def states() -> States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore(saved: States) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.set_rng_state(saved[2])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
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
