"""Writes snippets that read an unchanged map-style dataset with SPDL, torchdata's nodes or Grain.

Each snippet defines `make_loader`, which the timed script calls in place of DataLoader, with a thread count.
"""

import math

from whole_run import seconds_of

# The loader calls `batches` again for each epoch. The body of `batches` depends on the library.
_SNIPPET = """\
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
# Each library has the module to import, and its body of `batches`.
LOADERS = {
    "SPDL": ("spdl.dataloader", _SPDL),
    "nodes": ("torchdata.nodes as nodes", _NODES),
    "Grain": ("grain", _GRAIN),
}


def snippet_with_best_thread_count(library, case):
    """Times the library with up to four thread counts. Returns the fastest snippet, or None if all fail."""
    module, body = LOADERS[library]
    # The clock restarts after the library's import, because torch's import is not timed either.
    imports = f"import {module}\nbegan = time.perf_counter()"
    snippets = {}
    seconds = {}

    def time_with(count):
        snippets[count] = _SNIPPET.format(imports=imports, body=body, count=count)
        # A run is abandoned once it cannot be the fastest. It gets 8 s more for its imports.
        seconds_to_beat = min([20, *seconds.values()])
        seconds[count] = seconds_of(case, snippets[count], timeout=8 + seconds_to_beat)

    time_with(16)
    time_with(4)
    if seconds[16] < seconds[4]:
        time_with(64)
    else:
        time_with(1)

    best = min(seconds, key=seconds.get)
    if best < 64:
        time_with(2 * best)
    else:
        time_with(32)

    best = min(seconds, key=seconds.get)
    if seconds[best] == math.inf:
        return None
    return snippets[best]
