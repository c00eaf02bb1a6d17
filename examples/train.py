"""A training script with loadertune's snippet pasted in.

python examples/train.py
"""

import time

import torch
from photos import Photos

# Use as DataLoader(..., **loader_kwargs), in place of your num_workers,
# multiprocessing_context and persistent_workers.
loader_kwargs = {
    "num_workers": 2,
    "multiprocessing_context": "fork",
    "persistent_workers": True,
}


def main(epochs=3):
    dataset = Photos()
    loader = torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, **loader_kwargs)
    model = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, len(dataset.labels))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        began = time.perf_counter()
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}, {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
