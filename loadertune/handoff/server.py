"""The main loop of the trial process for `loadertune handoff`.

It builds the batch once and saves it to a file. After that, it times whatever the supervisor asks for.
"""

import math
import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from loadertune.errors import LoadertuneError
from loadertune.handoff import copies
from loadertune.handoff.model import Batch, Prepare, Prepared, Shape, TimeContender, TimeCopy, TimeDevice
from loadertune.handoff.payload import Payload
from loadertune.handoff.relay import Relay
from loadertune.options import Options
from loadertune.protocol.messages import Build
from loadertune.results import Failure
from loadertune.trial.building.builder import build_target
from loadertune.trial.channel import Channel
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading.fields import fields_of
from loadertune.trial.timing.accelerator import find_accelerator
from loadertune.trial.tracebacks import headline, user_error, users_traceback
from loadertune.units import format_bytes


class _Content(NamedTuple):
    """A batch, reduced to what matters for sending it."""

    name: str
    arrays: list[Any]  # There is a flat uint8 array for each tensor's storage.
    others: list[Any]  # Everything else in the batch.


def serve(channel: Channel, import_seconds: float) -> None:
    """Runs as the child process of `loadertune handoff`, and answers its parent's requests for ever.

    They ask it to build a batch, or to time copying or sending that. An error is sent back as the answer.
    """
    # The batch is kept in a file, so that a process that replaces this one need not build it again.
    path = channel.run_folder / "batch.pickle"
    sys.path.insert(0, os.getcwd())
    while True:
        request = channel.receive()
        try:
            channel.send(_answer(request, path, channel))
        except Exception as error:
            if isinstance(request, Prepare):  # Only this request runs the user's code.
                channel.send(user_error(error))
            else:
                channel.send(Failure("error", headline(error)))


def _answer(request: object, path: Path, channel: Channel) -> object:
    """Carries out one request, and returns its answer. `path` is the file that holds the batch."""
    if isinstance(request, Prepare):
        return _prepare(request, path)
    torch.set_num_threads(1)
    if isinstance(request, TimeCopy):
        return copies.plain_copy_seconds(Payload(path), request.seconds)
    if isinstance(request, TimeDevice):
        accelerator = find_accelerator()
        assert accelerator
        return copies.device_copies(Payload(path), accelerator, request.seconds)
    assert isinstance(request, TimeContender)
    return Relay(request, path, channel.heartbeat).run()


def _prepare(request: Prepare, path: Path) -> Prepared:
    """Builds the batch and saves it at `path`. Returns its size, and what torch can do on this machine."""
    if isinstance(request.batch, Shape):
        content = _made_up_batch(request.batch, request.most_bytes)
    else:
        content = _real_batch(request.batch)
    sizes = tuple(len(array) for array in content.arrays)
    other_bytes = 0
    if content.others:
        other_bytes = len(pickle.dumps(content.others))
    batch = Batch(content.name, sizes, other_bytes)
    _require_room(batch.bytes, request.most_bytes)
    path.write_bytes(pickle.dumps((content.arrays, content.others)))

    accelerator = find_accelerator()
    device = None
    if accelerator and accelerator.can_pin:
        device = accelerator.device.type
    strategies = torch.multiprocessing.get_all_sharing_strategies()  # type: ignore[no-untyped-call]
    return Prepared(batch, str(torch.__version__), device, has_two_strategies=len(strategies) > 1)


def _require_room(size: int, most: int) -> None:
    """Raises LoadertuneError if a batch of `size` bytes is larger than the `most` that fit."""
    if size > most:
        raise LoadertuneError(
            f"A batch of {format_bytes(size)} is too large to time: {format_bytes(most)} would fit."
            " Use a smaller one, or raise --max-memory if memory is free."
        )


def _made_up_batch(shape: Shape, most_bytes: int) -> _Content:
    """Returns a batch of random bytes, as large as tensors of this shape and dtype would be."""
    dtype = getattr(torch, shape.dtype.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise LoadertuneError(f"--dtype needs a torch type such as float32 or uint8, not {shape.dtype!r}.")
    size = math.prod(shape.dimensions) * dtype.itemsize
    _require_room(size * shape.tensors, most_bytes)
    noise = np.random.default_rng(0)
    arrays = [noise.integers(0, 256, size, dtype=np.uint8) for _ in range(shape.tensors)]
    dimensions = "×".join(map(str, shape.dimensions))
    dtype_name = str(dtype).removeprefix("torch.")
    return _Content(f"{dimensions} {dtype_name}", arrays, others=[])


def _real_batch(options: Options) -> _Content:
    """Builds the user's dataset or loader, and returns its first batch as raw bytes and other values."""
    built = build_target(Build(options, "unused"), 0.0)
    loader = LoaderFactory(built.loader).real(lambda: built.indices.starting_at(0))
    try:
        batch = next(iter(loader))
    except StopIteration:
        raise LoadertuneError(
            f"{options.target.name} gives no batch. Check its path and arguments."
        ) from None
    except Exception as error:
        raise LoadertuneError(f"Loading a batch failed:\n{users_traceback(error)}") from None

    arrays, others = _split_into_bytes_and_others(batch)
    if not arrays:
        raise LoadertuneError(
            f"A batch of {options.target.name} holds no tensor or array, so it is simply pickled. Give"
            " --collate-fn if yours makes tensors, or describe them with --shape."
        )
    if others:
        # They are kept as bytes, since a later trial process cannot import the classes of a dataset that
        # it never built.
        others = [pickle.dumps(others)]
    return _Content(built.workload.target, arrays, others)


def _split_into_bytes_and_others(batch: Any) -> tuple[list[Any], list[Any]]:
    """Returns a uint8 array for each distinct, non-empty storage in the batch, and its other values."""
    storages = {}
    others = []
    for _, value in fields_of(batch, longest=math.inf):
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            storages[id(value)] = np.frombuffer(value.tobytes(), np.uint8).copy()
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            storage = value.cpu().untyped_storage()  # Sending a view sends the whole of its storage.
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            storages[storage.data_ptr()] = as_bytes.numpy()
        else:
            others.append(value)
    arrays = [array for array in storages.values() if len(array) > 0]
    return arrays, others
