"""Predicts a run's peak memory, shared memory and open files, and rules out what would not fit.

A trial is too short to reach a run's peak: queues are full only while training is the slower side, and forked
workers copy pages for as long as they read new samples. So `footprint` adds the peak up from the size of a
batch and what the dataset holds, and uses measurements only to correct the size of a worker. `exceeded`
compares that with a machine's limits. Remedies say what they add or save through `Sharing`.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadertune.checks.judging import descriptors
from loadertune.findings.failures import OUT_OF_MEMORY
from loadertune.findings.machine import COPIED_OBJECTS, DESCRIPTOR_LIMIT, MEMORY_LIMIT, SHARED_MEMORY_LIMIT
from loadertune.remedies import changing_start, used_by, without_speed_ups
from loadertune.remedies.costs import Sharing
from loadertune.results import PICKLING, Ban, Finding, Machine, MemoryInUse, Node, Settings, Start, Trial
from loadertune.results.workload import PAGE_BYTES, SMALL_TENSOR_BYTES, Workload
from loadertune.units import counted, format_bytes

_WORKER_BYTES = 12 << 20  # A forked worker makes this much memory its own just by running.
_PRIVATE_SHARE_OF_IMPORTS = 0.65  # The rest of a spawned worker's imports is shared library code.
# A worker's heap holds at most this many batches' worth of samples. With glibc and 11 MB samples, it grew to
# that size within ten batches.
_MOST_LOOSE_BATCHES = 3
_BATCHES_TO_GROW_BY_ONE = 4  # The heap grows by one batch's worth for each this many batches that are made.
_MOST_PAGES_A_SAMPLE = 8  # One item's Python objects are taken to lie on no more pages than this.
_BYTES_PER_INDEX = 48  # A shuffled epoch is a tensor, and then a list of Python integers.
_WORTH_PACKING = 100 << 20  # Workers' copies of Python objects get no note below this many bytes.
_SAFE_SHARE = 0.85  # Loading may take this share of the memory that is free.


def _how_to_get_shared_memory(needed: int = 0) -> str:
    """Returns commands that make /dev/shm 8 GB, or larger if that would not hold `needed` bytes."""
    gigabytes = max(8, math.ceil(needed / _SAFE_SHARE / 2**30))
    return f"docker run --shm-size={gigabytes}g ...  # or: mount -o remount,size={gigabytes}G /dev/shm"


# For each failure in which the machine ran out of something, this is the command that raises the limit.
HOW_TO_LIFT = {
    OUT_OF_MEMORY.code: "",
    SHARED_MEMORY_LIMIT.code: _how_to_get_shared_memory(),
    DESCRIPTOR_LIMIT.code: descriptors.how_to_get(0, sys.platform),
}


@dataclass(frozen=True)
class Footprint:
    """The peak memory, shared memory and open files of one rank's loading. Memory is in bytes."""

    memory: int
    shared_memory: int
    descriptors: int  # The open files of the process that has the most.

    def plus(self, other: "Footprint") -> "Footprint":
        """Returns the footprint of two loaders that exist at the same time."""
        return Footprint(
            memory=self.memory + other.memory,
            shared_memory=self.shared_memory + other.shared_memory,
            descriptors=self.descriptors + other.descriptors,
        )

    def less(self, other: "Footprint") -> "Footprint":
        """Returns this footprint minus the other, with each figure at least zero."""
        return Footprint(
            memory=max(0, self.memory - other.memory),
            shared_memory=max(0, self.shared_memory - other.shared_memory),
            descriptors=max(0, self.descriptors - other.descriptors),
        )


def footprint(settings: Settings, workload: Workload, trials: list[Trial], platform: str) -> Footprint:
    """Predicts the peak memory, shared memory and open files of one rank, when its queues are full."""
    held = workload.residence
    sharing = _sharing(settings, workload)
    queued = _queued_batches(settings, workload)

    shared_by_batches = _shared_by_batches(settings, workload, sharing)
    shared_by_remedies = max(0, sharing.pooled_bytes - shared_by_batches)
    shared_memory = shared_by_remedies
    if settings.num_workers > 0:
        shared_memory += shared_by_batches
    if settings.multiprocessing_context in PICKLING:
        shared_memory += held.tensors  # Pickling a tensor for a worker moves it to shared memory.

    copies_of_a_batch = 2 if settings.pin_memory else 1
    memory = held.imports + held.dataset
    memory += queued * copies_of_a_batch * workload.batch.bytes
    memory += shared_by_remedies + sharing.kept_bytes + sharing.reserved_bytes
    if workload.has_random_sampler:
        memory += _BYTES_PER_INDEX * workload.batches * workload.batch_samples * workload.ranks
    if settings.num_workers > 0:
        memory += settings.num_workers * _worker_bytes(settings, workload, trials)
    else:
        memory += _loose_samples(settings, workload) + _kept_by_the_dataset(settings, workload)

    open_files = descriptors.most_open(settings, workload, sharing, queued, platform)
    return Footprint(memory, shared_memory, open_files)


