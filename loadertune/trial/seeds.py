"""The three global generators: Python's, NumPy's and torch's."""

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
