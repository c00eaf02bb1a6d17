"""An ordinary training script, with PyTorch's default loader settings.

loadertune run examples/unchanged.py
"""

import argparse
import time

import torch
from photos import Photos
from torch import nn


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    dataset = Photos()
    loader = torch.utils.data.DataLoader(dataset, options.batch_size, shuffle=True, num_workers=0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(dataset.labels)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    began = time.perf_counter()
    for _ in range(options.epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.2f} after {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
