"""The private names of torch that we depend on still work with real workers."""

import pytest
from helpers import linux_only
from torch.utils.data import DataLoader

from loadertune.trial import internals
from loadertune.trial.loaders import LoaderFactory


class Custom(DataLoader):
    """A DataLoader subclass with its own constructor, which hides torch's iterator inside a generator."""

    def __init__(self, dataset, extra):
        super().__init__(dataset, batch_size=2)
        self.extra = extra

    def __iter__(self):
        inner = super().__iter__()
        for batch in inner:
            yield self.extra, batch.tolist()


@linux_only
@pytest.mark.parametrize("end", [internals.shut_down, internals.kill_workers])
@pytest.mark.usefixtures("quick_starts")
def test_a_subclass_is_reconfigured_and_ended(end):
    original = Custom(range(8), extra="kept")
    keywords = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    factory = LoaderFactory(original, lambda: {"loader_kwargs": keywords})
    loader = factory.real(lambda: iter([[5, 6]]))
    batches = iter(loader)
    assert next(batches) == ("kept", [5, 6])
    iterator = internals.live_iterator(loader, batches)
    assert len(internals.worker_pids(iterator)) == 2
    assert internals.drained(iterator)
    end(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)
    assert original.num_workers == 0
    assert len(list(original)) == 4
