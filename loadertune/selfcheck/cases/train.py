"""A training script that is slowed by its loader.

It prints its worker count, and whether its data was right.
"""

import sqlite3

import torch
from torch.utils.data import DataLoader

from .devices import training_device
from .samples import Mixed

EPOCHS = 6
SAMPLES = 1024


def log_the_start() -> None:
    """Adds a row to an existing SQLite log, to test whether tuning protects the user's files.

    SQLite writes from native code, so only the operating system can keep this write from the real file.
    """
    connection = sqlite3.connect("log.sqlite")
    try:
        connection.execute("CREATE TABLE IF NOT EXISTS starts (number)")
        connection.execute("INSERT INTO starts VALUES (1)")
        connection.commit()
    except sqlite3.OperationalError:
        pass  # Some platforms refuse the write, where others divert it.
    connection.close()


def train() -> None:
    """Trains a tiny model.

    Prints the worker count, and True if each sample came intact once in each epoch.
    """
    device = training_device()
    loader = DataLoader(Mixed(SAMPLES), batch_size=16, shuffle=True, num_workers=0)
    model = torch.nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    labels = []
    pixels = []
    for _epoch in range(EPOCHS):
        for batch in loader:
            images = batch["image"].to(device, non_blocking=True)
            corners = images[:, 0, 0, :1]
            loss = model(corners).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            labels += batch["label"].tolist()
            pixels += corners.flatten().tolist()
    expected_labels = list(range(SAMPLES)) * EPOCHS
    saw_every_sample = sorted(labels) == sorted(expected_labels)
    images_match_labels = pixels == labels  # Every pixel of a sample holds the sample's index.
    print(loader.num_workers, saw_every_sample and images_match_labels)


if __name__ == "__main__":
    log_the_start()
    train()
