"""Builds the loader to tune, and describes it as a Workload."""

import multiprocessing
import os
import random
import sys
import time
from dataclasses import dataclass, replace
from typing import Any, cast

import psutil
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loadertune import frameworks
from loadertune.checks.shared_handle import SharedHandle
from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.execution.trial_process import (
    attributes,
    internals,
    live_objects,
    own_iterator,
    python_objects,
    sampling,
)
from loadertune.execution.trial_process.accelerator import Accelerator, find_accelerator
from loadertune.execution.trial_process.connections import shared_connections
from loadertune.execution.trial_process.internals import Loader
from loadertune.execution.trial_process.loaders import Rebuild
from loadertune.execution.trial_process.seeds import seed_everything
from loadertune.execution.trial_process.target import build_data, resolve
from loadertune.execution.trial_process.tracebacks import users_traceback
from loadertune.frameworks.base import Unwrapped
from loadertune.model import workload as facts
from loadertune.model.messages import Build
from loadertune.model.options import DEFAULT_BATCH_SIZE, Options
from loadertune.model.privacy import public_name
from loadertune.model.target import PickledObject, Script
from loadertune.model.workload import ASSUMED_BATCHES, Destination, OwnLoader, Workload
from loadertune.remedies import imported_libraries
from loadertune.results import Ban, Context, Finding, MemoryInUse, Settings
from loadertune.results.finding import device_busy
from loadertune.results.workload import BatchesFrom
from loadertune.system.processes import descriptors_open

_BUILD_SEED = 0x10AD
_NO_DISTRIBUTED_SAMPLER = Finding(
    "no-distributed-sampler",
    "This loader has no DistributedSampler, so each rank reads the whole of its dataset. That is right only"
    " if the dataset holds just its rank's share.",
)


@dataclass
class BuiltLoader:
    loader: Loader
    workload: Workload
    accelerator: Accelerator | None
    indices: sampling.Indices
    findings: tuple[Finding, ...] = ()
    rebuild: Rebuild | None = None  # where setting attributes on a copy would not do


def build_target(request: Build, import_seconds: float) -> BuiltLoader:
    assert not isinstance(request.options.target, Script)
    builder = Builder(request, import_seconds)
    own_iterator.record_constructor_calls()
    return builder.finish(build_data(request.options.target))


class Builder:
    """Made before the user's code runs, so that it can tell what that code cost."""

    def __init__(self, request: Build, import_seconds: float) -> None:
        self._request, self._import_seconds = request, import_seconds
        self._imports = psutil.Process().memory_info().rss
        self._began = time.perf_counter()
        seed_everything(_BUILD_SEED)  # so that every trial process makes the same random_split

    def finish(self, found: Unwrapped) -> BuiltLoader:
        options, is_own = self._request.options, isinstance(found.data, DataLoader)
        loader = _own_loader(found.data, options) if is_own else _new_loader(found.data, options)
        build_seconds = time.perf_counter() - self._began
        destination, rebuild, findings = _destination(found.destination, options), None, list(found.findings)
        if own_iterator.keeps_its_iterator(loader):
            kept = own_iterator.OwnIterator(loader)
            destination = replace(destination, keywords=kept.keywords, workers_persist=kept.workers_persist)
            findings += [_keeps_its_workers(loader)] * kept.workers_persist
            loader, rebuild = kept.plain, kept.rebuild
        seeded = loader.generator is not None or torch.initial_seed() != _BUILD_SEED
        seed_everything(random.SystemRandom().getrandbits(48))  # but reads other samples than the last did

        for source in (options.target, options.collate_fn):
            findings += live_objects.findings_of(source) if isinstance(source, PickledObject) else []
        script = options.target if isinstance(options.target, Script) else None
        unsplit = options.ranks > 1 and sampling.reads_everything(loader)
        framework = frameworks.named(found.destination.framework)
        if adds_sampler := unsplit and not script and (framework.splits_between_ranks or not is_own):
            shares: Any = DistributedSampler(loader.dataset, shuffle=sampling.is_shuffled(loader))
            loader = internals.with_sampler(loader, shares)
        elif unsplit:
            findings.append(_NO_DISTRIBUTED_SAMPLER)
        startup = facts.Startup(self._import_seconds, build_seconds, self._memory_in_use(loader))
        is_stream = isinstance(loader.dataset, IterableDataset)
        indices = sampling.Indices(loader, self._request.seed, is_stream)
        if not options.like and (connections := shared_connections(loader, indices)):
            findings.append(SharedHandle().in_connections(connections))  # before a trial can garble one
        accelerator = self._accelerator(script, findings)
        batches, batches_from = _batches(loader, options)
        seen = script.found.tuned[script.tuned] if script and script.found else None
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        collate_fn = public_name(options.collate_fn) if options.collate_fn else None
        name, shuffled = sampling.sampler_name(loader), sampling.is_shuffled(loader)
        workload = Workload(
            public_name(options.target),
            options.epochs,
            batches,
            batches_from,
            options.ranks,
            epochs_from=seen.passes_from if script and seen and seen.passes and script.reads_epochs else "",
            step=seen.step if seen and not options.step_time else facts.TrainingStep(options.step_time),
            also_trains=bool(seen and seen.also_trains),
            batch=facts.Batching(batch_size, loader.drop_last, collate_fn, observed_size=indices.batch_size),
            sampler=facts.SamplerFacts(
                name, shuffled, seeded, adds_sampler, indices.first_index_seconds, indices.batch_seconds
            ),
            dataset=facts.DatasetFacts(is_stream, _length(loader.dataset), libraries=imported_libraries()),
            startup=startup,
            own=_describe(loader, options, _settings_of(loader, options, accelerator) if is_own else None),
            destination=destination,
        )
        return BuiltLoader(loader, workload, accelerator, indices, tuple(findings), rebuild)

    def _accelerator(self, script: Script | None, findings: list[Finding]) -> Accelerator | None:
        options = self._request.options
        if self._request.device == "unused":
            return None
        rank = int(os.environ["LOCAL_RANK"]) if options.ranks > 1 else None
        accelerator = find_accelerator(options.device or _device_of(script, rank), rank)
        try:
            if accelerator:
                accelerator.claim()
        except DeviceBusy as error:
            if self._request.device == "needed":
                raise
            findings.append(device_busy(str(error)))
            return None
        return accelerator

    def _memory_in_use(self, loader: Loader) -> MemoryInUse:
        dataset_bytes = max(0, psutil.Process().memory_info().rss - self._imports)
        containers = python_objects.large_containers(loader.dataset)
        copied = min(dataset_bytes, sum(container.bytes for container in containers))
        tensors = attributes.unshared_tensor_bytes(loader.dataset)
        largest = max(containers, key=lambda container: container.bytes, default=None)
        about = (largest.path, largest.objects_per_item, largest.holds_text) if largest else ()
        return MemoryInUse(self._imports, dataset_bytes, copied, tensors, descriptors_open(), *about)


