"""An ordinary torchvision training script on a folder of photos, which docs/tutorial.md makes fast.

python examples/image_folder.py FOLDER
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    transform = transforms.Compose(
        [
            transforms.Resize(144),
            transforms.RandomCrop(128),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )
    dataset = datasets.ImageFolder(options.folder, transform)
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(dataset.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    began = time.perf_counter()
    for _ in range(options.epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.2f} after {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
