"""Loaders other than torch's, on an unchanged map-style dataset. Each is a snippet that takes a count."""

import math

from whole_run import seconds_of

_EPOCHS = """\
from torch.utils.data import BatchSampler, RandomSampler, default_collate
{imports}
def make_loader(dataset, batch_size, shuffle, count):
    def batches():
{body}
    return type("Loader", (), dict(__iter__=lambda _: iter(batches())))()
loader_kwargs = dict(count={count})
"""
_SPDL = """\
        return spdl.dataloader.DataLoader(
            RandomSampler(dataset), preprocessor=dataset.__getitem__, batch_size=batch_size,
            aggregator=default_collate, num_threads=count,
        )"""
_NODES = """\
        indices = nodes.SamplerWrapper(BatchSampler(RandomSampler(dataset), batch_size, False))
        batch = lambda keys: default_collate([dataset[key] for key in keys])
        return nodes.Loader(nodes.ParallelMapper(indices, batch, count, method="thread"))"""
_GRAIN = """\
        shuffled = grain.MapDataset.source(dataset).shuffle(int(torch.randint(1 << 30, ())))
        batched = shuffled.batch(batch_size, batch_fn=default_collate)
        return batched.to_iter_dataset(grain.ReadOptions(count, 2 * count))"""
LOADERS = {
    "SPDL": ("spdl.dataloader", _SPDL),
    "nodes": ("torchdata.nodes as nodes", _NODES),
    "Grain": ("grain", _GRAIN),
}


def at_its_best_count(name, case):
    """None where it fails. Its import is not timed, as torch's is not."""
    module, body = LOADERS[name]
    imports = f"import {module}\nbegan = time.perf_counter()"
    snippets, seconds = {}, {}

    def attempt(count):
        snippets[count] = _EPOCHS.format(imports=imports, body=body, count=count)
        seconds[count] = seconds_of(case, snippets[count], timeout=8 + min([20, *seconds.values()]))

    attempt(16)
    attempt(4)
    attempt(64 if seconds[16] < seconds[4] else 1)
    best = min(seconds, key=seconds.get)
    attempt(2 * best if best < 64 else 32)
    best = min(seconds, key=seconds.get)
    return snippets[best] if seconds[best] < math.inf else None
