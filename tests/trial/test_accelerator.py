"""Choosing a device, and finding the tensors to copy to it."""

from types import SimpleNamespace

import pytest
import torch

from loadertune.errors import LoadertuneError
from loadertune.options import parse_options
from loadertune.trial.timing.accelerator import find_accelerator
from loadertune.trial.timing.consumer import consume


def test_each_rank_takes_its_own_device_and_a_missing_one_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "meta", SimpleNamespace(device_count=lambda: 4), raising=False)
    assert [find_accelerator("meta", rank).device.index for rank in (1, 6)] == [1, 2]
    with pytest.raises(LoadertuneError, match="meta:0 to meta:3"):
        find_accelerator("meta:4")
    with pytest.raises(LoadertuneError, match="no tpu device"):
        find_accelerator("tpu")
    with pytest.raises(LoadertuneError, match="such as cuda"):
        parse_options("a:b", device="0")


def test_mps_gets_batches_but_no_pinning(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1, raising=False)
    assert (find_accelerator("mps").device.type, find_accelerator("mps").can_pin) == ("mps", False)


def test_tensors_are_found_wherever_a_batch_holds_them_and_columns_are_not_walked():
    class Column(list):
        def __iter__(self):
            raise AssertionError

    batch = SimpleNamespace(
        parts={"a": [torch.ones(1)] * 100, "b": (torch.ones(2), "text")}, ids=[Column(range(512))] * 64
    )
    batch.kind = type("Kind", (), {"__slots__": (), "table": torch.ones(3)})
    batch.lenient = type("Lenient", (), {"__getattr__": lambda *_: None})()
    copied = []
    consume(batch, SimpleNamespace(copy=copied.extend))
    assert len(copied) == 101
