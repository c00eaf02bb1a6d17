import gc

import torch


def init_worker(worker_id: int) -> None:
    # gc does not list torch's generators, so look in objects' attributes.
    parts = [x for x in gc.get_objects() if type(x).__module__ != "builtins"]
    generators = set()
    for _ in range(3):
        parts = gc.get_referents(*parts)
        generators |= {x for x in parts if type(x) is torch.Generator}
        parts = [x for x in parts if type(x) in (dict, list, tuple)]
        parts = [x for x in parts if len(x) < 100]  # not the data itself
    for rng in generators:
        draw = torch.randint(1 << 62, (), generator=rng, device=rng.device)
        rng.manual_seed(int(draw) ^ torch.initial_seed())
