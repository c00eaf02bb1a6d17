"""A training script that uses Accelerate, which wraps both of its loaders."""

import accelerate
import torch
from plain import Slow
from torch.utils.data import DataLoader

if __name__ == "__main__":
    rows = Slow(256)
    model = torch.nn.Linear(4, 1)
    accelerator = accelerate.Accelerator()
    training = DataLoader(rows, batch_size=8, shuffle=True, num_workers=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    evaluation = DataLoader(rows, batch_size=64)
    model, optimizer, training, evaluation = accelerator.prepare(model, optimizer, training, evaluation)
    for batch in training:
        accelerator.backward(model(batch).mean())
        optimizer.step()
    accelerator.save(model.state_dict(), "checkpoint.pt")
    print("trained")
