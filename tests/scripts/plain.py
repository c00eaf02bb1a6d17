"""An ordinary script with argparse, which validates before each epoch and saves after each step.

It tells the test when it sets up, takes a step, and runs its `finally` block or its exit handler.
"""

import argparse
import atexit
import time

import torch
from telling import tell
from torch.utils.data import DataLoader


class Slow(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((4,), index / self.length)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--token")
    options = parser.parse_args()
    torch.multiprocessing.set_start_method("fork")  # The collate function below cannot be pickled.
    model = torch.nn.Linear(4, 1)
    scale = 0.5
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    validation = DataLoader(Slow(8), batch_size=8)
    training = DataLoader(
        Slow(256), 8, True, collate_fn=lambda rows: torch.stack(rows) * scale, num_workers=1
    )
    atexit.register(tell, "atexit")
    tell("set-up")
    try:
        for _ in range(options.epochs):
            with torch.no_grad():
                print(sum(model(batch).sum() for batch in validation))
            for batch in training:
                tell("step")
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                time.sleep(0.005)
                torch.save(model.state_dict(), "checkpoint.pt")
        print("trained")
    finally:
        tell("finally")


if __name__ == "__main__":
    main()
