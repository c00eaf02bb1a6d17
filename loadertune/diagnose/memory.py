"""Predicts a run's peak memory, shared memory and open files, and rules out what would not fit."""

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from loadertune.model.costs import Sharing
from loadertune.model.units import counted, format_bytes
from loadertune.remedies import changing_start, used_by, without_speed_ups
from loadertune.results import PICKLING, Ban, Finding, Node, Settings, Trial
from loadertune.results.workload import PAGE_BYTES, SMALL_TENSOR_BYTES, Workload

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
_POOLED_BUFFERS = 16  # the most that a worker has, each with a descriptor in the training process


@dataclass(frozen=True)
class Footprint:
    memory: int
    shared_memory: int
    descriptors: int  # in the busiest process

    def less(self, other: "Footprint") -> "Footprint":
        return Footprint(
            *(max(0, own - theirs) for own, theirs in zip(astuple(self), astuple(other), strict=True))
        )


def footprint(settings: Settings, workload: Workload, trials: list[Trial], platform: str) -> Footprint:
    workers, batch, held = settings.num_workers, workload.batch, workload.residence
    # The consumer holds one batch while the next arrives.
    in_an_epoch = workload.batches + workers * workload.stream
    queued = min(workers * settings.prefetch_factor + 2, in_an_epoch + 1)
    sharing = _sharing(settings, workload)
    by_value = sharing.copied_tensors
    shared_tensors = batch.tensors - by_value
    each = max(0, batch.shared_bytes - by_value * SMALL_TENSOR_BYTES) + shared_tensors * PAGE_BYTES
    shared = queued * each
    shared += workers * min(batch.shared_bytes, by_value * SMALL_TENSOR_BYTES)  # collated there first
    moved = held.tensors if settings.multiprocessing_context in PICKLING else 0
    in_flight = queued * (2 if settings.pin_memory else 1)
    by_remedies = sharing.cache_bytes + max(0, sharing.pooled_bytes - shared)
    shared = shared * bool(workers) + by_remedies
    memory = held.imports + held.dataset + in_flight * batch.bytes + by_remedies + sharing.kept_bytes
    if workload.has_random_sampler:
        memory += _BYTES_PER_INDEX * workload.batches * workload.batch_samples * workload.ranks
    if workers:
        memory += workers * _worker_bytes(settings, workload, trials)
    else:
        memory += _loose_samples(settings, workload) + _cached(settings, workload)

    # Batches that arrive early wait in the training process, each tensor with a descriptor.
    waiting = queued - settings.prefetch_factor + 1 if not settings.pin_memory else queued
    in_main = held.descriptors + 16 + 4 * workers
    in_worker = in_main + min(settings.prefetch_factor, workload.batches) * shared_tensors + batch.tensors
    in_main += workers * _POOLED_BUFFERS * bool(sharing.pooled_bytes)
    busiest = max(in_main + max(waiting - 1, 2) * shared_tensors, in_worker)
    descriptors = busiest if platform == "linux" else in_main
    return Footprint(memory, shared + moved, descriptors)


def _sharing(settings: Settings, workload: Workload) -> Sharing:
    return functools.reduce(
        lambda so_far, r: r.sharing(so_far, settings, workload), used_by(settings), Sharing()
    )


def _loose_samples(settings: Settings, workload: Workload) -> int:
    """In a process that makes batches: the samples being collated, and freed ones that malloc keeps."""
    made = workload.batches / max(1, settings.num_workers)
    made *= workload.epochs if settings.persistent_workers or not settings.num_workers else 1
    return int(workload.batch.bytes * min(_MOST_LOOSE_BATCHES, made, 1 + made / 4))


def _samples_read(settings: Settings, workload: Workload) -> float:
    """The different samples that one process reads in its life."""
    workers, epoch = max(1, settings.num_workers), workload.batches * workload.batch_samples
    is_dealt_anew = settings.persistent_workers and workload.has_random_sampler
    return epoch * (1 - (1 - 1 / workers) ** (workload.epochs if is_dealt_anew else 1))


def _cached(settings: Settings, workload: Workload) -> int:
    each = workload.batch.bytes / workload.batch_samples
    return int(_samples_read(settings, workload) * each) if workload.cache else 0


def _copied(samples: float, settings: Settings, workload: Workload, trials: list[Trial]) -> float:
    """Reading a Python object writes its reference count, and a forked worker then copies that whole page."""
    held, size = workload.residence, workload.batch_samples
    if settings.multiprocessing_context != "fork" or not held.python_objects:
        return 0.0
    each = float(min(held.objects_per_item, _MOST_PAGES_A_SAMPLE) * PAGE_BYTES)
    is_in_order = workload.sampler == "SequentialSampler"
    if is_in_order and not workload.stream:  # a batch's objects are neighbours
        each = min(each, held.python_objects / (workload.batches * size) + each / size)
    seen = (
        (usage.private_bytes - 2 * (_WORKER_BYTES + workload.batch.bytes)) / usage.samples_read
        for trial in trials
        if (usage := trial.usage) and usage.samples_read and trial.settings.multiprocessing_context == "fork"
    )
    each = max(each, min(seen, default=0.0))  # a sample may read many items
    if is_in_order:
        return min(held.python_objects, samples * each)
    return held.python_objects * (1 - math.exp(-samples * each / held.python_objects))


