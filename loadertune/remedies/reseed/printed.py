import gc
import random

import numpy
import torch


def init_worker(worker_id: int) -> None:
    # Each worker has a copy of every generator, and would draw the same
    # numbers. Generators that were in step with each other stay in step.
    seed = torch.initial_seed()
    for rng in gc.get_objects():
        if issubclass(type(rng), random.Random):
            rng.seed(rng.getrandbits(64) ^ seed)
        elif issubclass(type(rng), numpy.random.BitGenerator):
            rng.state = type(rng)([rng.random_raw(), seed]).state
