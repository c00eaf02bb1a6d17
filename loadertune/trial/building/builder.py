"""Builds the loader to tune, and describes it as a `Workload`.

The supervisor never sees the dataset, so it plans the search from that description alone. A `Builder` is made
before the user's code runs, and so can measure the time and memory that the code takes. Its `finish` then
turns the dataset or loader that the code gave into a `BuiltLoader`, which all later requests use.
"""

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
from loadertune.protocol.found import FoundLoader, TrainingStep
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
    """The user's loader in a trial process, with all that is needed to time it and to read it."""

    loader: Loader
    workload: Workload
    accelerator: Accelerator | None
    indices: sampling.Indices
    findings: tuple[Finding, ...] = ()
    # This is set for a loader class whose constructor must apply new settings.
    rebuild: Rebuild | None = None
    code_digest: str = ""  # A hash of the code that makes the samples. It is computed only for a study.


def build_target(request: Build, import_seconds: float) -> BuiltLoader:
    """Imports and builds the dataset or loader named on the command line. Scripts are handled elsewhere."""
    assert not isinstance(request.options.target, Script)
    builder = Builder(request, import_seconds)
    builder.choose_the_device_first()
    seed_everything(BUILD_SEED)
    own_iterator.record_constructor_calls()
    named = resolve(request.options.target)
    return builder.finish(build_data(request.options.target, named), named)


class Builder:
    """Measures what the user's code costs to build a dataset, and then describes the result.

    Make it before that code runs, and call `finish` afterwards.
    """

    def __init__(self, request: Build, import_seconds: float) -> None:
        self._request = request
        self._import_seconds = import_seconds
        self._import_bytes = _resident_bytes()
        self._began = time.perf_counter()
        self._device = DeviceChoice(request)
        self._device_bytes = 0

    def choose_the_device_first(self) -> None:
        """Selects the device before the dataset is built, so that its time and memory are counted apart."""
        self._device.make_current_for_a_target()
        self._device_bytes = _resident_bytes() - self._import_bytes
        self._began = time.perf_counter()

    def count_earlier_work(self, seconds: float, memory_bytes: int) -> None:
        """Counts the time and memory that a script used before it imported torch as building its data."""
        self._began -= seconds
        self._import_bytes -= memory_bytes

    def finish(self, found: Unwrapped, named: Any = None) -> BuiltLoader:
        """Returns the DataLoader to tune, with a description of it from which the search is planned.

        `found` holds the user's loader, or a dataset that gets a new one. `named` is the object that the
        command line named, such as a factory function, from which `found` was built.
        """
        options = self._request.options
        is_users_loader = isinstance(found.data, DataLoader)
        if is_users_loader:
            _refuse_loader_options(options)
            loader: Loader = found.data
        else:
            loader = _new_loader(found.data, options)
        build_seconds = time.perf_counter() - self._began

        findings = list(found.findings)
        stand_in = None
        rebuild = None
        if own_iterator.keeps_its_iterator(loader):
            stand_in = own_iterator.OwnIterator(loader)
            if stand_in.workers_persist:
                findings.append(_keeps_its_workers(loader))
            loader = stand_in.plain
            rebuild = stand_in.rebuild

        is_seeded_by_user = loader.generator is not None or torch.initial_seed() != BUILD_SEED
        # Every trial process builds from the same seed, but must read other samples than the last one did.
        seed_everything(random.SystemRandom().getrandbits(48))

        for source in (options.target, options.collate_fn):
            if isinstance(source, PickledObject):
                findings += live_objects.findings_of(source)

        adds_sampler = False
        if options.ranks > 1 and sampling.reads_everything(loader):
            adds_sampler = _would_get_a_distributed_sampler(found, options)
            if adds_sampler:
                sampler: Any = DistributedSampler(loader.dataset, shuffle=sampling.is_shuffled(loader))
                loader = internals.with_sampler(loader, sampler)
            else:
                findings.append(_NO_DISTRIBUTED_SAMPLER)

        memory = self._memory_in_use(loader)
        is_stream = isinstance(loader.dataset, IterableDataset)
        indices = sampling.Indices(loader, self._request.seed, is_stream)
        if not options.like:
            findings += find_hazards(loader, indices)
        if not isinstance(options.target, Script):
            findings += guess_what_a_script_would_do(loader, indices)
        accelerator = self._device.take(pins_already=loader.pin_memory)
        findings += self._device.findings

        workload = _describe_batches(loader, indices, options).but(
            seeded=is_seeded_by_user,
            sampler_added=adds_sampler,
            import_seconds=self._import_seconds,
            build_seconds=build_seconds,
            residence=memory,
        )
        workload = _with_training_loop(workload, options, accelerator)
        own_settings = None
        if is_users_loader:
            own_settings = _settings_of(loader, options, accelerator)
        workload = _with_own_loader(workload, loader, options, own_settings)
        workload = _with_destination(workload, found, options)
        if stand_in:
            workload = workload.accepting_only(stand_in.keywords)
            workload = workload.but(workers_persist=stand_in.workers_persist)

        digest = ""
        if options.study:
            digest = code_digest(loader, options.target, named)
        return BuiltLoader(loader, workload, accelerator, indices, tuple(findings), rebuild, digest)

    def _memory_in_use(self, loader: Loader) -> MemoryInUse:
        """Returns the memory that this process holds, and how much of it workers would copy."""
        dataset_bytes = max(0, _resident_bytes() - self._import_bytes - self._device_bytes)
        containers = python_objects.large_containers(loader.dataset)
        container_bytes = sum(container.bytes for container in containers)
        memory = MemoryInUse(
            imports=self._import_bytes,
            dataset=dataset_bytes,
            python_objects=min(dataset_bytes, container_bytes),
            tensors=attributes.unshared_tensor_bytes(loader.dataset),
            descriptors=descriptors.count_open(),
            arrays=python_objects.array_bytes(loader.dataset),
        )
        if not containers:
            return memory
        largest = max(containers, key=lambda container: container.bytes)
        return replace(
            memory,
            container=largest.path,
            objects_per_item=largest.objects_per_item,
            holds_text=largest.holds_text,
        )


