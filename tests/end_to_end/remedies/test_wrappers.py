"""The printed wrappers, in real workers."""

import pickle
import random

import pytest
from caches import new_store
from helpers import linux_only, long, run_pasted, workload_with
from shaped import Shaped, same
from torch.utils.data import DataLoader

from loadertune.answer.snippet import snippet_for
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.results import Settings, Traits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Counted(Shaped):
    """A dataset that counts its reads in a file. A counter that it held would be a change to its state."""

    def __init__(self, log, *arguments):
        super().__init__(*arguments)
        self.log = log

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(".")
        return super().__getitem__(index)


@linux_only
@pytest.mark.parametrize(
    ("seed", "context"),
    [
        *((seed, "fork") for seed in range(4)),
        *(long(seed, "fork") for seed in range(4, 30)),
        *(long(seed, context) for seed in range(2) for context in ("spawn", "forkserver")),
    ],
)
def test_workers_share_a_cache_that_nobody_can_change(seed, context, tmp_path):
    rng = random.Random(seed)
    fits = seed % 2
    dataset = Counted(tmp_path / "reads", seed, seed % 3 > 0, 16)
    expected = [Shaped(seed, seed % 3 > 0)[i] for i in range(16)]
    megabytes = 200
    if not fits:
        dataset_megabytes = len(pickle.dumps(expected)) >> 20
        megabytes = max(1, dataset_megabytes // 2)
    cached = Cached(dataset, new_store(megabytes))
    loader = DataLoader(cached, None, num_workers=2, multiprocessing_context=context, collate_fn=tuple)
    assert same(list(loader), expected)
    for index in rng.sample(range(16), 16):
        sample = cached[index]
        assert same(sample, expected[index])
        sample[0].zero_()
    assert same(list(loader), expected)
    reads = len(dataset.log.read_text())
    too_many_reads = 24 if fits else 48
    assert 16 <= reads < too_many_reads


@linux_only
@pytest.mark.parametrize("context", ["spawn", long("forkserver")])
def test_stacked_wrappers_keep_the_data_once_pasted(context, tmp_path):
    names = "sample-cache", "threads-4", "parallel-start", "reused-buffers", "kept-memory"
    workload = workload_with(samples=48, cache_bytes=1 << 30, traits=Traits(cached_bytes=1 << 20))
    body = """\
from shaped import Shaped, same
loader = torch.utils.data.DataLoader(wrap_dataset(Shaped(3)), 4, **loader_kwargs)
print(same([*loader, *loader], 2 * [*torch.utils.data.DataLoader(Shaped(3), 4)]))
print(loader.dataset._store.header().entries > 0)"""
    snippet = snippet_for(Settings(1, context, True, remedies=names), workload)
    assert run_pasted(snippet, body, tmp_path).split() == ["True", "True"]


@pytest.mark.long
def test_a_stream_sent_at_once_is_still_a_stream(tmp_path):
    body = """\
import workloads
loader = torch.utils.data.DataLoader(wrap_dataset(workloads.Shards(60)), 5, **loader_kwargs)
print(sorted(torch.cat(list(loader))[:, 0].tolist()) == list(range(60)))"""
    snippet = snippet_for(Settings(2, "spawn", remedies=("parallel-start",)), workload_with(stream=True))
    assert run_pasted(snippet, body, tmp_path) == "True"
