"""Strict imitations of CUDA and MPS, written from torch's source, on which an unchanged script trains.

A tensor "on the device" is a CPU tensor of a subclass that reports the device and keeps its rules. The rules
are in cuda.py and mps.py.

To switch one on for a process and all that it starts, put tests/devices and tests/support on PYTHONPATH and
set IMITATED_DEVICE to `cuda` or `mps`. `helpers.imitating` returns those variables:

    cli("run", "train.py", **imitating("cuda", DEVICE_FULL="0"))

To switch one on in the test's own process, and in the workers that it forks:

    with imitated("mps") as device:
        ...
        assert device.events == ["context mps:0", "copy to mps:0"]

The `quick_starts` fixture forks from a process that has imported torch already, so it gets no imitation.

These variables shape the device. `imitated` takes them as keywords.

    DEVICE_COUNT            CUDA has this many devices. The default is 4.
    DEVICE_FULL             These CUDA devices, as in `0,1`, have no room for a context.
    DEVICE_LOCK             One process at a time may hold this file, as in CUDA's exclusive-process mode.
    DEVICE_ROOM             A tensor of more bytes than this does not fit.
    DEVICE_CONTEXT_SECONDS  Making a context takes this long.
    DEVICE_COPY_SECONDS     The device works this long on each copy from the host.
    DEVICE_STEP_SECONDS     The device works this long on each backward pass, while the host goes on.
    DEVICE_FREED_HEAP       If this is `garbage`, MPS reads garbage from heap memory that was freed before a
                            late copy, as it may under any loader without workers. By default it reads
                            the values from before the memory was freed.
    DEVICE_LOG              Each event is added to this file. Under `run` and `check`, only a file in /dev/shm
                            escapes the protection of the user's files.

Streams, events, NCCL, DistributedDataParallel, autocast and torch.compile are not imitated, and a device
tensor's storage says that it is on the CPU.
"""

import contextlib
import os


def switch_on(kind, variables=os.environ):
    """Patches torch to imitate a device of this kind, "cuda" or "mps", and returns the imitation."""
    # These modules import torch, so they wait until it is wanted.
    from imitated_devices import cuda, mps, tensors

    kinds = {"cuda": cuda.Cuda, "mps": mps.Mps}
    device = kinds[kind](variables)
    device.patch_torch()
    tensors.patch_torch(device)
    return device


@contextlib.contextmanager
def imitated(kind, **variables):
    """Yields an imitated device of this kind, and undoes its patches of torch at the end of the block."""
    device = switch_on(kind, {name: str(value) for name, value in variables.items()})
    try:
        yield device
    finally:
        device.switch_off()


def events_in(log):
    """Returns the events in a DEVICE_LOG, without the process id that begins each line."""
    events = []
    for line in log.read_text().splitlines():
        _pid, _, event = line.partition(" ")
        events.append(event)
    return events
