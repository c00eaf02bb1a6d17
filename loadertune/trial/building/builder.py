"""Builds the loader to tune, and describes it as a Workload."""

import multiprocessing
import random
import sys
import time
from dataclasses import dataclass, replace
from typing import Any, cast

import psutil
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from loadertune import frameworks
from loadertune.errors import LoadertuneError
from loadertune.findings.ranks import NO_DISTRIBUTED_SAMPLER
from loadertune.findings.script import KEEPS_WORKERS
from loadertune.frameworks.base import Unwrapped
from loadertune.machine import descriptors
from loadertune.options import DEFAULT_BATCH_SIZE, Options
from loadertune.privacy import public_name
from loadertune.protocol.found import TrainingStep
from loadertune.protocol.messages import BUILD_SEED, Build
from loadertune.remedies import imported_libraries
from loadertune.results import Ban, Context, Finding, MemoryInUse, Settings
from loadertune.results.workload import ASSUMED_BATCHES, BatchesFrom, Workload
from loadertune.target import PickledObject, Script
from loadertune.trial import internals, sampling
from loadertune.trial.building import live_objects, own_iterator, python_objects
from loadertune.trial.building.code_digest import code_digest
from loadertune.trial.building.target import build_data, resolve
from loadertune.trial.inspecting import attributes
from loadertune.trial.internals import Loader
from loadertune.trial.loaders import Rebuild
from loadertune.trial.reading.check_probes import find_hazards, guess_what_a_script_would_do
from loadertune.trial.seeds import seed_everything
from loadertune.trial.timing.accelerator import Accelerator
from loadertune.trial.timing.device_choice import DeviceChoice
from loadertune.trial.tracebacks import users_traceback

