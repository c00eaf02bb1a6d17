"""The private parts of a DataLoader's iterator: finding it, following it, and ending its workers."""

import contextlib
import functools
import gc
import inspect
import multiprocessing.connection
import time
from collections.abc import Callable, Iterator
from threading import Thread
from typing import Any

from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import signal_handling

from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.trial import patches
from loadertune.trial.internals.loaders import Loader

# A worker that is expected to hang as it exits gets this many seconds to prove otherwise.
_SHORT_EXIT_WAIT = 1.0
_TOKEN_EXIT_WAIT = 0.01  # Once one worker has hung, the others get only this long.


def hook_iterators(
    starting: Callable[[Any, Loader], None], fetching: Callable[[Any, Callable[[], Any]], Any]
) -> patches.Undo:
    """Patches torch's loader iterators to report each pass and each batch, and returns the undo function.

    `starting` is called as each pass begins, before any worker starts. `fetching` replaces `next()`, and is
    given the iterator and a function that really fetches. Hooking `DataLoader.__iter__` instead would miss
    subclasses such as torchdata's.
    """
    base: Any = dataloader._BaseDataLoaderIter
    original_init = base.__init__
    original_reset = base._reset
    original_next = base.__next__

    def __init__(iterator: Any, loader: Loader) -> None:
        starting(iterator, loader)
        original_init(iterator, loader)

    def _reset(iterator: Any, loader: Loader, first_iter: bool = False) -> None:
        if not first_iter:  # Persistent workers begin another pass.
            starting(iterator, loader)
        original_reset(iterator, loader, first_iter)

    def __next__(iterator: Any) -> Any:
        return fetching(iterator, functools.partial(original_next, iterator))

    undo = contextlib.ExitStack()
    undo.callback(patches.replace(base, "__init__", __init__, "to see each pass over a loader begin"))
    undo.callback(patches.replace(base, "_reset", _reset, "to see persistent workers begin another pass"))
    undo.callback(patches.replace(base, "__next__", __next__, "to see each batch being fetched"))
    return undo.close


def start_no_workers(applies: Callable[[Loader], bool]) -> patches.Undo:
    """Gives the loaders for which `applies` is true an iterator that has no workers and can give no batch.

    This saves starting workers that would go unused, as when we construct a subclass that calls `iter()` in
    its constructor. It returns the function that undoes the patch.
    """
    original = DataLoader._get_iterator

    def _get_iterator(loader: Loader) -> Any:
        if applies(loader):
            return dataloader._BaseDataLoaderIter(loader)
        return original(loader)

    return patches.replace(DataLoader, "_get_iterator", _get_iterator, "to start no workers that go unused")


def kept_iterators(loader: Loader) -> list[Any]:
    """Returns the torch iterators that a DataLoader subclass holds, directly or in a generator or thread."""
    attributes = [value for name, value in vars(loader).items() if name not in ("_iterator", "dataset")]
    held = list(attributes)
    for holder in attributes:
        if inspect.isgenerator(holder) and holder.gi_frame:
            held += holder.gi_frame.f_locals.values()
        elif isinstance(holder, Thread):
            held += vars(holder).values()
    return [value for value in held if isinstance(value, dataloader._BaseDataLoaderIter)]


def disown_inherited_workers() -> None:
    """In a fork, marks every iterator as shut down. Shutting one down would end the parent's workers."""
    for thing in gc.get_objects():
        if issubclass(type(thing), dataloader._BaseDataLoaderIter) and hasattr(thing, "_workers"):
            thing._shutdown = True
            thing._workers = []


def live_iterator(loader: Loader, iterator: object) -> Any:
    """Returns torch's multi-process iterator behind `iter(loader)`, which a subclass may wrap, or None."""
    candidates = [iterator, loader._iterator]
    wrapper: Any = iterator
    while getattr(wrapper, "gi_frame", None):
        candidates += wrapper.gi_frame.f_locals.values()
        wrapper = getattr(wrapper, "gi_yieldfrom", None)
    candidates.append(wrapper)
    candidates += getattr(wrapper, "__dict__", {}).values()

    for candidate in candidates:
        if hasattr(candidate, "_workers"):
            return candidate
    return None


def worker_pids(iterator: Any) -> tuple[int, ...]:
    """Returns the process ids of an iterator's workers. There are none if it loads in-process."""
    return tuple(process.pid for process in getattr(iterator, "_workers", ()))


