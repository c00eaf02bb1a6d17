"""The self-check copies this file to an empty folder, and tunes it as a user's."""

import random
import time
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Slow(Dataset[int]):
    def __init__(self, length: int = 256, seconds: float = 0.004) -> None:
        self.length, self.seconds = length, seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds)
        return index


def five_integers() -> DataLoader[int]:
    return DataLoader(Slow(5, 0.0), batch_size=1, num_workers=3)


class Unsplit(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return map(Slow().__getitem__, range(256))


class OwnGenerator(Slow):
    def __init__(self) -> None:
        super().__init__()
        self.generator = random.Random(0)

    def __getitem__(self, index: int) -> int:
        return super().__getitem__(index) + self.generator.randrange(1 << 30)


def train() -> None:
    loader = DataLoader(Slow(1024), batch_size=16, shuffle=True, num_workers=0)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    seen = []
    for _epoch in range(6):
        for batch in loader:
            torch.autograd.backward((weight * batch).sum())
            optimizer.step()
            seen += batch.tolist()
    print(loader.num_workers, sorted(seen) == sorted([*range(1024)] * 6))


if __name__ == "__main__":
    train()