def _worker_bytes(settings: Settings, workload: Workload, trials: list[Trial]) -> int:
    """One worker's peak: its own memory, as measured if it was, plus the pages that it will copy."""
    held, own = workload.residence, float(_WORKER_BYTES)
    if settings.multiprocessing_context != "fork":
        own += max(0, held.dataset - held.tensors)
        own += 0 if _sharing(settings, workload).shares_imports else held.imports * _PRIVATE_SHARE_OF_IMPORTS
    measured = [
        (usage.private_bytes or usage.worker_bytes / trial.settings.num_workers)
        - _copied(usage.samples_read, settings, workload, trials)
        for trial in trials
        if (usage := trial.usage)
        and trial.settings.multiprocessing_context == settings.multiprocessing_context
        and changing_start(trial.settings) == changing_start(settings)
        and trial.settings == without_speed_ups(trial.settings)  # `sharing` adds what those take
    ]
    loose = _loose_samples(settings, workload)
    own = max(_WORKER_BYTES / 2 + loose, min(measured)) if measured else own + loose
    copied = _copied(_samples_read(settings, workload), settings, workload, trials)
    return int(own + copied + _cached(settings, workload))


def copied_objects(settings: Settings, workload: Workload, trials: list[Trial]) -> Finding | None:
    held, workers = workload.residence, settings.num_workers
    is_forked = settings.multiprocessing_context == "fork"
    copied = _copied(_samples_read(settings, workload), settings, workload, trials)
    each = copied if is_forked else held.python_objects
    if workers * each < max(_WORTH_PACKING, (held.imports + held.dataset) / 4):
        return None
    how = "copies as it reads them" if is_forked else "holds a copy of"
    message = (
        f"`{held.container}` holds Python objects, which each worker {how}:"
        f" {format_bytes(workers * each)} in all with {counted(workers, 'worker')}. Pack them into one"
        f" NumPy array of bytes, {'encoded' if held.holds_text else 'pickled'}, and keep no list:"
        f" {'forked workers share that' if is_forked else 'that is far smaller'}."
    )
    return Finding("copied-objects", message)


def exceeded(
    settings: Settings,
    workload: Workload,
    node: Node,
    max_memory: int | None,
    trials: list[Trial],
    others: Sequence[Footprint] = (),
) -> Finding | None:
    if not (settings.num_workers or settings.remedies):
        return None
    machine, ranks = node.machine, len(node.ranks)
    own = footprint(settings, workload, trials, machine.rules_of)
    each = Footprint(*map(sum, zip(*map(astuple, (own, *others)), strict=True)))
    need = Footprint(each.memory * ranks, each.shared_memory * ranks, each.descriptors)
    count, context = settings.num_workers, settings.multiprocessing_context or "fork"
    ban = Ban(count, count, (context,), min_prefetch=settings.prefetch_factor)
    ban = ban if settings == without_speed_ups(settings) else replace(ban, remedies=settings.remedies)
    where = f" for {counted(ranks, 'rank')} on {node.name}" * (workload.ranks > 1)
    where += " and the script's other loaders" * any(other.memory for other in others)
    start = f"With full queues, {settings}{where} would need"
    free = int(machine.memory_free * _SAFE_SHARE)
    if need.memory > min(free, max_memory or free):
        if max_memory and max_memory < free:
            allowed = f"--max-memory allows {format_bytes(max_memory)}. Raise it to search further."
        else:
            allowed = f"{machine.memory_limited_by} leaves {format_bytes(machine.memory_free)} free."
        message = f"{start} {format_bytes(need.memory)} of memory, and {allowed}"
        return Finding("memory-limit", message, bans=(ban,))
    shared_free = machine.shared_memory_free
    if shared_free is not None and need.shared_memory > shared_free * _SAFE_SHARE:
        needed, there = format_bytes(need.shared_memory), format_bytes(shared_free)
        message = f"{start} {needed} of shared memory, and {there} is free."
        return Finding("shared-memory-limit", message, fix=HOW_TO_LIFT["shared-memory-limit"], bans=(ban,))
    if machine.descriptor_limit is not None and need.descriptors > machine.descriptor_limit:
        message = f"{start} {need.descriptors:,} open files, and the limit is {machine.descriptor_limit:,}."
        return Finding("descriptor-limit", message, fix=HOW_TO_LIFT["descriptor-limit"], bans=(ban,))
    return None
