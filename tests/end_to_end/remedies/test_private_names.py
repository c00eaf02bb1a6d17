"""Printed code loads in the plain way, and says so once, when a private name that it uses has changed."""

import copy
import io
import multiprocessing
import os
import pickle
import sys
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from caches import exactly
from helpers import linux_only
from pasted_modules import loader_with, pasted_module, snippet_of
from remedy_examples import KINDS, suiting
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from loadertune.remedies import REMEDIES

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

ROWS = TensorDataset(torch.rand(8, 1 << 14), torch.arange(8))
PLAIN = exactly(list(DataLoader(ROWS, 4)))
# Printed code must not reach these calls on a platform that it is not meant for.
LINUX_CALLS = ("os.register_at_fork", "os.dup2", "os.set_inheritable", "os.sched_setaffinity", "ctypes.CDLL")


def stack_without_sharing(monkeypatch):
    """Imitates a torch whose default_collate no longer allocates through `_new_shared`."""
    collate = torch.utils.data._utils.collate
    monkeypatch.setitem(collate.default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.stack(batch))


def remove_new_shared(monkeypatch):
    """Imitates a torch that has no `_new_shared`."""
    stack_without_sharing(monkeypatch)
    monkeypatch.delattr(torch.storage._StorageBase, "_new_shared")


def give_new_shared_another_signature(monkeypatch):
    """Imitates a torch whose `_new_shared` takes one more argument."""

    def new_shared(self, size, device):
        untyped = self._untyped_storage._new_shared(size * self._element_size(), device, "new argument")
        return self._new_wrapped_storage(untyped)

    original = torch.UntypedStorage._new_shared
    changed = staticmethod(lambda size, device, another: original(size, device=device))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", changed)
    monkeypatch.setattr(torch.storage.TypedStorage, "_new_shared", new_shared)


def remove_the_pickler(monkeypatch):
    """Imitates a Python that has no ForkingPickler."""
    monkeypatch.delattr(multiprocessing.reduction, "ForkingPickler")


def patched_functions():
    """Returns the two functions of torch's that by-value and reused-buffers would replace."""
    reducers = ForkingPickler(io.BytesIO()).dispatch_table
    return getattr(torch.UntypedStorage, "_new_shared", None), reducers[torch.UntypedStorage]


@linux_only
@pytest.mark.parametrize("name", ["by-value", "reused-buffers"])
@pytest.mark.parametrize(
    "change",
    [stack_without_sharing, remove_new_shared, give_new_shared_another_signature, remove_the_pickler],
)
def test_a_worker_hands_over_in_the_plain_way(name, change, tmp_path, monkeypatch):
    names = pasted_module(snippet_of(REMEDIES[name]), tmp_path, monkeypatch)
    log = tmp_path / "warnings"

    def init_worker(worker_id):
        before = patched_functions()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names["init_worker"](worker_id)
        assert patched_functions() == before
        with log.open("a") as file:
            file.writelines(f"{warning.message}\n" for warning in caught)

    change(monkeypatch)
    assert exactly(list(loader_with(names, ROWS, worker_init_fn=init_worker))) == PLAIN
    (warning,) = log.read_text().splitlines()
    assert warning.endswith("Remove that speed-up's code, or tune again.")


@pytest.fixture
def batched(tmp_path, monkeypatch):
    """Returns the names that the batched-indexing remedy's snippet defines."""
    return pasted_module(snippet_of(REMEDIES["batched-indexing"]), tmp_path, monkeypatch)


def remove_the_module(monkeypatch):
    """Imitates a torch that has moved its private collate module."""
    monkeypatch.setitem(sys.modules, "torch.utils.data._utils.collate", None)


def stop_reading_the_map(monkeypatch):
    """Imitates a torch that ignores new entries in `default_collate_fn_map`."""
    collate = torch.utils.data._utils.collate
    original = collate.collate
    own_map = dict(collate.default_collate_fn_map)
    monkeypatch.setattr(collate, "collate", lambda batch, **_: original(batch, collate_fn_map=own_map))


def call_its_functions_another_way(monkeypatch):
    """Imitates a torch that calls the functions in `default_collate_fn_map` with other arguments."""
    collate = torch.utils.data._utils.collate
    original = collate.collate

    def changed(batch, collate_fn_map):
        if type(batch[0]).__name__ == "WholeBatch":
            return collate_fn_map[type(batch[0])](batch, "new argument")
        return original(batch, collate_fn_map=collate_fn_map)

    monkeypatch.setattr(collate, "collate", changed)