_NO_DISTRIBUTED_SAMPLER = NO_DISTRIBUTED_SAMPLER.finding(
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
    code_digest: str = ""  # A hash of the code that makes the samples. It is computed only for a study.


def build_target(request: Build, import_seconds: float) -> BuiltLoader:
    assert not isinstance(request.options.target, Script)
    builder = Builder(request, import_seconds)
    builder.choose_the_device_first()
    seed_everything(BUILD_SEED)
    own_iterator.record_constructor_calls()
    named = resolve(request.options.target)
    return builder.finish(build_data(request.options.target, named), named)


class Builder:
    """Made before the user's code runs, so that it can tell what that code cost."""

    def __init__(self, request: Build, import_seconds: float) -> None:
        self._request, self._import_seconds = request, import_seconds
        self._imports = psutil.Process().memory_info().rss
        self._began = time.perf_counter()
        self._device = DeviceChoice(request)
        self._device_bytes = 0

    def choose_the_device_first(self) -> None:
        """The time and memory that a device's context takes are not counted as the dataset's."""
        self._device.make_current_for_a_target()
        self._device_bytes = psutil.Process().memory_info().rss - self._imports
        self._began = time.perf_counter()

    def count_earlier_work(self, seconds: float, memory_bytes: int) -> None:
        """Adds what a script did before it imported torch, and so before this object could be made."""
        self._began -= seconds
        self._imports -= memory_bytes

    def finish(self, found: Unwrapped, named: Any = None) -> BuiltLoader:
        """`named` is the object that a TARGET gave, from which `found` was built."""
        options, is_own = self._request.options, isinstance(found.data, DataLoader)
        loader = _own_loader(found.data, options) if is_own else _new_loader(found.data, options)
        build_seconds = time.perf_counter() - self._began
        findings = list(found.findings)
        kept = None
        rebuild = None
        if own_iterator.keeps_its_iterator(loader):
            kept = own_iterator.OwnIterator(loader)
            findings += [_keeps_its_workers(loader)] * kept.workers_persist
            loader, rebuild = kept.plain, kept.rebuild
        seeded = loader.generator is not None or torch.initial_seed() != BUILD_SEED
        seed_everything(random.SystemRandom().getrandbits(48))  # but reads other samples than the last did

        for source in (options.target, options.collate_fn):
            findings += live_objects.findings_of(source) if isinstance(source, PickledObject) else []
        script = options.target if isinstance(options.target, Script) else None
        unsplit = options.ranks > 1 and sampling.reads_everything(loader)
        framework = frameworks.named(found.framework)
        if adds_sampler := unsplit and not script and (framework.splits_between_ranks or not is_own):
            shares: Any = DistributedSampler(loader.dataset, shuffle=sampling.is_shuffled(loader))
            loader = internals.with_sampler(loader, shares)
        elif unsplit:
            findings.append(_NO_DISTRIBUTED_SAMPLER)
        residence = self._memory_in_use(loader)
        is_stream = isinstance(loader.dataset, IterableDataset)
        indices = sampling.Indices(loader, self._request.seed, is_stream)
        if not options.like:
            findings += find_hazards(loader, indices)
        if not script:
            findings += guess_what_a_script_would_do(loader, indices)
        accelerator = self._device.take(pins_already=loader.pin_memory)
        findings += self._device.findings
        batches, batches_from = _batches(loader, options)
        seen = script.found.tuned[script.tuned] if script and script.found else None
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        collate_fn = public_name(options.collate_fn) if options.collate_fn else None
        step = TrainingStep(options.step_time)
        if seen and not options.step_time:
            step = seen.step
        if accelerator is None:
            # These trials copy nothing, so the copy stays a part of the step.
            step = replace(step, seconds=step.seconds + step.copy_seconds)
        workload = Workload(
            target=public_name(options.target),
            epochs=options.epochs,
            batches=batches,
            batches_from=batches_from,
            epochs_from=seen.passes_from if script and seen and seen.passes and script.reads_epochs else "",
            ranks=options.ranks,
            also_trains=bool(seen and seen.also_trains),
            learns=seen is None or seen.learns,
            step_seconds=step.seconds,
            step_cores=step.cores,
            step_batches=step.batches,
            step_products=step.products,
            step_overlap_seconds=step.overlap_seconds,
            batch_size=batch_size,
            sampler_batch_size=indices.batch_size,
            drop_last=loader.drop_last,
            collate_fn=collate_fn,
            sampler=sampling.sampler_name(loader),
            shuffled=sampling.is_shuffled(loader),
            seeded=seeded,
            sampler_added=adds_sampler,
            shuffle_seconds=indices.first_index_seconds,
            sampler_batch_seconds=indices.batch_seconds,
            stream=is_stream,
            samples=_length(loader.dataset),
            thread_controls=imported_libraries(),
            import_seconds=self._import_seconds,
            build_seconds=build_seconds,
            residence=residence,
        )
        if seen:
            workload = workload.but(own_reads=seen.own_reads)
        own_settings = _settings_of(loader, options, accelerator) if is_own else None
        workload = _with_own_loader(workload, loader, options, own_settings)
        workload = _with_destination(workload, found, options)
        if kept:
            workload = workload.accepting_only(kept.keywords).but(workers_persist=kept.workers_persist)
        digest = code_digest(loader, options.target, named) if options.study else ""
        return BuiltLoader(loader, workload, accelerator, indices, tuple(findings), rebuild, digest)

    def _memory_in_use(self, loader: Loader) -> MemoryInUse:
        dataset_bytes = max(0, psutil.Process().memory_info().rss - self._imports - self._device_bytes)
        containers = python_objects.large_containers(loader.dataset)
        copied = min(dataset_bytes, sum(container.bytes for container in containers))
        tensors = attributes.unshared_tensor_bytes(loader.dataset)
        largest = max(containers, key=lambda container: container.bytes, default=None)
        about = (largest.path, largest.objects_per_item, largest.holds_text) if largest else ()
        held = MemoryInUse(self._imports, dataset_bytes, copied, tensors, descriptors.count_open(), *about)
        return replace(held, arrays=python_objects.array_bytes(loader.dataset))


def _keeps_its_workers(loader: Loader) -> Finding:
    message = (
        f"{type(loader).__name__} starts its workers once and keeps them, whatever `persistent_workers` says."
    )
    return KEEPS_WORKERS.finding(message, bans=[Ban(persistent=False)])


def _batches(loader: Loader, options: Options) -> tuple[int, BatchesFrom]:
    length = _length(loader)
    if length == 0:
        raise _empty(options, loader)
    if options.batches and (not length or options.batches < length):
        return options.batches, "given"
    return (length, "length") if length else (ASSUMED_BATCHES, "assumed")


def _with_own_loader(
    workload: Workload, loader: Loader, options: Options, settings: Settings | None
) -> Workload:
    """Adds how the user loads now."""
    is_a_frameworks = any(f.is_own_worker_init(loader.worker_init_fn) for f in frameworks.FRAMEWORKS)
    worker_init = None if is_a_frameworks else loader.worker_init_fn
    return workload.but(
        own_settings=settings,
        pins_untimed=loader.pin_memory and settings is not None and not settings.pin_memory,
        own_timeout=loader.timeout > 0,
        own_out_of_order=not getattr(loader, "in_order", True),
        checkpoints=hasattr(loader, "state_dict"),
        has_worker_init=worker_init is not None,
        worker_init=_importable_name(worker_init),
        default_context=_default_context(options),
    )


def _with_destination(workload: Workload, found: Unwrapped, options: Options) -> Workload:
    """Adds what the answer must respect in the place where it will be pasted."""
    sources = options.target, options.collate_fn
    is_from_a_cell = any(isinstance(source, PickledObject) and source.interactive for source in sources)
    has_mps = options.like == "macos" or torch.backends.mps.is_available()
    workload = workload.but(
        site=found.site,
        framework=found.framework,
        interactive=is_from_a_cell,
        wraps=options.wrap or options.cache is not None,
        cache_bytes=options.cache or 0,
        cache_dir=options.cache_dir,
    )
    for framework in frameworks.FRAMEWORKS:
        workload = framework.describe(workload, has_mps)
    return workload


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