def _resident_bytes() -> int:
    """Returns the memory that this process holds now."""
    return psutil.Process().memory_info().rss


def _would_get_a_distributed_sampler(found: Unwrapped, options: Options) -> bool:
    """Returns True if real training would add a DistributedSampler to this data, which has none yet.

    That is so for a bare dataset, and for a loader whose framework adds the sampler. A script's loader is
    already the one that it trains on.
    """
    if isinstance(options.target, Script):
        return False
    framework = frameworks.named(found.framework)
    return framework.splits_between_ranks or not isinstance(found.data, DataLoader)


def _describe_batches(loader: Loader, indices: sampling.Indices, options: Options) -> Workload:
    """Starts the description of the user's job: how long the run is, and how the loader forms batches."""
    batches, batches_from = _batches_in_an_epoch(loader, options)
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    collate_name = None
    if options.collate_fn:
        collate_name = public_name(options.collate_fn)
    return Workload(
        target=public_name(options.target),
        epochs=options.epochs,
        batches=batches,
        batches_from=batches_from,
        ranks=options.ranks,
        batch_size=batch_size,
        sampler_batch_size=indices.batch_size,
        drop_last=loader.drop_last,
        collate_fn=collate_name,
        sampler=sampling.sampler_name(loader),
        shuffled=sampling.is_shuffled(loader),
        shuffle_seconds=indices.first_index_seconds,
        sampler_batch_seconds=indices.batch_seconds,
        stream=isinstance(loader.dataset, IterableDataset),
        samples=_length(loader.dataset),
        thread_controls=imported_libraries(),
    )


def _with_training_loop(workload: Workload, options: Options, accelerator: Accelerator | None) -> Workload:
    """Returns the job's description with its training step, and what was seen of the script's loop.

    The step is the one that `--step-time` gives, or else the one that was measured in the script.
    """
    step = TrainingStep(options.step_time)
    script = options.target
    if isinstance(script, Script) and script.found:
        seen: FoundLoader = script.found.tuned[script.tuned]
        workload = workload.but(also_trains=seen.also_trains, learns=seen.learns, own_reads=seen.own_reads)
        if seen.passes and script.reads_epochs:
            workload = workload.but(epochs_from=seen.passes_from)
        if not options.step_time:
            step = seen.step

    step_seconds = step.seconds
    if accelerator is None:
        step_seconds += step.copy_seconds  # These trials copy nothing, so the copy stays a part of the step.
    return workload.but(
        step_seconds=step_seconds,
        step_cores=step.cores,
        step_batches=step.batches,
        step_products=step.products,
        step_overlap_seconds=step.overlap_seconds,
    )


