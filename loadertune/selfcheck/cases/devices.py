"""Chooses the device that the cases train on."""

import torch


def training_device() -> torch.device:
    """Returns the last GPU, which on a server is not the current one, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.device_count() - 1)
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")
