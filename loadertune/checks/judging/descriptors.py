"""Predicts the most files that a run will have open in one process.

That depends on how torch shares a batch's tensors. Under file_descriptor, the default on Linux, each queued
tensor is an open file. Under file_system, the only strategy on macOS, none is. But there each worker that is
not forked starts a torch_shm_manager, and the training process keeps a socket to it for good. Workers that
restart in each epoch therefore run out late in a run, long after any trial has ended.
"""

from loadertune.machine.descriptors import MAC_LIMIT
from loadertune.options import DEFAULT_EPOCHS
from loadertune.remedies.costs import Sharing
from loadertune.results import PICKLING, Machine, Settings, Workload
from loadertune.units import counted

# These are the files that the training process opens for a DataLoader, and for each of its workers.
_FOR_A_LOADER = 16
_FOR_A_WORKER = 4
_FOR_A_WORKER_ON_A_MAC = 8  # There, each semaphore of the worker's queue is a descriptor too.
_EPOCHS_OF_A_LONG_RUN = 100
# The suggested `ulimit -n` is at least this high.
_ROOMY_LIMIT = 65536
_ROOMY_LIMIT_ON_A_MAC = 10240  # Some versions of macOS refuse more.


def most_open(settings: Settings, workload: Workload, sharing: Sharing, queued: int, platform: str) -> int:
    """Returns the most files that the training process, or any one worker, will have open at once.

    `queued` is the number of batches that exist at the same time. `sharing` says what remedies (extra code in
    the answer) change: the files that they open, and the tensors that they keep out of shared memory.
    """
    if settings.num_workers == 0:
        return workload.residence.descriptors + sharing.descriptors

    for_a_worker = _FOR_A_WORKER_ON_A_MAC if platform == "darwin" else _FOR_A_WORKER
    inherited = workload.residence.descriptors + _FOR_A_LOADER + for_a_worker * settings.num_workers
    in_training = inherited + sharing.descriptors + sockets_left_open(settings, workload, platform)
    if not _tensors_are_open_files(settings, workload, platform):
        return in_training

    # A batch's tensors are open files in the training process once it has taken that batch from the workers'
    # queue. Batches that arrive out of order are kept there until their turn.
    shared_tensors = workload.batch.tensors - sharing.copied_tensors
    waiting = queued
    if not settings.pin_memory:
        # Without a pinning thread, the queue is read only until the next batch in order arrives. The worker
        # that makes that batch sends its other `prefetch_factor - 1` batches after it, so those are not
        # taken yet. A pinning thread takes every batch as soon as it is sent.
        waiting -= settings.prefetch_factor - 1
    held_batches = max(waiting - 1, 2)  # Training holds one batch while the next arrives.
    in_training += held_batches * shared_tensors

    # A worker holds the batches that it has not yet sent, and the batch that it is making.
    unsent = min(settings.prefetch_factor, workload.batches)
    in_a_worker = inherited + unsent * shared_tensors + workload.batch.tensors
    return max(in_training, in_a_worker)


def _tensors_are_open_files(settings: Settings, workload: Workload, platform: str) -> bool:
    """Returns True if each tensor that a worker sends takes a file descriptor, as on Linux by default."""
    if platform != "linux":
        return False
    # Only a forked worker is sure to have the strategy that the user chose in the training process.
    return not workload.shares_by_file_system or settings.multiprocessing_context != "fork"


def sockets_left_open(settings: Settings, workload: Workload, platform: str) -> int:
    """Returns how many sockets to torch_shm_manager processes stay open in the training process.

    Under file_system sharing, each worker that sends a tensor leaves one such socket open for good.
    """
    if not _has_managers(workload, platform):
        return 0
    senders = min(settings.num_workers, workload.batches)
    if loses_more_each_epoch(settings, workload, platform):
        return senders * _epochs_to_last(workload)
    return senders


def loses_more_each_epoch(settings: Settings, workload: Workload, platform: str) -> bool:
    """Returns True if each epoch leaves more sockets open in the training process.

    That happens if spawn or forkserver workers restart in each epoch, and each starts a torch_shm_manager.
    Forked workers of later epochs inherit a manager instead.
    """
    if settings.persistent_workers or workload.workers_persist or workload.epochs == 1:
        return False
    return settings.multiprocessing_context in PICKLING and _has_managers(workload, platform)


def _has_managers(workload: Workload, platform: str) -> bool:
    """Returns True if workers share tensors through torch_shm_manager, as under file_system sharing."""
    if platform == "win32" or workload.batch.tensors == 0:
        return False
    return platform == "darwin" or workload.shares_by_file_system


def _epochs_to_last(workload: Workload) -> int:
    """Returns the number of epochs for which the run must stay within its limit of open files.

    If the user gave no number, a long run is assumed. The default is good enough to compare speeds, but a
    longer run must not crash.
    """
    if workload.epochs == DEFAULT_EPOCHS and not workload.epochs_from:
        return _EPOCHS_OF_A_LONG_RUN
    return workload.epochs


def about_restarts(workload: Workload) -> str:
    """Returns sentences that explain why workers that restart in each epoch run out of open files."""
    epochs = _epochs_to_last(workload)
    text = (
        "Under file_system sharing, the only kind on macOS, each worker that starts leaves a file open, and"
        f" these start again in each of {counted(epochs, 'epoch')}."
    )
    if epochs != workload.epochs:
        text += " That allows for a long run: give --epochs if yours has another length."
    return f"{text} Persistent workers start only once."


def about_the_limit(machine: Machine) -> str:
    """Returns the end of a sentence that names this machine's limit on open files."""
    is_emulated = machine.rules_of == "darwin" and machine.platform != "darwin"
    if is_emulated and machine.descriptor_limit == MAC_LIMIT:
        return f"a Mac's limit is {MAC_LIMIT}."
    return f"the limit is {machine.descriptor_limit:,}."


def how_to_get(needed: int, platform: str) -> str:
    """Returns a `ulimit` command that allows at least `needed` open files."""
    roomy = _ROOMY_LIMIT_ON_A_MAC if platform == "darwin" else _ROOMY_LIMIT
    return f"ulimit -n {max(roomy, needed)}"
