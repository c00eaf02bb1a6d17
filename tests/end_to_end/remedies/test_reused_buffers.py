"""The printed pool of buffers, in real workers."""

import gc
import os
import random

import psutil
import pytest
import torch
from helpers import linux_only, long
from shaped import Shaped, same, with_views
from torch.utils.data import DataLoader

from loadertune.remedies.reused_buffers import printed

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork")]


def tiny_pool(worker_id):
    """Serves as a worker_init_fn that installs a pool too small for most batches."""
    printed.BufferPool(megabytes=2).install()


def loader_of(dataset, init=printed.init_worker, context="fork", **more):
    return DataLoader(dataset, 4, num_workers=2, worker_init_fn=init, multiprocessing_context=context, **more)


def shared_mappings():
    """Returns the sizes of the large blocks of torch's shared memory that this process has mapped."""
    gc.collect()
    maps = psutil.Process().memory_maps(grouped=False)
    return [m.size for m in maps if "torch_" in m.path and "/dev/shm" in m.path and m.size > 1 << 17]


# These are ways in which a training loop might hold on to a batch. The first keeps nothing.
KEEPS = [
    lambda batch: None,
    lambda batch: batch,
    lambda batch: batch[0][1, 2:],
    lambda batch: batch[0].view(torch.uint8).numpy()[1:],
    lambda batch: batch[0].detach().t() if batch[0].ndim == 2 else batch[0].transpose(0, 2),
]


@pytest.mark.parametrize(
    ("seed", "context"),
    [
        *((seed, "fork") for seed in range(6)),
        *(long(seed, "fork") for seed in range(6, 40)),
        *(long(seed, context) for seed in range(3) for context in ("spawn", "forkserver")),
    ],
)
def test_whatever_is_kept_is_never_overwritten(seed, context):
    rng = random.Random(seed)
    dataset = Shaped(seed, varies=seed % 3 > 0)
    collate_fn = with_views if seed % 2 else None
    expected = list(DataLoader(dataset, 4, collate_fn=collate_fn))
    kept = []
    init = rng.choice([printed.init_worker, printed.init_worker, tiny_pool])
    loader = loader_of(dataset, init, context, collate_fn=collate_fn, persistent_workers=rng.random() < 0.7)
    for last in (rng.randrange(8), 99, 99):  # The first epoch ends early.
        for number, batch in enumerate(loader):
            assert same(batch, expected[number])
            keep = rng.choice([KEEPS[0]] * 6 + KEEPS)
            kept.append((keep(batch), keep(expected[number])))
            if number == last:
                break
    del loader
    assert all(same(*pair) for pair in kept)


@pytest.mark.parametrize("collate_fn", [None, with_views])
def test_a_few_buffers_serve_a_whole_run_and_go_with_the_workers(collate_fn):
    before = shared_mappings()
    loader = loader_of(Shaped(2, length=200), collate_fn=collate_fn, persistent_workers=True)
    assert not any(batch[0].is_shared() for batch in loader)  # One of torch's own would be.
    assert 0 < len(shared_mappings()) - len(before) <= 2 * 16
    del loader
    assert shared_mappings() == before


def test_a_full_pool_falls_back_to_torchs_way():
    batches = list(loader_of([torch.full((1 << 15,), float(i)) for i in range(64)], tiny_pool))
    assert [batch.is_shared() for batch in batches] == [False] * 6 + [True] * 10
    assert torch.cat(batches)[:, -1].tolist() == list(range(64))


def test_a_killed_worker_raises_and_its_batches_stay_whole():
    kept = []
    with pytest.raises((RuntimeError, OSError, EOFError)):
        kept.extend(loader_of(Shaped(1, dies_at=40)))
    assert len(kept) > 4
    assert all(map(same, kept, DataLoader(Shaped(1), 4)))


def test_a_forked_child_that_drops_a_batch_does_not_give_it_back():
    batches = iter(loader_of([torch.full((1 << 15,), float(i)) for i in range(160)]))
    first = next(batches)
    child = os.fork()
    if child == 0:
        del first
        os._exit(0)
    os.waitpid(child, 0)
    assert sum(1 for _ in batches) == 39
    assert first[:, 0].tolist() == [0, 1, 2, 3]


def test_a_batch_that_a_forked_child_holds_is_never_overwritten():
    batches = iter(loader_of([torch.full((1 << 15,), float(i)) for i in range(160)]))
    first = next(batches)
    wait, go_on = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(wait, 1)
        os._exit(first.numpy()[:, 0].tolist() != [0, 1, 2, 3])
    del first
    from_the_pool = [not batch.is_shared() for batch in batches]
    os.write(go_on, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all(from_the_pool)


def test_forks_do_not_use_the_pool_up():
    for batch in loader_of([torch.full((1 << 15,), float(i)) for i in range(160)]):
        printed.count_fork()
        assert not batch.is_shared()  # One of torch's own would be.


def test_batches_pass_through_the_pin_thread(monkeypatch):
    stand_in = {"is_available": lambda: True, "current_device_index": lambda: 0, "set_device_index": id}
    for name, function in stand_in.items():
        monkeypatch.setattr(pytest.importorskip("torch.accelerator"), name, function)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    batches = iter(loader_of(Shaped(0, varies=True), pin_memory=True))
    assert batches._pin_memory_thread.is_alive()
    assert same(list(batches), list(DataLoader(Shaped(0, varies=True), 4)))
