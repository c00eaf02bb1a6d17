"""The imitated devices keep the rules that other tests rely on."""

import copy
import weakref

import pytest
import torch
from helpers import linux_only
from imitated_devices import imitated
from torch.utils.data import DataLoader


def weights_after_training(device):
    """Trains a small model for three steps on the device, and returns its first layer's weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(device)
    for inputs in torch.rand(3, 4, 3):
        inputs = inputs.to(device, non_blocking=True)
        model(inputs).pow(3).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
    weight = copy.deepcopy(model)[0].weight
    assert weight.device.type == device
    return weight.tolist()


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_model_learns_what_it_learns_on_the_cpu(kind):
    expected = weights_after_training("cpu")
    with imitated(kind):
        assert weights_after_training(kind) == expected


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_tensor_must_be_moved_before_it_is_mixed_or_given_to_numpy(kind):
    with imitated(kind):
        moved = torch.ones(2, device=kind)
        with pytest.raises(RuntimeError, match="same device"):
            moved + torch.ones(2)
        with pytest.raises(TypeError, match="to numpy"):
            moved.numpy()
        assert moved.cpu().numpy().tolist() == [1, 1]


def test_mps_refuses_what_it_cannot_hold():
    with imitated("mps"):
        with pytest.raises(TypeError, match="float64"):
            torch.ones(1).double().to("mps")
        with pytest.raises(TypeError, match="float64"):
            torch.ones(1).to("mps").double()
        with pytest.raises(TypeError, match="ComplexDouble"):
            torch.ones(1, dtype=torch.complex128).to("mps")
        with pytest.raises(NotImplementedError, match="SparseMPS"):
            torch.ones(1).to_sparse().to("mps")


@pytest.mark.parametrize(("kind", "expected"), [("mps", 2), ("cuda", 1)])
def test_only_mps_reads_pageable_memory_late(kind, expected):
    with imitated(kind):
        host = torch.ones(1)
        moved = host.to(kind, non_blocking=True)
        host.fill_(2)
        assert moved.item() == expected


@linux_only
def test_mps_reads_shared_pages_whose_tensor_is_gone():
    with imitated("mps", DEVICE_FREED_HEAP="garbage"):
        shared = torch.ones(1).share_memory_()
        reference = weakref.ref(shared)
        from_shared = shared.to("mps", non_blocking=True)
        del shared
        from_the_heap = torch.ones(1).to("mps", non_blocking=True)
        assert reference() is None
        assert from_shared.item() == 1
        assert from_the_heap.item() != 1


def test_cuda_makes_a_context_where_it_waits():
    with imitated("cuda", DEVICE_FULL=0) as cuda:
        torch.cuda.synchronize(3)
        assert cuda.events == ["context cuda:3", "synchronize cuda:3"]
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.cuda.synchronize()


@pytest.mark.filterwarnings("ignore:.*not supported on MPS")
@pytest.mark.parametrize(("kind", "is_pinned"), [("mps", False), ("cuda", True)])
def test_only_cuda_pins(kind, is_pinned):
    with imitated(kind):
        (batch,) = DataLoader([1], pin_memory=True)
        assert batch.is_pinned() == is_pinned