@pytest.mark.parametrize("change", [remove_the_module, stop_reading_the_map, call_its_functions_another_way])
def test_batched_indexing_reads_single_samples(change, batched, monkeypatch):
    change(monkeypatch)
    with pytest.warns(UserWarning, match="tune again") as caught:
        assert exactly(list(loader_with(batched, ROWS))) == PLAIN
    assert len(caught) == 1
    assert batched["WholeBatch"] not in torch.utils.data._utils.collate.default_collate_fn_map


def test_a_collate_fn_that_is_added_later_gets_single_samples(batched):
    def doubled(samples):
        return default_collate([2 * label for _, label in samples])

    with pytest.warns(UserWarning, match="needs the default collate_fn"):
        batches = list(loader_with(batched, ROWS, collate_fn=doubled))
    assert torch.cat(batches).tolist() == list(range(0, 16, 2))


def test_a_subset_of_the_wrapped_dataset_is_still_indexed_in_batches(batched):
    asked = []

    class Recorded(TensorDataset):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    list(DataLoader(Subset(batched["wrap_dataset"](Recorded(*ROWS.tensors)), [5, 2]), 2))
    assert asked == [[5, 2]]


@pytest.fixture
def forkserver(monkeypatch):
    """Returns multiprocessing's forkserver, with modules that other code has already asked it to preload."""
    server = pytest.importorskip("multiprocessing.forkserver")._forkserver
    monkeypatch.setattr(server, "_preload_modules", ["__main__", "json"])
    return server


@linux_only
def test_preload_keeps_what_others_have_asked_for(forkserver, tmp_path, monkeypatch):
    pasted_module(snippet_of(REMEDIES["preload"]), tmp_path, monkeypatch)
    assert forkserver._preload_modules == ["__main__", "json", "torch"]


@linux_only
@pytest.mark.parametrize("name", ["_forkserver", "_preload_modules"])
def test_preload_does_nothing(name, forkserver, tmp_path, monkeypatch):
    owner = forkserver if name == "_preload_modules" else multiprocessing.forkserver
    monkeypatch.delattr(owner, name)
    with pytest.warns(UserWarning, match="tune again"):
        pasted_module(snippet_of(REMEDIES["preload"]), tmp_path, monkeypatch)
    assert "torch" not in getattr(forkserver, "_preload_modules", [])


def test_parallel_start_sends_the_bare_dataset_if_it_cannot_tell_that_a_worker_starts(tmp_path, monkeypatch):
    names = pasted_module(snippet_of(REMEDIES["parallel-start"]), tmp_path, monkeypatch)
    monkeypatch.delattr(multiprocessing.context, "get_spawning_popen")
    with pytest.warns(UserWarning, match="tune again"):
        assert pickle.loads(pickle.dumps(names["wrap_dataset"]([1, 2]))) == [1, 2]


@pytest.mark.parametrize("name", ["threads-2", "batched-indexing", "parallel-start"])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_wrapped_dataset_gives_the_same_batches(name, copied, tmp_path, monkeypatch):
    names = pasted_module(snippet_of(REMEDIES[name]), tmp_path, monkeypatch)
    assert exactly(list(DataLoader(copied(names["wrap_dataset"](ROWS)), 4))) == PLAIN


def remedies_out_of_place():
    """Yields each remedy's name with each platform that does not get it. The caches have their own tests."""
    for remedy in KINDS:
        settings, _ = suiting(remedy)
        for platform in ("darwin", "win32"):
            if not remedy.flag and not remedy.is_safe(settings, platform):
                yield remedy.name, platform


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "platform"), list(remedies_out_of_place()))
def test_code_does_nothing_on_a_platform_that_does_not_get_it(name, platform, tmp_path, monkeypatch):
    snippet = snippet_of(REMEDIES[name])
    before = patched_functions()
    with monkeypatch.context() as patch:
        patch.setattr(torch.utils.data, "get_worker_info", lambda: type("WorkerInfo", (), {"id": 0}))
        patch.setattr(sys, "platform", platform)
        patch.setattr("platform.libc_ver", lambda: ("", ""))
        patch.setattr(os, "environ", dict(os.environ))
        for missing in LINUX_CALLS:
            patch.delattr(missing, raising=False)
        patch.setattr(multiprocessing, "set_forkserver_preload", None, raising=False)
        names = pasted_module(snippet, tmp_path, monkeypatch)
        names.get("init_worker", id)(0)
    assert patched_functions() == before
