"""Fails when torch or multiprocessing moves a private name that we lean on."""

import pytest
from helpers import linux_only
from torch.utils.data import DataLoader, get_worker_info

from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading import fake_workers


class Custom(DataLoader):
    def __init__(self, dataset, extra):
        super().__init__(dataset, batch_size=2)
        self.extra = extra

    def __iter__(self):
        inner = super().__iter__()
        for batch in inner:
            yield self.extra, batch.tolist()


@linux_only
@pytest.mark.parametrize("end", [internals.shut_down, internals.abandon])
def test_a_subclass_is_reconfigured_and_ended(end):
    original = Custom(range(8), extra="kept")
    keywords = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    loader = LoaderFactory(original, lambda: {"loader_kwargs": keywords}).real(lambda: iter([[5, 6]]))
    batches = iter(loader)
    assert next(batches) == ("kept", [5, 6])
    iterator = internals.live_iterator(loader, batches)
    assert len(internals.worker_pids(iterator)) == 2
    assert internals.drained(iterator)
    end(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)
    assert (original.num_workers, len(list(original))) == (0, 4)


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
