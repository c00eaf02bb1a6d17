"""These tests fail when torch or multiprocessing moves a private name that we depend on."""

from torch.utils.data import DataLoader, get_worker_info

from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals
from loadertune.trial.reading import fake_workers


def test_faking_changes_what_get_worker_info_says():
    fake_workers.pose_as(FakeWorker.one_of(10), "dataset")
    info = get_worker_info()
    fake_workers.stop_posing()
    assert info.id == 8
    assert info.num_workers == 10
    assert info.dataset == "dataset"
    assert get_worker_info() is None


def test_iterators_are_hooked_and_unhooked():
    started_loaders = []

    def note_start(iterator, loader):
        started_loaders.append(loader)

    def negate_batch(iterator, fetch):
        return -fetch()

    undo = internals.hook_iterators(note_start, negate_batch)
    loader = DataLoader([1, 2], batch_size=None)
    try:
        assert list(loader) == [-1, -2]
    finally:
        undo()
    assert list(loader) == [1, 2]
    assert started_loaders == [loader]


def test_a_copy_takes_another_sampler():
    original = DataLoader(range(8), batch_size=2)
    copied = internals.with_sampler(original, [7, 5, 3])
    assert [batch.tolist() for batch in copied] == [[7, 5], [3]]
    assert len(original) == 4
