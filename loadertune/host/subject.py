"""The loader under test, and its description."""

import multiprocessing
import random
import sys
import time
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from loadertune.errors import LoadertuneError
from loadertune.host import attributes
from loadertune.host.accelerator import Accelerator, find_accelerator
from loadertune.host.internals import Loader
from loadertune.host.order import shuffle_seconds
from loadertune.host.target import build_data, resolve
from loadertune.host.threads import thread_controls
from loadertune.host.tracebacks import users_traceback
from loadertune.model.messages import Build
from loadertune.model.options import DEFAULT_BATCH_SIZE, Options
from loadertune.model.privacy import public_name
from loadertune.model.settings import DEFAULT_PREFETCH, Context, Settings
from loadertune.model.workload import ASSUMED_BATCHES, Residence, Workload
from loadertune.system.processes import descriptors_open

_BUILD_SEED = 0x10AD
_BYTES_PER_OBJECT = 96


@dataclass
class Subject:
    loader: Loader
    workload: Workload
    accelerator: Accelerator | None


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def build_subject(request: Build, import_seconds: float) -> Subject:
    options, process = request.options, psutil.Process()
    imports, objects, began = process.memory_info().rss, sys.getallocatedblocks(), time.perf_counter()
    seed_everything(_BUILD_SEED)  # so that every host makes the same random_split
    data = build_data(options.target)
    loader = _own_loader(data, options) if isinstance(data, DataLoader) else _new_loader(data, options)
    build_seconds = time.perf_counter() - began
    seeded = loader.generator is not None or torch.initial_seed() != _BUILD_SEED
    seed_everything(random.SystemRandom().getrandbits(48))  # but reads other samples than the last one did

    dataset_bytes = max(0, process.memory_info().rss - imports)
    residence = Residence(
        imports=imports,
        dataset=dataset_bytes,
        python_objects=min(dataset_bytes, max(0, sys.getallocatedblocks() - objects) * _BYTES_PER_OBJECT),
        tensors=attributes.unshared_tensor_bytes(loader.dataset),
        descriptors=descriptors_open(),
    )
    accelerator = find_accelerator() if request.can_pin else None
    length = _length(loader)
    if length == 0:
        raise _empty(options, loader)
    workload = Workload(
        target=public_name(options.target),
        epochs=options.epochs,
        batches=min(filter(None, (options.batches, length)), default=ASSUMED_BATCHES),
        batches_from=(
            "given"
            if options.batches and (not length or options.batches < length)
            else "length"
            if length
            else "assumed"
        ),
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        step_seconds=options.step_seconds,
        stream=isinstance(loader.dataset, IterableDataset),
        samples=_length(loader.dataset),
        shuffled=isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), RandomSampler),
        drop_last=loader.drop_last,
        seeded=seeded,
        collate_fn=public_name(options.collate_fn) if options.collate_fn else None,
        own_settings=_settings_of(loader, options, accelerator) if isinstance(data, DataLoader) else None,
        own_timeout=loader.timeout > 0,
        has_worker_init=loader.worker_init_fn is not None,
        worker_init=_importable_name(loader.worker_init_fn),
        checkpoints=hasattr(loader, "state_dict"),
        thread_controls=thread_controls(),
        residence=residence,
        import_seconds=import_seconds,
        build_seconds=build_seconds,
        shuffle_seconds=shuffle_seconds(loader),
    )
    return Subject(loader, workload, accelerator)


def _own_loader(loader: Loader, options: Options) -> Loader:
    if options.batch_size != "default" or options.collate_fn or not options.shuffle:
        raise LoadertuneError(
            f"{options.target.name} is a DataLoader, which keeps its own batch size, collate_fn and order. "
            "Drop --batch-size, --collate-fn and --no-shuffle, or name its dataset instead."
        )
    return loader


def _new_loader(dataset: Any, options: Options) -> Loader:
    is_stream = isinstance(dataset, IterableDataset)
    if not is_stream and (not hasattr(dataset, "__getitem__") or _length(dataset) is None):
        raise LoadertuneError(
            f"A DataLoader cannot take this {type(dataset).__name__}. Give it __getitem__ and __len__, "
            "or make it a subclass of torch.utils.data.IterableDataset."
        )
    if _length(dataset) == 0:
        raise _empty(options, None)
    collate_fn = resolve(options.collate_fn) if options.collate_fn else None
    if options.collate_fn and not callable(collate_fn):
        raise LoadertuneError(f"--collate-fn must name a function, and {options.collate_fn.name} is not one.")
    batch_size = DEFAULT_BATCH_SIZE if options.batch_size == "default" else options.batch_size
    return DataLoader(dataset, batch_size, (options.shuffle and not is_stream) or None, collate_fn=collate_fn)


def _length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
    except Exception as error:
        raise LoadertuneError(f"len() of the dataset failed:\n{users_traceback(error)}") from None


def _empty(options: Options, loader: Loader | None) -> LoadertuneError:
    if loader is not None and _length(loader.dataset):
        return LoadertuneError(
            f"{options.target.name} gives no batches. Check its sampler, batch size and drop_last."
        )
    return LoadertuneError(
        f"{options.target.name} is empty: its length is 0. Check its path and its arguments."
    )


def _settings_of(loader: Loader, options: Options, accelerator: Accelerator | None) -> Settings:
    context = loader.multiprocessing_context
    default = "spawn" if options.like else multiprocessing.get_start_method()
    return Settings(
        num_workers=loader.num_workers,
        multiprocessing_context=cast(Context, context.get_start_method() if context else default),
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory and accelerator is not None,
        prefetch_factor=loader.prefetch_factor or DEFAULT_PREFETCH,
        in_order=getattr(loader, "in_order", True),
    )


def _importable_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    importable = all(part.isidentifier() for part in (*module.split("."), name)) and module != "__main__"
    return (
        f"{module}:{name}"
        if importable and getattr(sys.modules.get(module), name, None) is function
        else None
    )
