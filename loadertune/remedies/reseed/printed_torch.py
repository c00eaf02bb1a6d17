import gc
from typing import Any

import torch

CONTAINERS = (dict, list, tuple)
SEARCH_DEPTH = 3
MOST_ITEMS = 1000  # A longer container is taken to hold the data itself.


def find_torch_generators() -> set[torch.Generator]:
    """Returns this process's torch.Generators, except the global one.

    gc does not list them, so this looks inside the objects that it does list.
    """
    holders: list[Any] = gc.get_objects()
    holders = [thing for thing in holders if type(thing) not in CONTAINERS]
    generators = set()
    for _ in range(SEARCH_DEPTH):
        containers = {}
        for thing in gc.get_referents(*holders):
            if type(thing) is torch.Generator:
                generators.add(thing)
            elif type(thing) in CONTAINERS and len(thing) < MOST_ITEMS:
                containers[id(thing)] = thing
        holders = list(containers.values())
    return generators - {torch.default_generator}


def reseed_torch_generators() -> None:
    """Mixes this worker's seed into its copy of each torch.Generator.

    It leaves a GPU's generators alone. A draw from one would start the GPU in
    this worker, which fails after a fork.
    """
    for rng in find_torch_generators():
        if rng.device.type != "cpu":
            continue
        draw = torch.randint(2**62, (), generator=rng, device="cpu")
        rng.manual_seed(int(draw) ^ torch.initial_seed())


def init_worker(worker_id: int) -> None:
    reseed_torch_generators()
