"""The parts of `loadertune handoff` that need no process: the batch's check, the limits and the advice."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from recorded_handoff import RECORDED, read

from loadertune.handoff import copies, table
from loadertune.handoff.model import Backlog, Batch, Contender, DeviceCopies, Timing
from loadertune.handoff.payload import Payload, slices_of
from loadertune.handoff.session import most_in_flight
from loadertune.trial.timing.accelerator import Accelerator


def payload_of(folder, *sizes):
    """Returns a Payload with one tensor of random bytes for each size."""
    noise = np.random.default_rng(0)
    arrays = [noise.integers(0, 256, size, dtype=np.uint8) for size in sizes]
    path = folder / "batch"
    path.write_bytes(pickle.dumps((arrays, [])))
    return Payload(path)


@pytest.mark.parametrize("sizes", [(1,), (7, 8, 9), (1000, 4096)])
def test_the_consumer_notices_a_stale_or_damaged_batch(sizes, tmp_path):
    payload = payload_of(tmp_path, *sizes)
    batch = payload.make(7)
    slices = []
    for tensor in batch:
        slices += slices_of(tensor, 8)
    payload.check(slices, 7)
    with pytest.raises(RuntimeError, match="other data"):
        payload.check(batch, 8)
    batch[-1][sizes[-1] // 2] ^= 1
    with pytest.raises(RuntimeError, match="other data"):
        payload.check(batch, 7)


@pytest.mark.parametrize(
    ("rates", "rate", "words"),
    [
        ({"queue": 50, "ring": 500}, None, "ring.py does: it sustains 500 batches a second, 10× as many"),
        ({"queue": 50, "ring": 500}, 400, "enough for your 400"),
        ({"queue": 50, "ring": 500}, 900, "Nothing here sustains 900"),
        ({"queue": 50, "ring": 500}, 30, "a Queue with a maxsize is enough"),
        ({"queue": 50, "ring": 55, "file-system": 900}, None, "Use a Queue with a maxsize"),
        ({}, None, "no advice"),
    ],
)
def test_the_advice_follows_the_figures(rates, rate, words):
    timings = tuple(Timing(Contender(way), transfers=(0.1,), sustained=r) for way, r in rates.items())
    assert words in table.advice(replace(read(RECORDED), timings=timings, rate=rate))


def test_the_backlog_is_capped_by_whichever_resource_runs_out_first():
    machine = replace(read(RECORDED).machine, shared_memory_free=64 << 20, descriptor_limit=256)
    one_large_tensor = Batch("", (11 << 20,), 0)
    many_tiny_tensors = Batch("", (8,) * 100, 0)
    assert most_in_flight("queue", one_large_tensor, machine, 1 << 30) == (3, "shared memory (--shm-size)")
    assert most_in_flight("arrays", one_large_tensor, machine, 1 << 30) == (93, "--max-memory")
    assert most_in_flight("queue", many_tiny_tensors, machine, 1 << 30)[0] < 1
    assert most_in_flight("by-value", many_tiny_tensors, machine, 1 << 30)[0] > 100
    assert most_in_flight("by-value", Batch("", (4,) * 200, 0), machine, 5 << 20)[0] < 30


def test_a_backlog_that_had_no_room_to_grow_is_not_called_steady():
    timing = Timing(Contender("queue"), transfers=(0.1,), backlog=Backlog(6, 0, 0, capped=True))
    timings = timing, replace(timing, contender=Contender("queue", threads=2))
    assert "at the cap" in table.text_of(replace(read(RECORDED), timings=timings))


def test_each_kind_of_memory_is_copied_to_the_device(tmp_path, monkeypatch):
    class Device(Accelerator):
        def claim(self):
            events.append("claimed")

        def copy(self, batch):
            if batch[0] == "pinned":
                events.append("pinned")
            elif batch[0].is_shared():
                events.append("shared")
            else:
                events.append("pageable")

    events = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    assert isinstance(copies.device_copies(payload_of(tmp_path, 64), Device("cuda"), 0), DeviceCopies)
    assert list(dict.fromkeys(events)) == ["claimed", "pageable", "shared", "pinned"]
    shown = table.text_of(replace(read(RECORDED), device=DeviceCopies(0.002, 0.002, 0.001, 0.009, 0.003)))
    assert "from pinned memory        1.0 ms     10 GB" in shown
