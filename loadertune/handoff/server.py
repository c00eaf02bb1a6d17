"""The handoff trial process's loop: gets the batch once, then times what it is asked to."""

import math
import os
import pickle
import sys
from pathlib import Path
from typing import Any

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


def serve(channel: Channel, import_seconds: float) -> None:
    path = channel.run_folder / "batch.pickle"  # so that a replacement process need not build it again
    sys.path[:] = [os.getcwd(), *sys.path]
    while True:
        request = channel.receive()
        try:
            channel.send(_answer(request, path, channel))
        except Exception as error:
            is_users = isinstance(request, Prepare)
            channel.send(user_error(error) if is_users else Failure("error", headline(error)))


def _answer(request: object, path: Path, channel: Channel) -> object:
    if isinstance(request, Prepare):
        source = request.batch
        made = _made_up(source, request.most_bytes) if isinstance(source, Shape) else _real(source)
        name, arrays, others = made
        batch = Batch(name, tuple(map(len, arrays)), len(pickle.dumps(others)) if others else 0)
        _require_room(batch.bytes, request.most_bytes)
        path.write_bytes(pickle.dumps((arrays, others)))
        accelerator = find_accelerator()
        strategies = torch.multiprocessing.get_all_sharing_strategies()  # type: ignore[no-untyped-call]
        device = accelerator.device.type if accelerator and accelerator.can_pin else None
        return Prepared(batch, str(torch.__version__), device, len(strategies) > 1)
    torch.set_num_threads(1)
    if isinstance(request, TimeCopy):
        return copies.plain_copy_seconds(Payload(path), request.seconds)
    if isinstance(request, TimeDevice):
        accelerator = find_accelerator()
        assert accelerator
        return copies.device_copies(Payload(path), accelerator, request.seconds)
    assert isinstance(request, TimeContender)
    return Relay(request, path, channel.heartbeat).run()


def _require_room(size: int, most: int) -> None:
    if size > most:
        raise LoadertuneError(
            f"A batch of {format_bytes(size)} is too large to time: {format_bytes(most)} would fit."
            " Use a smaller one, or raise --max-memory if memory is free."
        )


def _made_up(shape: Shape, most_bytes: int) -> tuple[str, list[Any], list[Any]]:
    dtype = getattr(torch, shape.dtype.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise LoadertuneError(f"--dtype needs a torch type such as float32 or uint8, not {shape.dtype!r}.")
    size = math.prod(shape.dimensions) * dtype.itemsize
    _require_room(size * shape.tensors, most_bytes)
    noise = np.random.default_rng(0)
    arrays = [noise.integers(0, 256, size, dtype=np.uint8) for _ in range(shape.tensors)]
    return f"{'×'.join(map(str, shape.dimensions))} {str(dtype).removeprefix('torch.')}", arrays, []


def _real(options: Options) -> tuple[str, list[Any], list[Any]]:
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
    storages, others = {}, []
    for _, value in fields_of(batch, longest=math.inf):
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            storages[id(value)] = np.frombuffer(value.tobytes(), np.uint8).copy()
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            storage = value.cpu().untyped_storage()  # a view sends all of it
            storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        else:
            others.append(value)
    arrays = [array for array in storages.values() if len(array)]
    if not arrays:
        raise LoadertuneError(
            f"A batch of {options.target.name} holds no tensor or array, so it is simply pickled. Give"
            " --collate-fn if yours makes tensors, or describe them with --shape."
        )
    # As bytes, since a later trial process cannot import the classes of a dataset that it never built.
    return built.workload.target, arrays, [pickle.dumps(others)] if others else []
