"""What a setting would need with its queues full and a slow consumer, worked out before it is run."""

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
_WORKER_BYTES = 16 << 20
_PRIVATE_SHARE_OF_IMPORTS = 0.65
_PAGES_COPIED_BY_A_SAMPLE = 8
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
    memory = home.imports + home.dataset + queued * batch.bytes * (2 if settings.pin_memory else 1)
    memory += workers * _worker_bytes(settings, workload, trials)

    # Batches that arrive early wait in the training process, each tensor with a descriptor.
    held = queued - settings.prefetch_factor + 1 if not settings.pin_memory else queued
    in_host = home.descriptors + 16 + 4 * workers
    in_worker = in_host + min(settings.prefetch_factor, workload.batches) * shared_tensors + batch.tensors
    descriptors = (
        max(in_host + max(held - 1, 2) * shared_tensors, in_worker) if platform == "linux" else in_host
    )
    return Footprint(memory, shared + moved, descriptors)


def _worker_bytes(settings: Settings, workload: Workload, trials: list[Trial]) -> int:
    home, workers = workload.residence, max(1, settings.num_workers)
    samples = workload.batches * (workload.batch_size or 1) / workers
    samples *= workload.epochs if settings.persistent_workers else 1
    if settings.multiprocessing_context == "fork":
        growth = min(home.python_objects, samples * _PAGES_COPIED_BY_A_SAMPLE * PAGE_BYTES)  # copied on read
        own = 0.0
    else:
        growth = 0
        own = max(0, home.dataset - home.tensors)
        own += 0 if "preload" in settings.remedies else home.imports * _PRIVATE_SHARE_OF_IMPORTS
    if workload.cache:
        growth += (
            min(samples, workload.samples or samples) * workload.batch.bytes / (workload.batch_size or 1)
        )
    measured = [
        (trial.usage.host_bytes + trial.usage.worker_bytes - home.imports - home.dataset)
        / trial.settings.num_workers
        for trial in trials
        if trial.usage
        and trial.settings.multiprocessing_context == settings.multiprocessing_context is not None
        and ("preload" in trial.settings.remedies) == ("preload" in settings.remedies)
    ]
    return int(max(_WORKER_BYTES + own + workload.batch.bytes, min(measured, default=0)) + growth)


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
