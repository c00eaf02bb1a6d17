"""The printed wrappers and their guard, without workers."""

import functools
import random
import types

import pytest
import torch
from caches import new_store
from helpers import workload_with
from shaped import Shaped, same
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from loadertune.answer.set_up import WIDTH
from loadertune.answer.snippet import snippet_for
from loadertune.remedies.batched_indexing.printed import IndexedInBatches
from loadertune.remedies.parallel_start.printed import SentAtOnce
from loadertune.remedies.printed_guard import parts_of
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_heads import CachedHead
from loadertune.remedies.threads.printed import Threaded
from loadertune.results import Settings, Traits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Labelled(TensorDataset):
    """A dataset with attributes and a method of its own, which a wrapper must pass through."""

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
    "wrap", [IndexedInBatches, SentAtOnce, lambda d: Threaded(d, 4), lambda d: Cached(d, new_store())]
)
def test_a_wrapped_dataset_keeps_its_attributes_and_its_sampler(wrap):
    dataset = Labelled()
    wrapped = wrap(dataset)
    wrapped.transform = torch.neg
    assert wrapped.classes == ("cat", "dog")
    assert wrapped.count(1) == 8
    assert len(wrapped) == 16
    assert dataset.transform == torch.neg
    assert wrap(Subset(dataset, [3])).dataset is dataset
    loaders = (
        DataLoader(some, 5, sampler=WeightedRandomSampler([1] * 16, 32, generator=torch.Generator()))
        for some in (wrapped, dataset)
    )
    assert same(*map(list, loaders))


def test_a_cached_read_still_gets_the_transform_of_the_moment():
    dataset = Labelled()
    dataset.transform = lambda image: image + torch.rand(())
    cached = CachedHead(Subset(dataset, [5, 6]), new_store())
    assert cached[0][0] != cached[0][0]
    dataset.transform = torch.neg
    assert same(cached[0], (torch.tensor(-5.0), torch.tensor(1)))


def guarded(dataset, *remedies):
    """Returns the printed `wrap_dataset` for these remedies, with a guard made from this dataset's parts."""
    traits = Traits(cached_bytes=1 << 10, parts=tuple(parts_of(dataset)))
    workload = workload_with(samples=16, cache_bytes=1 << 20, traits=traits)
    snippet = snippet_for(Settings(remedies=remedies), workload)
    names = {}
    exec(snippet, names)
    assert max(map(len, snippet.splitlines())) <= WIDTH
    return names["wrap_dataset"]


def with_transform(transform):
    dataset = Labelled()
    dataset.transform = transform
    return dataset


def größe(x):
    """Serves as a transform whose name is not ASCII."""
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
        (with_transform([torch.nn.ReLU()] * 30_000 + [torch.nn.Dropout()]), "Dropout"),
        (with_transform({**dict.fromkeys(range(500)), "last": torch.rand_like}), "rand_like"),
        (with_transform(types.SimpleNamespace(train={torch.nn.Dropout()})), "Dropout"),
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
