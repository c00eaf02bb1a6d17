"""The most that a setting's whole run would need, with full queues, worked out before it is run."""

import math
from dataclasses import dataclass

from loadertune.model.finding import Ban, Finding
from loadertune.model.machine import Node
from loadertune.model.settings import Settings
from loadertune.model.trial import Trial
from loadertune.model.units import counted, format_bytes
from loadertune.model.workload import PAGE_BYTES, SMALL_TENSOR_BYTES, Workload

HOW_TO_LIFT = {
    "out-of-memory": "",
    "shared-memory-limit": "docker run --shm-size=8g ...  # or: mount -o remount,size=8G /dev/shm",
    "descriptor-limit": "ulimit -n 65536",
}
_WORKER_BYTES = 12 << 20  # what a forked worker makes its own just by running
_PRIVATE_SHARE_OF_IMPORTS = 0.65
_MOST_LOOSE_BATCHES = 3  # with glibc and 11 MB samples, a worker's heap grew to this within ten batches
_MOST_PAGES_A_SAMPLE = 8
_BYTES_PER_INDEX = 48  # a shuffled epoch is a tensor, then a list of Python integers
_WORTH_PACKING = 100 << 20
_SAFE_SHARE = 0.85


@dataclass(frozen=True)
class Footprint:
    memory: int
    shared_memory: int
    descriptors: int  # in the busiest process


def footprint(
    settings: Settings, workload: Workload, trials: list[Trial], platform: str = "linux"
) -> Footprint:
    workers, batch, home = settings.num_workers, workload.batch, workload.residence
    # The consumer holds one batch while the next arrives.
    queued = min(
        workers * settings.prefetch_factor + 2, workload.batches + 1 + (workers if workload.stream else 0)
    )
    by_value = batch.small_tensors if "by-value" in settings.remedies else 0
    shared_tensors = batch.tensors - by_value
    shared = queued * (
        max(0, batch.shared_bytes - by_value * SMALL_TENSOR_BYTES) + shared_tensors * PAGE_BYTES
    )
    shared += workers * min(
        batch.shared_bytes, by_value * SMALL_TENSOR_BYTES
    )  # collated there, then copied out
    moved = home.tensors if settings.multiprocessing_context != "fork" else 0
    in_flight = queued * (2 if settings.pin_memory else 1)
    memory = home.imports + home.dataset + in_flight * batch.bytes + _kept_by_the_sampler(workload)
    if workers:
        memory += workers * _worker_bytes(settings, workload, trials)
    else:
        memory += _loose_samples(settings, workload) + _cached(settings, workload)

    # Batches that arrive early wait in the training process, each tensor with a descriptor.
    held = queued - settings.prefetch_factor + 1 if not settings.pin_memory else queued
    in_host = home.descriptors + 16 + 4 * workers
    in_worker = in_host + min(settings.prefetch_factor, workload.batches) * shared_tensors + batch.tensors
    descriptors = (
        max(in_host + max(held - 1, 2) * shared_tensors, in_worker) if platform == "linux" else in_host
    )
    return Footprint(memory, shared + moved, descriptors)


def _kept_by_the_sampler(workload: Workload) -> int:
    is_random = workload.shuffled or "Random" in workload.sampler
    return _BYTES_PER_INDEX * workload.batches * workload.batch_samples * workload.ranks if is_random else 0


def _loose_samples(settings: Settings, workload: Workload) -> int:
    """In a process that makes batches: the samples being collated, and freed ones that malloc keeps."""
    made = workload.batches / max(1, settings.num_workers)
    made *= workload.epochs if settings.persistent_workers or not settings.num_workers else 1
    return int(workload.batch.bytes * min(_MOST_LOOSE_BATCHES, made, 1 + made / 4))


def _samples_read(settings: Settings, workload: Workload) -> float:
    """The different samples that one process reads in its life."""
    workers, epoch = max(1, settings.num_workers), workload.batches * workload.batch_samples
    is_dealt_anew = settings.persistent_workers and (workload.shuffled or "Random" in workload.sampler)
    return epoch * (1 - (1 - 1 / workers) ** (workload.epochs if is_dealt_anew else 1))


def _cached(settings: Settings, workload: Workload) -> int:
    each = workload.batch.bytes / workload.batch_samples
    return int(_samples_read(settings, workload) * each) if workload.cache else 0


