"""Fails when torch or multiprocessing moves a private name that we lean on."""

import re

import pytest
from helpers import ROOT, linux_only
from torch.utils.data import DataLoader, get_worker_info

from loadertune.host import internals, order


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
def test_a_subclass_is_reconfigured_tapped_and_ended(end):
    original = Custom(range(8), extra="kept")
    loader = internals.reconfigured(
        original, {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    )
    internals.set_index_sampler(loader, order.Tap(internals.index_sampler(loader), lambda: iter([[5, 6]])))
    batches = iter(loader)
    assert next(batches) == ("kept", [5, 6])
    iterator = internals.live_iterator(loader, batches)
    assert len(internals.worker_pids(iterator)) == 2
    assert internals.drained(iterator)
    end(iterator)
    assert not any(worker.is_alive() for worker in iterator._workers)
    assert (original.num_workers, len(list(original))) == (0, 4)


def test_posing_changes_what_get_worker_info_says():
    internals.pose_as_one_of(10, "dataset")
    info = get_worker_info()
    internals.pose_as_one_of(None)
    assert (info.id, info.num_workers, info.dataset, get_worker_info()) == (8, 10, "dataset", None)


def imports_of(package):
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "loadertune" / package).glob("*.py"))
    return {
        name
        for text in sources
        for name in re.findall(r"^\s*(?:from|import) (?:loadertune\.)?(\w+)", text, re.M)
    }


@pytest.mark.parametrize(
    ("package", "may_use"),
    [
        ("model", set()),
        ("system", set()),
        ("host", {"system", "torch"}),
        ("runner", {"system", "host", "torch"}),  # the last two only in the script that it writes
        ("diagnose", set()),
        ("search", {"diagnose", "optuna"}),
        ("report", set()),
    ],
)
def test_imports_run_one_way(package, may_use):
    layers = {"system", "host", "runner", "diagnose", "search", "tuning", "report", "torch", "optuna"}
    assert (imports_of(package) & layers) - {package} <= may_use