def _keeps_its_workers(loader: Loader) -> Finding:
    """Returns the notice that rules out non-persistent workers, for a loader that never stops its own."""
    message = (
        f"{type(loader).__name__} starts its workers once and keeps them, whatever `persistent_workers` says."
    )
    return KEEPS_WORKERS.finding(message, bans=[Ban(persistent=False)])


def _batches_in_an_epoch(loader: Loader, options: Options) -> tuple[int, BatchesFrom]:
    """Returns the number of batches in an epoch, and whether it was given, read from `len()`, or assumed."""
    length = _length(loader)
    if length == 0:
        raise _empty_error(options, loader)
    if options.batches and (length is None or options.batches < length):
        return options.batches, "given"
    if length is None:
        return ASSUMED_BATCHES, "assumed"
    return length, "length"


def _with_own_loader(
    workload: Workload, loader: Loader, options: Options, settings: Settings | None
) -> Workload:
    """Returns the job's description with the settings that the user's loader has before any tuning.

    `settings` is None if the user gave only a dataset.
    """
    worker_init = loader.worker_init_fn
    if any(framework.is_own_worker_init(worker_init) for framework in frameworks.FRAMEWORKS):
        worker_init = None  # A framework put this function there, and the user did not.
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
    """Returns the job's description with facts about the code into which the answer will be pasted.

    These are the place and the framework of that code, and the wrappers and caches that the user allows.
    """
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


def _refuse_loader_options(options: Options) -> None:
    """Raises if the user named a DataLoader, but also gave options that apply only to a bare dataset."""
    if options.batch_size != "default" or options.collate_fn or not options.shuffle:
        raise LoadertuneError(
            f"{options.target.name} is a DataLoader, which keeps its own batch size, collate_fn and order. "
            "Drop --batch-size, --collate-fn and --no-shuffle, or name its dataset instead."
        )


def _new_loader(dataset: Any, options: Options) -> Loader:
    """Returns a DataLoader for a bare dataset, with the batch size, order and collate_fn of the options."""
    is_stream = isinstance(dataset, IterableDataset)
    if not is_stream and (not hasattr(dataset, "__getitem__") or _length(dataset) is None):
        raise LoadertuneError(
            f"A DataLoader cannot take this {type(dataset).__name__}. Give it __getitem__ and __len__, "
            "or make it a subclass of torch.utils.data.IterableDataset."
        )
    if _length(dataset) == 0:
        raise _empty_error(options, None)
    collate_fn = None
    if options.collate_fn:
        collate_fn = resolve(options.collate_fn)
        if not callable(collate_fn):
            raise LoadertuneError(
                f"--collate-fn must name a function, and {options.collate_fn.name} is not one."
            )
    batch_size = DEFAULT_BATCH_SIZE if options.batch_size == "default" else options.batch_size
    shuffle = None
    if options.shuffle and not is_stream:
        shuffle = True
    return DataLoader(dataset, batch_size, shuffle, collate_fn=collate_fn)


def _length(thing: Any) -> int | None:
    """Returns the length of a dataset or a loader, or None if it has no length."""
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
    except Exception as error:
        raise LoadertuneError(f"len() of the dataset failed:\n{users_traceback(error)}") from None


def _empty_error(options: Options, loader: Loader | None) -> LoadertuneError:
    """Returns the error for a dataset without samples, or for a loader that makes no batch of them."""
    name = options.target.name
    if loader is not None and _length(loader.dataset):
        return LoadertuneError(f"{name} gives no batches. Check its sampler, batch size and drop_last.")
    return LoadertuneError(f"{name} is empty: its length is 0. Check its path and its arguments.")


def _default_context(options: Options) -> Context:
    """Returns the start method of a DataLoader that names none. With `--like`, it is the other system's."""
    if options.like:
        return "spawn"
    return cast(Context, multiprocessing.get_start_method())


def _settings_of(loader: Loader, options: Options, accelerator: Accelerator | None) -> Settings:
    """Returns the settings of the user's loader, with `pin_memory` off if trials cannot pin memory."""
    own = internals.settings_of(loader, _default_context(options))
    can_pin = accelerator is not None and accelerator.can_pin
    return own.but(pin_memory=own.pin_memory and can_pin)


def _importable_name(function: Any) -> str | None:
    """Returns `module:name` for a function that can be imported by that name, and otherwise None."""
    module = getattr(function, "__module__", None) or ""
    name = getattr(function, "__qualname__", "")
    words = [*module.split("."), name]
    if not all(word.isidentifier() for word in words):
        return None
    if getattr(sys.modules.get(module), name, None) is not function:
        return None
    return f"{module}:{name}"
