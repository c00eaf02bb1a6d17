"""Fails when torch or multiprocessing moves a private name that we lean on."""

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
    heard = []
    undo = internals.hook_iterators(lambda _, loader: heard.append(loader), lambda _, fetch: -fetch())
    loader = DataLoader([1, 2], batch_size=None)
    try:
        assert list(loader) == [-1, -2]
    finally:
        undo()
    assert (list(loader), heard) == ([1, 2], [loader])


def test_a_copy_takes_another_sampler():
    original = DataLoader(range(8), batch_size=2)
    assert [batch.tolist() for batch in internals.with_sampler(original, [7, 5, 3])] == [[7, 5], [3]]
    assert len(original) == 4
