"""Chooses the device that the cases train on."""

import torch


def training_device() -> torch.device:
    """Returns a GPU if there is one, or else the CPU.

    Of several CUDA devices it takes the last, so that the cases train on one that is not the current device.
    """
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.device_count() - 1)
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")
