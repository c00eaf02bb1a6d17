"""Each remedy's snippet gives a real DataLoader the very data of a plain one.

Run this file on each new version of torch or Python.
"""

import importlib.util
import multiprocessing
import random
import threading

import numpy as np
import pytest
import torch
from caches import entries_of, exactly, write_photos
from helpers import linux_only, run_pasted
from pasted_modules import loader_with, pasted_module, snippet_of
from PIL import Image
from remedy_examples import KINDS, suiting
from torch.utils.data import DataLoader, Dataset, TensorDataset

from loadertune.answer.snippet import snippet_for
from loadertune.remedies import REMEDIES
from loadertune.remedies.decoder_cache.decoders import DECODERS
from loadertune.results import Settings, Traits

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork", "error:.*usual way")]

PILLOW = [name for name in DECODERS if name.startswith("Pillow")]
NEVER_FORKED = ("preload", "parallel-start")


def to_floats(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Photos(Dataset):
    """A dataset of photos, whose batches have one large tensor and small ones of the usual types."""

    def __init__(self, paths):
        self.paths = paths
        self.transform = to_floats
        if importlib.util.find_spec("torchvision"):
            from torchvision import transforms

            self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return {"image": image, "label": index, "weight": index / 3, "box": np.arange(4) + index, "name": "a"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return Photos(write_photos(tmp_path_factory.mktemp("photos")))


@pytest.mark.parametrize("remedy", [r for r in KINDS if r.name not in NEVER_FORKED], ids=lambda r: r.name)
def test_two_epochs_with_a_remedy_equal_those_of_a_plain_loader(remedy, photos, tmp_path, monkeypatch):
    dataset = photos
    if remedy.name == "batched-indexing":
        dataset = TensorDataset(torch.rand(8, 3), torch.arange(8))
    traits = Traits(decoders=PILLOW, table_saving=1e-4, cached_bytes=1 << 17)
    snippet = snippet_of(remedy, samples=len(dataset), traits=traits, torch_generators=True)
    loader = loader_with(pasted_module(snippet, tmp_path, monkeypatch), dataset)
    assert exactly([*loader, *loader]) == exactly(2 * [*DataLoader(dataset, 4)])
    if remedy.name == "sample-cache":
        assert entries_of(loader.dataset) > 0


@pytest.mark.long
@pytest.mark.parametrize(("context", "start"), [("spawn", "private-descriptors"), ("forkserver", "preload")])
def test_many_remedies_together_keep_the_data_in_workers_that_are_not_forked(context, start, tmp_path):
    names = start, "by-value", "reused-buffers", "reseed", "sample-cache", "threads-2", "parallel-start"
    _, workload = suiting(REMEDIES["sample-cache"], samples=8, traits=Traits(cached_bytes=1 << 20))
    body = """\
from shaped import Shaped, same
loader = torch.utils.data.DataLoader(wrap_dataset(Shaped(2, length=8)), 4, **loader_kwargs)
batches = [*loader, *loader]
print(same(batches, 2 * [*torch.utils.data.DataLoader(Shaped(2, length=8), 4)]))
print(batches[0][0].is_shared(), type(loader.dataset).__name__)"""
    snippet = snippet_for(Settings(1, context, True, remedies=names), workload)
    assert run_pasted(snippet, body, tmp_path).split() == ["True", "False", "SentAtOnce"]


@pytest.fixture
def by_value(tmp_path, monkeypatch):
    """Returns the names that the by-value remedy's snippet defines."""
    return pasted_module(snippet_of(REMEDIES["by-value"]), tmp_path, monkeypatch)


def fragments(count):
    """Returns samples that each hold eight small tensors, which together are far larger than a pipe."""
    return [[torch.full((8000,), float(8 * index + part)) for part in range(8)] for index in range(count)]


def test_by_value_fills_block_after_block_without_overwriting_one(by_value):
    batches = list(loader_with(by_value, fragments(24), 1))
    assert exactly(batches) == exactly(list(DataLoader(fragments(24), 1)))
    assert not any(tensor.is_shared() for batch in batches for tensor in batch)


def test_by_value_keeps_the_bytes_out_of_the_pipe(by_value):
    def message_bytes(samples):
        message = multiprocessing.reduction.ForkingPickler.dumps(samples)
        return len(message)

    (size,) = loader_with(by_value, fragments(1), 1, collate_fn=message_bytes)
    assert size < 4096


def test_by_value_leaves_a_tensor_that_was_shared_on_purpose_shared(by_value):
    counter = torch.zeros(1).share_memory_()
    (received,) = loader_with(by_value, [counter], None)
    received += 1
    assert counter.item() == 1


@pytest.mark.long
def test_by_value_leaks_no_thread_when_a_pinning_loader_stops_early(by_value, monkeypatch):
    stand_in = {"is_available": lambda: True, "current_device_index": lambda: 0, "set_device_index": id}
    for name, function in stand_in.items():
        monkeypatch.setattr(pytest.importorskip("torch.accelerator"), name, function)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    before = set(threading.enumerate())
    loader = loader_with(by_value, fragments(24), 1, pin_memory=True)
    for _ in range(20):
        next(iter(loader))
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("method", [None, "thread"])
def test_outside_a_worker_process_only_the_users_own_function_runs(method, tmp_path, monkeypatch):
    (tmp_path / "own_init.py").write_text("calls = []\ndef init(worker_id):\n    calls.append(worker_id)\n")
    settings = Settings(2, "fork", remedies=("by-value", "reseed", "reused-buffers"))
    _, workload = suiting(REMEDIES["reused-buffers"], has_worker_init=True, worker_init="own_init:init")
    names = pasted_module(snippet_for(settings, workload), tmp_path, monkeypatch)
    if method:
        worker = type("WorkerInfo", (), {"id": 1, "worker_method": method})
        monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: worker)
    state = random.getstate()
    allocate = torch.UntypedStorage._new_shared
    names["init_worker"](1)
    assert random.getstate() == state
    assert torch.UntypedStorage._new_shared == allocate
    assert importlib.import_module("own_init").calls.pop() == 1