def _sharing(settings: Settings, workload: Workload) -> Sharing:
    """Returns the memory and open files that these settings' remedies (extra code) add or save in all."""
    sharing = Sharing()
    for remedy in used_by(settings):
        sharing = remedy.sharing(sharing, settings, workload)
    return sharing


def _queued_batches(settings: Settings, workload: Workload) -> int:
    """Returns the most batches that exist at once. Training holds one of them while the next arrives."""
    in_an_epoch = workload.batches
    if workload.stream:
        in_an_epoch += settings.num_workers  # Each worker may end with a short batch.
    prefetched = settings.num_workers * settings.prefetch_factor
    return min(prefetched + 2, in_an_epoch + 1)


def _shared_by_batches(settings: Settings, workload: Workload, sharing: Sharing) -> int:
    """Returns the bytes of shared memory that the workers' batches take when the queues are full."""
    batch = workload.batch
    copied_bytes = min(batch.shared_bytes, sharing.copied_tensors * SMALL_TENSOR_BYTES)
    shared_tensors = batch.tensors - sharing.copied_tensors
    one_batch = batch.shared_bytes - copied_bytes + shared_tensors * PAGE_BYTES
    # A worker collates even the tensors that it will send as copies into shared memory first.
    being_collated = settings.num_workers * copied_bytes
    return _queued_batches(settings, workload) * one_batch + being_collated


def _loose_samples(settings: Settings, workload: Workload) -> int:
    """Returns the bytes of the samples that one process is collating, or has freed but malloc keeps."""
    batches_made = workload.batches / max(1, settings.num_workers)
    if settings.persistent_workers or settings.num_workers == 0:
        batches_made *= workload.epochs
    loose_batches = min(_MOST_LOOSE_BATCHES, batches_made, 1 + batches_made / _BATCHES_TO_GROW_BY_ONE)
    return int(workload.batch.bytes * loose_batches)


def _samples_read(settings: Settings, workload: Workload) -> float:
    """Returns how many different samples one worker, or else the main process, reads in its life."""
    samples = workload.batches * workload.batch_samples
    deals = 1
    if settings.persistent_workers and workload.has_random_sampler:
        deals = workload.epochs  # Each epoch deals the samples to the workers anew.
    chance_to_miss_a_sample = 1 - 1 / max(1, settings.num_workers)
    return samples * (1 - chance_to_miss_a_sample**deals)


def _kept_by_the_dataset(settings: Settings, workload: Workload) -> int:
    """Returns the bytes that one process's copy of the dataset gathers, if it keeps what it has loaded."""
    if not workload.cache:
        return 0
    sample_bytes = workload.batch.bytes / workload.batch_samples
    return int(_samples_read(settings, workload) * sample_bytes)


def _copied_on_read(samples: float, settings: Settings, workload: Workload, trials: list[Trial]) -> float:
    """Returns the bytes that a forked worker copies by reading this many samples.

    Reading a Python object writes its reference count, and the worker then copies that whole page.
    """
    held = workload.residence
    if settings.multiprocessing_context != "fork" or not held.python_objects:
        return 0.0

    per_sample = float(min(held.objects_per_item, _MOST_PAGES_A_SAMPLE) * PAGE_BYTES)
    is_in_order = workload.sampler == "SequentialSampler"
    if is_in_order and not workload.stream:
        # The objects of a batch are neighbours, so they share their pages.
        own_bytes = held.python_objects / (workload.batches * workload.batch_samples)
        per_sample = min(per_sample, own_bytes + per_sample / workload.batch_samples)
    # A sample may read many items, which only a trial shows.
    per_sample = max(per_sample, _measured_copy_per_sample(workload, trials))

    touched = samples * per_sample
    if is_in_order:
        return min(held.python_objects, touched)
    # Random reads land more and more often on a page that has been copied already.
    return held.python_objects * (1 - math.exp(-touched / held.python_objects))


