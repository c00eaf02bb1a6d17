"""After a change, workers give the same values through the printed cache as they do without it."""

import pytest
from caches import new_store
from changing import CHANGES, LENGTH, Changing, Scale, remembered
from helpers import linux_only, long
from shaped import same
from torch.utils.data import DataLoader

from loadertune.remedies.sample_cache.printed import Cached, Keys

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.fixture(autouse=True)
def keys_are_always_made(monkeypatch):
    """Makes the cache hash every batch. On a slow machine it would skip some, and read more samples."""
    monkeypatch.setattr(Keys, "is_worth_it", lambda self, samples: True)


def loader_of(dataset, context, persistent):
    return DataLoader(
        dataset, 2, num_workers=1, multiprocessing_context=context, persistent_workers=persistent
    )


def built(folder, context):
    """Returns a dataset that tests can change, which suits this start method and has been read once."""
    remembered.cache_clear()
    dataset = Changing(folder)
    if context != "fork":
        del dataset.transform.steps[1]  # A closure cannot be pickled.
    dataset[0]
    return dataset


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("context", "change"),
    [
        *(("fork", change) for change in ("deep-argument", "record", "file-rewritten")),
        *(long("fork", change) for change in ("appended", "global", "label", "array", "file-removed")),
        *(long("spawn", change) for change in ("deep-argument", "tensor", "file-rewritten")),
    ],
)
def test_workers_give_what_plain_ones_do(context, change, persistent, tmp_path, monkeypatch):
    dataset = built(tmp_path, context)
    plain = loader_of(dataset, context, persistent)
    cached = loader_of(Cached(dataset, new_store()), context, persistent)
    assert same(list(cached), list(plain))
    dataset.count_reads()
    list(cached)
    # A spawned worker's first batch fills the dataset's own memo, and is not kept.
    most_reads = 0 if context == "fork" else 2
    assert dataset.count_reads() <= most_reads

    CHANGES[change](dataset, monkeypatch)
    assert same(list(cached), list(plain))


def test_two_loaders_that_share_a_cache_each_get_their_own_state(tmp_path):
    dataset = built(tmp_path, "fork")
    dataset.transform = Scale(1)
    wrapped = Cached(dataset, new_store())
    earlier = loader_of(wrapped, "fork", persistent=True)
    list(earlier)
    wrapped.transform.by = 2
    later = loader_of(wrapped, "fork", persistent=False)
    for _ in range(2):
        pairs = [(one[0][0].item(), other[0][0].item()) for one, other in zip(earlier, later, strict=True)]
        assert pairs == [(1, 2)] * (LENGTH // 2)
