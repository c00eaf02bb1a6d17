"""Importing this makes torch's `meta` device an accelerator: asynchronous, with four indices, and finite.

Each event goes to the file that $DEVICE_LOG names. $DEVICE_ROOM is the largest tensor that it takes, and
$DEVICE_LOCK names a file that one process at a time may hold, as in CUDA's exclusive-process mode.
"""

import os
import time

import torch
from workloads import Frames, Tiny  # noqa: F401 (targets)

COPY_SECONDS = 0.02
_to, _empty = torch.Tensor.to, torch.empty


def log(event):
    with open(os.environ.get("DEVICE_LOG", os.devnull), "a") as file:
        print(event, file=file)


class Backend:
    queued, lock = 0, None

    def device_count(self):
        return 4

    def set_device(self, index):
        log(f"set {index}")

    def synchronize(self):
        time.sleep(COPY_SECONDS * self.queued)
        self.queued = 0

    def receive(self, tensor, device):
        if "DEVICE_LOCK" in os.environ and self.lock is None:
            import fcntl

            self.lock = open(os.environ["DEVICE_LOCK"], "w")
            try:
                fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
        if tensor.nbytes > float(os.environ.get("DEVICE_ROOM", "inf")):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        self.queued += 1
        log(f"copy to {device}")


def to(tensor, *arguments, **keywords):
    if arguments and isinstance(arguments[0], torch.device) and arguments[0].type == "meta":
        torch.meta.receive(tensor, arguments[0])
    return _to(tensor, *arguments, **keywords)


def empty(*size, pin_memory=False, **keywords):
    if pin_memory:
        log(f"pin {size[0]}")
    return _empty(*size, **keywords)


torch.meta, torch.Tensor.to, torch.empty = Backend(), to, empty
