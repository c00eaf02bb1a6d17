"""Datasets for the imitated devices."""

import numpy as np
import torch
from torch.utils.data import Dataset


class Mixed(Dataset):
    """A dataset whose samples hold all the ordinary types, several of which become float64 in a batch."""

    def __init__(self, length=32):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {
            "image": torch.full((3, 128, 128), float(index)),
            "label": index % 2,
            "weight": index / 2,
            "box": np.full(4, index, dtype=np.float64),
            "is_hard": index % 3 == 0,
            "name": f"sample {index}",
            "more": {"corner": [index, index + 0.5], "score": torch.tensor(float(index))},
            "nothing": torch.empty(0),
        }


class OnTheGpu(Dataset):
    """A dataset that computes on the GPU, so each worker needs a CUDA context of its own."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.full((4,), float(index)).cuda().mul(2).cpu()


def collate_on_the_gpu(samples):
    """A collate function that uses the GPU, and returns the labels on the CPU."""
    return torch.tensor([sample["label"] for sample in samples], device="cuda").cpu()


class WithATableOnTheGpu(Mixed):
    """A dataset that holds a tensor on the GPU, which it does not use to read a sample."""

    def __init__(self):
        super().__init__()
        self.table = torch.ones(4, device="cuda")