def _measured_copy_per_sample(workload: Workload, trials: list[Trial]) -> float:
    """Returns the bytes that a forked worker was measured to copy for each sample that it read, or 0.

    This is the smallest figure of any trial, after subtracting twice what a worker and one batch usually
    take.
    """
    usual_bytes = 2 * (_WORKER_BYTES + workload.batch.bytes)
    growths = []
    for trial in trials:
        usage = trial.usage
        if usage and usage.samples_read and trial.settings.multiprocessing_context == "fork":
            growths.append((usage.private_bytes - usual_bytes) / usage.samples_read)
    return min(growths, default=0.0)


def _worker_bytes(settings: Settings, workload: Workload, trials: list[Trial]) -> int:
    """Returns one worker's peak memory: its own size, measured or guessed, plus what reading adds to it."""
    loose = _loose_samples(settings, workload)
    measured = _measured_worker_bytes(settings, workload, trials)
    if measured is None:
        own = _guessed_worker_bytes(settings, workload) + loose
    else:
        own = max(measured, _WORKER_BYTES / 2 + loose)
    copied = _copied_on_read(_samples_read(settings, workload), settings, workload, trials)
    return int(own + copied + _kept_by_the_dataset(settings, workload))


def _guessed_worker_bytes(settings: Settings, workload: Workload) -> float:
    """Returns an estimate of a worker's private memory, for use until a trial has measured it."""
    if settings.multiprocessing_context == "fork":
        return _WORKER_BYTES
    return _bare_worker_bytes(settings, workload) + _unpickled_bytes(workload)


def _bare_worker_bytes(settings: Settings, workload: Workload) -> float:
    """Returns the bytes of a worker that was not forked, before it has the user's code and dataset."""
    if _sharing(settings, workload).shares_imports:
        return _WORKER_BYTES
    return _WORKER_BYTES + workload.residence.imports * _PRIVATE_SHARE_OF_IMPORTS


def _unpickled_bytes(workload: Workload) -> int:
    """Returns what the user's code and dataset add to a worker that was not forked."""
    held = workload.residence
    if held.unpickled:
        return held.unpickled
    at_most = max(0, held.dataset - held.tensors)
    if workload.site is None:
        return at_most
    # A script's process also holds its model, its optimizer and a device's context, which no worker gets.
    return min(at_most, held.python_objects + held.arrays)


def with_a_measured_worker(start: Start, workload: Workload) -> MemoryInUse:
    """Returns the workload's memory figures, updated with a spawned worker's size as measured in `start`.

    The figures are unchanged if the worker was forked, or was not measured.
    """
    held = workload.residence
    if start.settings.multiprocessing_context not in PICKLING or not start.private_bytes:
        return held
    unpickled = int(start.private_bytes - _bare_worker_bytes(start.settings, workload))
    return replace(held, unpickled=max(1, unpickled, held.unpickled))


def with_the_smallest_worker(workload: Workload) -> Workload:
    """Returns the workload, assuming that the dataset adds nothing to a spawned worker's memory.

    A size that has been measured is kept. Settings that exceed a limit even on this assumption are not worth
    a measurement.
    """
    held = workload.residence
    unpickled = held.unpickled or 1  # This is one byte, since 0 stands for "not measured".
    return workload.but(residence=replace(held, unpickled=unpickled))


def _measured_worker_bytes(settings: Settings, workload: Workload, trials: list[Trial]) -> float | None:
    """Returns the smallest measured size of a worker that was started like these, or None if there is none.

    The pages that the worker had copied by reading are subtracted, since they are predicted separately.
    """
    sizes = []
    for trial in trials:
        usage = trial.usage
        if usage is None or trial.settings.multiprocessing_context != settings.multiprocessing_context:
            continue
        if changing_start(trial.settings) != changing_start(settings):
            continue
        if trial.settings != without_speed_ups(trial.settings):
            continue  # `Sharing` adds what speed-ups take, so this trial would count it twice.
        size = usage.private_bytes or usage.worker_bytes / trial.settings.num_workers
        sizes.append(size - _copied_on_read(usage.samples_read, settings, workload, trials))
    return min(sizes, default=None)


