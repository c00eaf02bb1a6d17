import gc

import torch


def init_worker(worker_id: int) -> None:
    # gc does not list torch's generators, so look inside other objects.
    containers = (dict, list, tuple)
    holders = [x for x in gc.get_objects() if type(x) not in containers]
    generators = set()
    for _ in range(3):
        held = {id(x): x for x in gc.get_referents(*holders)}.values()
        generators |= {x for x in held if type(x) is torch.Generator}
        holders = [x for x in held if type(x) in containers]
        holders = [x for x in holders if len(x) < 1000]  # not the data itself
    for rng in generators - {torch.default_generator}:
        draw = torch.randint(1 << 62, (), generator=rng, device=rng.device)
        rng.manual_seed(int(draw) ^ torch.initial_seed())
