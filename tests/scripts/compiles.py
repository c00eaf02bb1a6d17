"""A training loop that waits for its data, with a model that is slow to compile.

The model compiles at the first step, again at the second for a new shape, and at the 60th for a new dtype.
"""

import time

import torch
from torch.utils.data import DataLoader, Dataset

LATE_STEP = 60


class Remote(Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(4)


def main():
    steps = 0

    def slow_backend(graph, example_inputs):
        """A backend for `torch.compile` that only takes a long time, and leaves the graph as it is."""
        time.sleep(25 if steps == LATE_STEP else 6)
        return graph.forward

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    loss_of = torch.compile(lambda batch: (weight * batch).sum(), backend=slow_backend)
    loader = DataLoader(Remote(), 4, shuffle=True)
    for _ in range(5):
        for batch in loader:
            steps += 1
            padded = batch.repeat(1, 1 + steps % 3)
            loss_of(padded.double() if steps == LATE_STEP else padded).backward()
            optimizer.step()
            time.sleep(0.01)


if __name__ == "__main__":
    main()