def _device_of(script: Script | None, rank: int | None) -> str | None:
    """The first that holds the model. With ranks, it was seen on rank 0 and stands for its kind."""
    devices = sorted(script.found.devices, key=lambda name: name == "cpu") if script and script.found else []
    return next((name if rank is None else name.partition(":")[0] for name in devices), None)


def _keeps_its_workers(loader: Loader) -> Finding:
    message = (
        f"{type(loader).__name__} starts its workers once and keeps them, whatever `persistent_workers` says."
    )
    return Finding("keeps-workers", message, bans=(Ban(persistent=False),))


def _batches(loader: Loader, options: Options) -> tuple[int, BatchesFrom]:
    length = _length(loader)
    if length == 0:
        raise _empty(options, loader)
    if options.batches and (not length or options.batches < length):
        return options.batches, "given"
    return (length, "length") if length else (ASSUMED_BATCHES, "assumed")


def _describe(loader: Loader, options: Options, settings: Settings | None) -> OwnLoader:
    is_a_frameworks = any(f.is_own_worker_init(loader.worker_init_fn) for f in frameworks.FRAMEWORKS)
    worker_init = None if is_a_frameworks else loader.worker_init_fn
    return OwnLoader(
        settings,
        pins_untimed=loader.pin_memory and settings is not None and not settings.pin_memory,
        has_timeout=loader.timeout > 0,
        out_of_order=not getattr(loader, "in_order", True),
        checkpoints=hasattr(loader, "state_dict"),
        has_worker_init=worker_init is not None,
        worker_init=_importable_name(worker_init),
        default_context=_default_context(options),
    )


def _destination(destination: Destination, options: Options) -> Destination:
    for framework in frameworks.FRAMEWORKS:
        destination = framework.describe(destination)
    sources = options.target, options.collate_fn
    is_from_a_cell = any(isinstance(source, PickledObject) and source.interactive for source in sources)
    wraps = options.wrap or options.cache is not None
    has_mps = options.like == "macos" or torch.backends.mps.is_available()
    destination = replace(
        destination, forks_several=has_mps and frameworks.named(destination.framework).forks_on_mps
    )
    return replace(destination, interactive=is_from_a_cell, wraps=wraps, cache_bytes=options.cache or 0)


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
    name = options.target.name
    if loader is not None and _length(loader.dataset):
        return LoadertuneError(f"{name} gives no batches. Check its sampler, batch size and drop_last.")
    return LoadertuneError(f"{name} is empty: its length is 0. Check its path and its arguments.")


def _default_context(options: Options) -> Context:
    return "spawn" if options.like else cast(Context, multiprocessing.get_start_method())


def _settings_of(loader: Loader, options: Options, accelerator: Accelerator | None) -> Settings:
    own = internals.settings_of(loader, _default_context(options))
    return own.but(pin_memory=own.pin_memory and accelerator is not None and accelerator.can_pin)


def _importable_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    importable = all(part.isidentifier() for part in (*module.split("."), name))
    is_found = importable and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if is_found else None
