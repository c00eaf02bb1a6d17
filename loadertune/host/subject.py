"""The loader under test, and its description."""

import multiprocessing
import random
import sys
import time
from dataclasses import dataclass, replace
from typing import Any, cast

import psutil
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loadertune.errors import LoadertuneError
from loadertune.host import attributes, frameworks, internals, objects, order, parcel
from loadertune.host.accelerator import Accelerator, find_accelerator
from loadertune.host.frameworks import Found
from loadertune.host.internals import Loader
from loadertune.host.seeds import seed_everything
from loadertune.host.target import build_data, resolve
from loadertune.host.threads import thread_controls
from loadertune.host.tracebacks import users_traceback
from loadertune.model.finding import Finding
from loadertune.model.messages import Build
from loadertune.model.options import DEFAULT_BATCH_SIZE, Options
from loadertune.model.privacy import public_name
from loadertune.model.settings import DEFAULT_PREFETCH, Context, Settings
from loadertune.model.target import Parcel, Script, Training
from loadertune.model.workload import ASSUMED_BATCHES, Residence, Workload
from loadertune.system.processes import descriptors_open

_BUILD_SEED = 0x10AD
_NO_DISTRIBUTED_SAMPLER = Finding(
    "no-distributed-sampler",
    "This loader has no DistributedSampler, so each rank reads the whole of its dataset. That is right only"
    " if the dataset holds just its rank's share.",
    fix="sampler=torch.utils.data.DistributedSampler(dataset)",
)


@dataclass
class Subject:
    loader: Loader
    workload: Workload
    accelerator: Accelerator | None
    indices: order.Indices
    findings: tuple[Finding, ...] = ()


def build_subject(request: Build, import_seconds: float) -> Subject:
    assert not isinstance(request.options.target, Script)
    builder = Builder(request, import_seconds)
    return builder.subject_of(build_data(request.options.target))


class Builder:
    """Made before the user's code runs, so that it can tell what that code cost."""

    def __init__(self, request: Build, import_seconds: float) -> None:
        self._request, self._import_seconds = request, import_seconds
        self._imports = psutil.Process().memory_info().rss
        self._began = time.perf_counter()
        seed_everything(_BUILD_SEED)  # so that every host makes the same random_split

    def subject_of(self, found: Found) -> Subject:
        options, is_own = self._request.options, isinstance(found.data, DataLoader)
        loader = _own_loader(found.data, options) if is_own else _new_loader(found.data, options)
        build_seconds = time.perf_counter() - self._began
        seeded = loader.generator is not None or torch.initial_seed() != _BUILD_SEED
        seed_everything(random.SystemRandom().getrandbits(48))  # but reads other samples than the last did

        findings = list(found.findings)
        for source in (options.target, options.collate_fn):
            findings += parcel.findings_of(source) if isinstance(source, Parcel) else []
        unsplit = options.ranks > 1 and order.reads_everything(loader)
        if adds_sampler := unsplit and (found.for_lightning or not is_own):
            shares: Any = DistributedSampler(loader.dataset, shuffle=order.is_shuffled(loader))
            loader = internals.with_sampler(loader, shares)
        elif unsplit:
            findings.append(_NO_DISTRIBUTED_SAMPLER)
        residence = self._residence(loader)
        indices = order.Indices(loader, self._request.seed)
        accelerator = find_accelerator() if self._request.can_pin else None
        workload = replace(
            _workload_of(loader, options),
            seeded=seeded,
            own_settings=_settings_of(loader, options, accelerator) if is_own else None,
            residence=residence,
            import_seconds=self._import_seconds,
            build_seconds=build_seconds,
            shuffle_seconds=indices.first_index_seconds,
            sampler_batch_seconds=indices.batch_seconds,
            sampler_batch_size=indices.batch_size,
            site=found.site,
            sampler_added=adds_sampler,
            trainer_keywords=frameworks.trainer_keywords() if found.for_trainer else (),
        )
        return Subject(loader, workload, accelerator, indices, tuple(findings))

    def _residence(self, loader: Loader) -> Residence:
        dataset_bytes = max(0, psutil.Process().memory_info().rss - self._imports)
        containers = objects.large_containers(loader.dataset)
        residence = Residence(
            imports=self._imports,
            dataset=dataset_bytes,
            python_objects=min(dataset_bytes, sum(container.bytes for container in containers)),
            tensors=attributes.unshared_tensor_bytes(loader.dataset),
            descriptors=descriptors_open(),
        )
        if not containers:
            return residence
        largest = max(containers, key=lambda container: container.bytes)
        return replace(
            residence,
            container=largest.path,
            objects_per_item=largest.objects_per_item,
            holds_text=largest.holds_text,
        )


def _workload_of(loader: Loader, options: Options) -> Workload:
    length, target = _length(loader), options.target
    if length == 0:
        raise _empty(options, loader)
    worker_init = None if frameworks.is_lightnings_seeding(loader.worker_init_fn) else loader.worker_init_fn
    training = (target.training if isinstance(target, Script) else None) or Training(0, (0, 0))
    return Workload(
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
        step_seconds=options.step_seconds or training.step_seconds,
        step_cores=training.step_cores,
        step_products=training.step_products,
        step_batches=training.step_batches,
        stream=isinstance(loader.dataset, IterableDataset),
        samples=_length(loader.dataset),
        shuffled=order.is_shuffled(loader),
        drop_last=loader.drop_last,
        collate_fn=public_name(options.collate_fn) if options.collate_fn else None,
        own_timeout=loader.timeout > 0,
        has_worker_init=worker_init is not None,
        worker_init=_importable_name(worker_init),
        checkpoints=hasattr(loader, "state_dict"),
        thread_controls=thread_controls(),
        sampler=order.sampler_name(loader),
        own_out_of_order=not getattr(loader, "in_order", True),
        default_context=_default_context(options),
        lightning=frameworks.lightning_in_use(),
        interactive=any(isinstance(s, Parcel) and s.interactive for s in (target, options.collate_fn)),
        ranks=options.ranks,
    )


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


def _default_context(options: Options) -> Context:
    return "spawn" if options.like else cast(Context, multiprocessing.get_start_method())


def _settings_of(loader: Loader, options: Options, accelerator: Accelerator | None) -> Settings:
    context = loader.multiprocessing_context
    return Settings(
        num_workers=loader.num_workers,
        multiprocessing_context=cast(
            Context, context.get_start_method() if context else _default_context(options)
        ),
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory and accelerator is not None,
        prefetch_factor=loader.prefetch_factor or DEFAULT_PREFETCH,
        in_order=getattr(loader, "in_order", True),
    )


def _importable_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    importable = all(part.isidentifier() for part in (*module.split("."), name))
    return (
        f"{module}:{name}"
        if importable and getattr(sys.modules.get(module), name, None) is function
        else None
    )
