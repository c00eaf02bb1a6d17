"""The printed wrappers, in real workers."""

import functools
import multiprocessing
import os
import pickle
import random
import signal

import pytest
import torch
from helpers import linux_only, long, run_pasted, workload_with
from shaped import Shaped, same
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from loadertune.answer.set_up import WIDTH
from loadertune.answer.snippet import snippet_for
from loadertune.remedies.batched_indexing.printed import IndexedInBatches
from loadertune.remedies.parallel_start.printed import SentAtOnce
from loadertune.remedies.printed_guard import parts_of
from loadertune.remedies.sample_cache import printed
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_reads import CachedReads
from loadertune.remedies.threads.printed import Threaded
from loadertune.results import Settings, Traits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Counted(Shaped):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads = multiprocessing.get_context("spawn").Value("i")

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


class Labelled(TensorDataset):
    classes = ("cat", "dog")

    def __init__(self):
        super().__init__(torch.arange(16.0), torch.arange(16) % 2)
        self.transform = None

    def count(self, label):
        return int((self.tensors[1] == label).sum())

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return self.transform(image) if self.transform else image, label


@pytest.mark.parametrize(
    "wrap", [IndexedInBatches, SentAtOnce, lambda d: Threaded(d, 4), lambda d: Cached(d, 1)]
)
def test_a_wrapped_dataset_keeps_its_attributes_and_its_sampler(wrap):
    dataset = Labelled()
    wrapped = wrap(dataset)
    wrapped.transform = torch.neg
    assert (wrapped.classes, wrapped.count(1), len(wrapped), dataset.transform) == (
        ("cat", "dog"),
        8,
        16,
        torch.neg,
    )
    assert wrap(Subset(dataset, [3])).dataset is dataset
    loaders = (
        DataLoader(some, 5, sampler=WeightedRandomSampler([1] * 16, 32, generator=torch.Generator()))
        for some in (wrapped, dataset)
    )
    assert same(*map(list, loaders))


@linux_only
@pytest.mark.parametrize(
    ("seed", "context"),
    [
        *((seed, "fork") for seed in range(4)),
        *(long(seed, "fork") for seed in range(4, 30)),
        *(long(seed, context) for seed in range(2) for context in ("spawn", "forkserver")),
    ],
)
def test_workers_share_a_cache_that_nobody_can_change(seed, context):
    rng, fits = random.Random(seed), seed % 2
    dataset, expected = Counted(seed, seed % 3 > 0, 16), [Shaped(seed, seed % 3 > 0)[i] for i in range(16)]
    cached = Cached(dataset, megabytes=200 if fits else len(pickle.dumps(expected)) >> 21 or 1)
    loader = DataLoader(cached, None, num_workers=2, multiprocessing_context=context, collate_fn=tuple)
    assert same(list(loader), expected)
    for index in rng.sample(range(16), 16):
        sample = cached[index]
        assert same(sample, expected[index])
        sample[0].zero_()
    assert same(list(loader), expected)
    assert 16 <= dataset.reads.value < (24 if fits else 48)


@linux_only
@pytest.mark.parametrize("holding_the_lock", [False, True])
def test_a_worker_that_dies_in_mid_write_leaves_no_half_sample(holding_the_lock, monkeypatch):
    class Dying(printed.io.BytesIO):
        def getbuffer(self):  # its room is taken by now
            if holding_the_lock:
                cached._used.acquire()
            os.kill(os.getpid(), signal.SIGKILL)

    cached = Cached(Shaped(1, length=4), megabytes=50)
    cached[0]
    if not (child := os.fork()):
        torch.set_num_threads(1)  # as in a worker: the parent's thread pool would hang
        monkeypatch.setattr(printed.io, "BytesIO", Dying)
        cached[1]
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert all(same(cached[i], Shaped(1)[i]) for i in [*range(4)] * 2)


def test_a_cached_read_still_gets_the_transform_of_the_moment():
    dataset = Labelled()
    dataset.transform = lambda image: image + torch.rand(())
    cached = CachedReads(Subset(dataset, [5, 6]), megabytes=1)
    assert cached[0][0] != cached[0][0]
    dataset.transform = torch.neg
    assert same(cached[0], (torch.tensor(-5.0), torch.tensor(1)))


@linux_only
@pytest.mark.parametrize("context", ["spawn", long("forkserver")])
def test_stacked_wrappers_hold_once_pasted(context, tmp_path):
    names = "sample-cache", "threads-4", "parallel-start", "reused-buffers", "kept-memory"
    workload = workload_with(samples=48, cache_bytes=1 << 30, traits=Traits(cached_bytes=1 << 20))
    body = """\
from shaped import Shaped, same
loader = torch.utils.data.DataLoader(wrap_dataset(Shaped(3)), 4, **loader_kwargs)
print(same([*loader, *loader], 2 * [*torch.utils.data.DataLoader(Shaped(3), 4)]))
print(bool(loader.dataset._starts.ge(0).any()))"""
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


def guarded(dataset, *remedies):
    traits = Traits(cached_bytes=1 << 10, parts=tuple(parts_of(dataset)))
    workload = workload_with(samples=16, cache_bytes=1 << 20, traits=traits)
    exec(snippet := snippet_for(Settings(remedies=remedies), workload), names := {})
    assert max(map(len, snippet.splitlines())) <= WIDTH
    return names["wrap_dataset"]


def with_transform(transform):
    dataset = Labelled()
    dataset.transform = transform
    return dataset


def größe(x):
    return x


@pytest.mark.parametrize("remedy", ["sample-cache", "threads-4", "batched-indexing"])
@pytest.mark.parametrize(
    ("other", "name"),
    [
        (with_transform(torch.rand_like), "rand_like"),
        (with_transform(lambda x: x + random.random()), "random"),
        (with_transform(functools.partial(torch.dropout, p=0.5, train=True)), "dropout"),
        (Subset(with_transform(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout())), [1]), "Dropout"),
        (with_transform({"image": [torch.nn.Dropout().forward]}), "Dropout"),
        (Shaped(1), "Shaped"),
    ],
)
def test_a_dataset_that_the_checks_did_not_see_is_left_unwrapped(remedy, other, name):
    wrap = guarded(with_transform(torch.nn.Sequential(torch.nn.ReLU())), remedy)
    with pytest.warns(UserWarning, match=f"did not see .*{name}"):
        assert wrap(other) is other


@pytest.mark.filterwarnings("error")
def test_the_checked_dataset_is_wrapped_when_built_anew_or_split():
    def built():
        layers = (getattr(torch.nn, name)() for name in dir(torch.nn) if name.endswith("LU"))
        return with_transform([größe, *layers, lambda x: x.neg()])

    wrap = guarded(built(), "sample-cache")
    assert {type(wrap(d)).__name__ for d in (built(), Subset(built(), [1]), Labelled())} == {"Cached"}


def test_only_names_reach_the_guard_from_a_result():
    workload = workload_with(traits=Traits(parts=("Rows", 'x"; import os; "', "a\nb")))
    assert '    checked = "Rows"\n' in snippet_for(Settings(remedies=("threads-4",)), workload)