def _copied(samples: float, settings: Settings, workload: Workload, trials: list[Trial]) -> float:
    """Reading a Python object writes its reference count, and a forked worker then copies that whole page."""
    home, size = workload.residence, workload.batch_samples
    if settings.multiprocessing_context != "fork" or not home.python_objects:
        return 0.0
    each = float(min(home.objects_per_item, _MOST_PAGES_A_SAMPLE) * PAGE_BYTES)
    if workload.sampler == "SequentialSampler" and not workload.stream:  # a batch's objects are neighbours
        each = min(each, home.python_objects / (workload.batches * size) + each / size)
    seen = (
        (usage.private_bytes - 2 * (_WORKER_BYTES + workload.batch.bytes)) / usage.samples_read
        for trial in trials
        if (usage := trial.usage) and usage.samples_read and trial.settings.multiprocessing_context == "fork"
    )
    each = max(each, min(seen, default=0.0))  # a sample may read many items
    if workload.sampler == "SequentialSampler":
        return min(home.python_objects, samples * each)
    return home.python_objects * (1 - math.exp(-samples * each / home.python_objects))


def _worker_bytes(settings: Settings, workload: Workload, trials: list[Trial]) -> int:
    """What it held in the trials, less what it had copied by then, and all that it will copy."""
    home, own = workload.residence, float(_WORKER_BYTES)
    if settings.multiprocessing_context != "fork":
        own += max(0, home.dataset - home.tensors)
        own += 0 if "preload" in settings.remedies else home.imports * _PRIVATE_SHARE_OF_IMPORTS
    measured = [
        (usage.private_bytes or usage.worker_bytes / trial.settings.num_workers)
        - _copied(usage.samples_read, settings, workload, trials)
        for trial in trials
        if (usage := trial.usage)
        and trial.settings.multiprocessing_context == settings.multiprocessing_context
        and ("preload" in trial.settings.remedies) == ("preload" in settings.remedies)
    ]
    loose = _loose_samples(settings, workload)
    own = max(_WORKER_BYTES / 2 + loose, min(measured)) if measured else own + loose
    return int(
        own
        + _copied(_samples_read(settings, workload), settings, workload, trials)
        + _cached(settings, workload)
    )


def copied_objects(settings: Settings, workload: Workload, trials: list[Trial]) -> Finding | None:
    home, workers = workload.residence, settings.num_workers
    is_forked = settings.multiprocessing_context == "fork"
    each = (
        _copied(_samples_read(settings, workload), settings, workload, trials)
        if is_forked
        else home.python_objects
    )
    if workers * each < max(_WORTH_PACKING, (home.imports + home.dataset) / 4):
        return None
    how = "copies as it reads them" if is_forked else "holds a copy of"
    message = (
        f"`{home.container}` holds Python objects, which each worker {how}:"
        f" {format_bytes(workers * each)} in all with {counted(workers, 'worker')}. Pack them into one"
        f" NumPy array, which {'forked workers share' if is_forked else 'is far smaller'}:"
    )
    pack, unpack = (
        ("item.encode()", "{}.decode()") if home.holds_text else ("pickle.dumps(item)", "pickle.loads({})")
    )
    fix = (
        f"packed = numpy.array([{pack} for item in items])  # in __init__\n"
        f"item = {unpack.format('packed[i]')}  # in __getitem__; keep no list"
    )
    return Finding("copied-objects", message, fix=fix)


def exceeded(
    settings: Settings, workload: Workload, node: Node, max_memory: int | None, trials: list[Trial]
) -> Finding | None:
    if not settings.num_workers:
        return None
    machine, ranks = node.machine, len(node.ranks)
    each = footprint(settings, workload, trials, machine.rules_of)
    need = Footprint(each.memory * ranks, each.shared_memory * ranks, each.descriptors)
    ban = Ban(
        settings.num_workers,
        settings.num_workers,
        (settings.multiprocessing_context or "fork",),
        min_prefetch=settings.prefetch_factor,
    )
    where = f" for {counted(ranks, 'rank')} on {node.name}" * (workload.ranks > 1)
    start = f"With full queues, {settings}{where} would need"
    free = int(machine.memory_free * _SAFE_SHARE)
    if need.memory > min(free, max_memory or free):
        if max_memory and max_memory < free:
            allowed = f"--max-memory allows {format_bytes(max_memory)}. Raise it to search further."
        else:
            allowed = f"{machine.memory_limited_by} leaves {format_bytes(machine.memory_free)} free."
        return Finding(
            "memory-limit", f"{start} {format_bytes(need.memory)} of memory, and {allowed}", bans=(ban,)
        )
    if (
        machine.shared_memory_free is not None
        and need.shared_memory > machine.shared_memory_free * _SAFE_SHARE
    ):
        message = (
            f"{start} {format_bytes(need.shared_memory)} of shared memory, and"
            f" {format_bytes(machine.shared_memory_free)} is free."
        )
        return Finding("shared-memory-limit", message, fix=HOW_TO_LIFT["shared-memory-limit"], bans=(ban,))
    if machine.descriptor_limit is not None and need.descriptors > machine.descriptor_limit:
        message = f"{start} {need.descriptors:,} open files, and the limit is {machine.descriptor_limit:,}."
        return Finding("descriptor-limit", message, fix=HOW_TO_LIFT["descriptor-limit"], bans=(ban,))
    return None