def copied_objects(settings: Settings, workload: Workload, trials: list[Trial]) -> Finding | None:
    """Returns a note if the workers' copies of the dataset's Python objects take much memory."""
    held = workload.residence
    if settings.multiprocessing_context == "fork":
        per_worker = _copied_on_read(_samples_read(settings, workload), settings, workload, trials)
        how = "copies as it reads them"
        benefit = "forked workers share that"
    else:
        per_worker = held.python_objects
        how = "holds a copy of"
        benefit = "that is far smaller"
    total = settings.num_workers * per_worker
    if total < max(_WORTH_PACKING, (held.imports + held.dataset) / 4):
        return None

    packed = "encoded" if held.holds_text else "pickled"
    message = (
        f"`{held.container}` holds Python objects, which each worker {how}:"
        f" {format_bytes(total)} in all with {counted(settings.num_workers, 'worker')}. Pack them into one"
        f" NumPy array of bytes, {packed}, and keep no list: {benefit}."
    )
    return COPIED_OBJECTS.finding(message)


def exceeded(
    settings: Settings,
    workload: Workload,
    node: Node,
    max_memory: int | None,
    trials: list[Trial],
    others: Sequence[Footprint] = (),
) -> Finding | None:
    """Returns a finding if the settings need more memory, shared memory or open files than the node has.

    Only the first such limit is reported. `others` are the peak needs of a script's other loaders, which
    exist at the same time.
    """
    if settings.num_workers == 0 and not settings.remedies:
        return None
    machine = node.machine
    one_rank = footprint(settings, workload, trials, machine.rules_of)
    for other in others:
        one_rank = one_rank.plus(other)
    ranks = len(node.ranks)
    memory = one_rank.memory * ranks
    shared_memory = one_rank.shared_memory * ranks
    open_files = one_rank.descriptors  # Their limit is for each process.

    subject = f"With full queues, {settings}"
    if workload.ranks > 1:
        subject += f" for {counted(ranks, 'rank')} on {node.name}"
    if any(other.memory or other.descriptors for other in others):
        subject += " and the script's other loaders"
    bans = (_ban_on(settings),)

    most_memory, limited_by = _memory_limit(machine, max_memory)
    if memory > most_memory:
        message = f"{subject} would need {format_bytes(memory)} of memory, and {limited_by}"
        return MEMORY_LIMIT.finding(message, bans=bans)

    shared_free = machine.shared_memory_free
    if shared_free is not None and shared_memory > shared_free * _SAFE_SHARE:
        message = (
            f"{subject} would need {format_bytes(shared_memory)} of shared memory, and"
            f" {format_bytes(shared_free)} is free."
        )
        fix = _how_to_get_shared_memory(shared_memory)
        return SHARED_MEMORY_LIMIT.finding(message, fix=fix, bans=bans)

    if machine.descriptor_limit is not None and open_files > machine.descriptor_limit:
        message = (
            f"{subject} would need {open_files:,} open files, and {descriptors.about_the_limit(machine)}"
        )
        if descriptors.loses_more_each_epoch(settings, workload, machine.rules_of):
            message += f" {descriptors.about_restarts(workload)}"
            bans = (replace(bans[0], persistent=False),)
        fix = descriptors.how_to_get(open_files, machine.rules_of)
        return DESCRIPTOR_LIMIT.finding(message, fix=fix, bans=bans)
    return None


def _memory_limit(machine: Machine, max_memory: int | None) -> tuple[int, str]:
    """Returns the bytes that loading may take, and the end of a sentence that says what sets that limit."""
    usable = int(machine.memory_free * _SAFE_SHARE)
    if max_memory and max_memory < usable:
        return max_memory, f"--max-memory allows {format_bytes(max_memory)}. Raise it to search further."
    return usable, f"{machine.memory_limited_by} leaves {format_bytes(machine.memory_free)} free."


def _ban_on(settings: Settings) -> Ban:
    """Returns a ban on this worker count and start method, with queues that are at least as long."""
    ban = Ban(
        min_workers=settings.num_workers,
        max_workers=settings.num_workers,
        contexts=(settings.multiprocessing_context or "fork",),
        min_prefetch=settings.prefetch_factor,
    )
    if settings != without_speed_ups(settings):
        # The same loader may fit without its speed-ups.
        return replace(ban, remedies=settings.remedies)
    return ban
