"""Trains on whichever device there is, or on the one that its argument names."""

import sys

import torch
from mixed_batches import Mixed
from torch.utils.data import DataLoader


def best_device():
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


def main():
    device = best_device()
    if sys.argv[1:]:
        device = torch.device(sys.argv[1])
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(Mixed(64), batch_size=4, num_workers=0)
    for _ in range(2):
        for batch in loader:
            images = batch["image"].to(device, non_blocking=True)
            labels = batch["label"].to(device, non_blocking=True)
            weights = batch["weight"].float().to(device)
            losses = torch.nn.functional.cross_entropy(model(images.mean((2, 3))), labels, reduction="none")
            loss = (losses * weights).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    print(f"{loss.device.type} {loss.item():.4f}")


if __name__ == "__main__":
    main()
