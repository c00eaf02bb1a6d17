import gc
import random

import numpy
import torch


def reseed_generators() -> None:
    """Mixes this worker's seed into its copy of each random generator.

    torch reseeds only the global ones, so any other would draw the same
    numbers in every worker. Generators that were equal stay equal.
    """
    worker_seed = torch.initial_seed()
    for thing in gc.get_objects():
        kind = type(thing)  # isinstance could run a proxy object's own code.
        if issubclass(kind, random.Random):
            draw = thing.getrandbits(64)
            thing.seed(draw ^ worker_seed)
        elif issubclass(kind, numpy.random.BitGenerator):
            reseeded = kind([thing.random_raw(), worker_seed])
            thing.state = reseeded.state


def init_worker(worker_id: int) -> None:
    reseed_generators()