def is_plain(iterator: Any) -> bool:
    """Returns True for torch's own iterator with workers, but not for a subclass of it.

    A subclass may keep more state for each worker, which we would not know how to change.
    """
    return type(iterator) is dataloader._MultiProcessingDataLoaderIter


@contextlib.contextmanager
def using_only(iterator: Any, workers: int, prefetch_factor: int) -> Iterator[None]:
    """Makes a persistent iterator use only its first `workers` workers within the block.

    The others stay idle, so fewer workers can be timed without starting new ones. Enter and leave the block
    only between two epochs.
    """
    names = ("_workers", "_index_queues", "_num_workers", "_prefetch_factor", "_workers_status")
    with_all_workers = {name: getattr(iterator, name) for name in names}
    iterator._workers = iterator._workers[:workers]
    iterator._index_queues = iterator._index_queues[:workers]
    iterator._num_workers = workers
    iterator._prefetch_factor = prefetch_factor
    try:
        yield
    finally:
        vars(iterator).update(with_all_workers)


def drained(iterator: Any) -> bool:
    """Returns True if every batch that the workers were asked for has been handed out."""
    return iterator is not None and bool(iterator._rcvd_idx >= iterator._send_idx)


def shut_down(iterator: Any) -> None:
    """Ends an iterator's workers in torch's own orderly way, if it has any."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def time_shutdowns(report: Callable[[float], None]) -> patches.Undo:
    """Tells `report` how many seconds each shutdown of a loader's workers took."""
    iterator_class: Any = dataloader._MultiProcessingDataLoaderIter
    original = iterator_class._shutdown_workers

    def _shutdown_workers(iterator: Any) -> None:
        began = time.perf_counter()
        original(iterator)
        report(time.perf_counter() - began)

    return patches.replace(iterator_class, "_shutdown_workers", _shutdown_workers, "to time each shutdown")


def kill_workers(iterator: Any) -> None:
    """Ends the workers at once, without touching a lock that a dead one may hold."""
    if getattr(iterator, "_shutdown", True):
        return
    iterator._shutdown = True
    if iterator._worker_pids_set:
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for process in iterator._workers:
        process.kill()
    for process in iterator._workers:
        process.join()
    for queue in iterator._index_queues:
        queue.cancel_join_thread()
        queue.close()


class SlowExitCounter:
    """Counts the workers that hang as they exit, without waiting 5 s for each as torch does.

    It replaces each worker's `join` with a shorter wait, and adds up the time that this saved in
    `seconds_skipped`, so that a trial can still report what the shutdown would have taken.
    """

    def __init__(self, known: bool) -> None:
        """`known` says that such workers have hung at exit before, so a short wait is proof enough."""
        self.stalled = 0
        self.seconds_skipped = 0.0
        # A worker whose stream we cut short may hang on to its unfinished iterator, as no real one does.
        self.mid_stream = False
        self._known = known
        self._gave_up = False
        self._watched_pids: set[int] = set()

    def watch(self, iterator: Any) -> None:
        """Patches the next `join` of each worker, to count one that hangs at exit without waiting it out."""
        for process in getattr(iterator, "_workers", ()):
            if process.pid not in self._watched_pids:
                self._watched_pids.add(process.pid)
                join = functools.partial(self._join, process)
                patches.replace(process, "join", join, "to count slow exits without waiting them out")

    def _join(self, process: Any, timeout: float | None = None) -> None:
        """Replaces `process.join`. It waits briefly for a worker's exit, and terminates one that hangs."""
        del process.join  # Later joins are torch's own.
        if timeout is None:
            process.join()
            return
        wait_seconds = timeout
        if self.stalled or self._gave_up:
            wait_seconds = _TOKEN_EXIT_WAIT
        elif self._known or self.mid_stream:
            wait_seconds = _SHORT_EXIT_WAIT
        has_exited = multiprocessing.connection.wait([process.sentinel], wait_seconds)
        if has_exited:
            process.join(timeout)
            return

        if self.mid_stream and not self.stalled and process.is_alive():
            # Only our cutting the stream short made it hang, so the wait is not a cost of real training.
            self._gave_up = True
            self.seconds_skipped -= wait_seconds
        else:
            self._known = True
            self.stalled += 1
            self.seconds_skipped += JOIN_TIMEOUT - wait_seconds
        if process.is_alive():
            process.terminate()
        patches.replace(process, "join", lambda timeout=None: None, "to wait no longer for a stalled worker")
