"""An array counts as used by the samples if it shares memory with one that they read."""

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from loadertune.trial.changes.used_state import UsedState


class Labelled(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __getitem__(self, i):
        return self.labels[i]


@pytest.fixture(params=[np.zeros, torch.zeros])
def all_labels(request):
    """Gives a hundred labels, once as a NumPy array and once as a tensor."""
    return request.param(100)


def test_a_view_of_an_array_in_use_has_its_name(all_labels):
    used = UsedState(Labelled(all_labels), None)
    assert used.name_of(all_labels[10:20]) == "labels"


def test_an_array_has_the_name_of_its_view_in_use(all_labels):
    used = UsedState(Labelled(all_labels[:80]), None)
    assert used.name_of(all_labels) == "labels"


def test_another_part_of_the_same_array_is_not_in_use(all_labels):
    used = UsedState(Labelled(all_labels[:80]), None)
    assert used.name_of(all_labels[80:]) is None


def test_a_copy_is_not_in_use(all_labels):
    used = UsedState(Labelled(all_labels), None)
    assert used.name_of(all_labels + 0) is None
