"""Datasets for the imitated devices."""

import io
import time
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate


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


class SlowMixed(Mixed):
    """Each sample waits, so that workers are worth their start."""

    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


class Span(NamedTuple):
    start: int
    seconds: float


class ForEveryRemedy(Mixed):
    """It adds rarer types, decodes a JPEG, and also takes a list of indices, as batched-indexing needs."""

    def __init__(self, length=32):
        super().__init__(length)
        file = io.BytesIO()
        Image.radial_gradient("L").save(file, "JPEG")
        self.jpeg = file.getvalue()

    def __getitem__(self, index):
        if isinstance(index, list):
            return default_collate([self[one] for one in index])
        photo = Image.open(io.BytesIO(self.jpeg)).convert("RGB")
        return {
            **super().__getitem__(index),
            "photo": torch.from_numpy(np.array(photo)),
            "depth": np.full(3, index, dtype=np.uint16),
            "spectrum": torch.full((3,), complex(index, 1), dtype=torch.complex128),
            "span": Span(index, index / 4),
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
