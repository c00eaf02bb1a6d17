"""A dataset whose module takes six more seconds to import, as a full training stack does."""

import time

import torch

time.sleep(6)


class Catalogue(torch.utils.data.Dataset):
    """A dataset whose pickle is larger than a pipe holds, so spawned workers start one after another."""

    def __init__(self, n=50_000):
        self.paths = [f"train/class{i % 1000:04d}/photo{i:08d}.jpg" for i in range(n)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        time.sleep(0.008)
        return torch.full((256,), float(i))
