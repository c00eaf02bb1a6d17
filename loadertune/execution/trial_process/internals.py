"""Every private torch and multiprocessing name that we use. tests/test_internals.py fails when one moves."""

import argparse
import contextlib
import copy
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Thread
from typing import Any, cast

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info
from torch.utils.data._utils import fetch, signal_handling, worker

from loadertune.results import KEYWORDS, Settings
from loadertune.results.trial import JOIN_TIMEOUT

Loader = DataLoader[Any]


def keep_temporary_files_in(folder: str) -> None:
    """Moves multiprocessing's sockets only: TMPDIR belongs to the user's code."""
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = folder


def free_pinned_memory() -> None:
    """Only builds for CUDA have this, from torch 2.5."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()


class CallWhenUnpickled:
    """Sent in place of an index, it calls the function in the worker, which returns the real index.

    Wrapping the dataset instead would hide it from the user's `get_worker_info().dataset`.
    """

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def call_in_spawned_children(function: Callable[..., None], *arguments: Any) -> None:
    """Spawn and forkserver children call it once they have imported `__main__`, before their own work."""
    process: Any = multiprocessing.current_process()
    process._config[function.__name__] = CallWhenUnpickled(function, *arguments)


def call_first_in_spawned_children(function: Callable[..., None], *arguments: Any) -> None:
    """Before they import `__main__`."""
    spawn: Any = multiprocessing.spawn
    original = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: original(name) | {"": CallWhenUnpickled(function, *arguments)}


def stop_calling_in_spawned_children(function: Callable[..., None]) -> None:
    process: Any = multiprocessing.current_process()
    process._config.pop(function.__name__, None)


def share_by_file_system() -> None:
    """Here and in every worker, as on macOS."""
    strategies: Any = torch.multiprocessing
    strategies.set_sharing_strategy("file_system")
    call_in_spawned_children(strategies.set_sharing_strategy, "file_system")


def spawn_by_default() -> None:
    """As macOS and Windows do. Unlike set_start_method, it leaves the user's code free to choose another."""
    contexts: Any = multiprocessing.context
    contexts._default_context._default_context = multiprocessing.get_context("spawn")


def stop_forkserver() -> None:
    """A forkserver that outlives its trial hides its start from the next, and ignores a new preload list."""
    if module := sys.modules.get("multiprocessing.forkserver"):
        server = module._forkserver
        if server._forkserver_pid is not None:
            psutil.Process(server._forkserver_pid).kill()  # a polite stop waits for torch to unload
            server._stop()
        server.set_forkserver_preload(["__main__"])


@dataclass
class StartTimes:
    blocked: list[float] = field(default_factory=list)  # how long each Process.start() took
    pickling: float = 0.0  # CPU seconds of that


@contextlib.contextmanager
def timing_starts() -> Iterator[StartTimes]:
    reduction: Any = multiprocessing.reduction
    base: Any = multiprocessing.process.BaseProcess
    dump, start, times = reduction.dump, base.start, StartTimes()

    def timed_dump(*arguments: Any) -> None:
        began = time.thread_time()  # on Windows it writes into a pipe, and waits for the worker's imports
        dump(*arguments)
        times.pickling += time.thread_time() - began

    def timed_start(process: Any) -> None:
        began = time.perf_counter()
        start(process)
        times.blocked.append(time.perf_counter() - began)

    reduction.dump, base.start = timed_dump, timed_start
    try:
        yield times
    finally:
        reduction.dump, base.start = dump, start


def reconfigured(loader: Loader, arguments: dict[str, Any]) -> Loader:
    """A copy with other arguments. Tuned keywords that they leave out go back to torch's defaults."""
    twin = without_iterator(loader)
    reconfigure(twin, arguments)
    return twin


def reconfigure(loader: Loader, arguments: dict[str, Any]) -> None:
    defaults = {k.name: getattr(Settings, k.name) for k in KEYWORDS if hasattr(loader, k.name)}
    arguments = defaults | ({} if arguments["num_workers"] else {"prefetch_factor": None}) | arguments
    context = arguments.pop("multiprocessing_context")
    vars(loader).update(arguments)
    loader.multiprocessing_context = context  # a property, which needs num_workers


def is_end_of_construction(loader: Loader, attribute: str) -> bool:
    """Whether setting this attribute closes the loader's constructor, which torchdata's only imitates."""
    return attribute == "_DataLoader__initialized" and attribute not in vars(loader)


def settings_of(loader: Loader, default_context: str | None = None) -> Settings:
    values = {keyword.name: getattr(loader, keyword.name, None) for keyword in KEYWORDS}
    usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    context = loader.multiprocessing_context
    values["multiprocessing_context"] = context.get_start_method() if context else default_context or usual
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return Settings(**given)


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions


def holds_iterator(loader: Loader) -> bool:
    return vars(loader).get("_iterator") is not None


def without_iterator(loader: Loader) -> Loader:
    twin = copy.copy(loader)
    twin._iterator = None
    return twin


def with_sampler(loader: Loader, sampler: Any) -> Loader:
    twin, batches = without_iterator(loader), cast(Any, copy.copy(loader.batch_sampler))
    if batches is not None:
        batches.sampler = sampler
    vars(twin).update(sampler=sampler, batch_sampler=batches)
    return twin


def hook_iterators(
    starting: Callable[[Any, Loader], None], fetching: Callable[[Any, Callable[[], Any]], Any]
) -> Callable[[], None]:
    """Returns the undo. Hooking DataLoader.__iter__ instead would miss subclasses such as torchdata's."""
    base: Any = dataloader._BaseDataLoaderIter
    start, restart, take = base.__init__, base._reset, base.__next__

    def __init__(iterator: Any, loader: Loader) -> None:
        starting(iterator, loader)  # before any worker starts
        start(iterator, loader)

    def _reset(iterator: Any, loader: Loader, first_iter: bool = False) -> None:
        if not first_iter:  # of persistent workers
            starting(iterator, loader)
        restart(iterator, loader, first_iter)

    def undo() -> None:
        base.__init__, base._reset, base.__next__ = start, restart, take

    base.__init__, base._reset = __init__, _reset
    base.__next__ = lambda iterator: fetching(iterator, functools.partial(take, iterator))
    return undo


def start_no_workers(applies: Callable[[Loader], bool]) -> Callable[[], None]:
    """Such loaders get an iterator that can give no batch. Returns the undo."""
    kind: Any = DataLoader
    original = kind._get_iterator
    kind._get_iterator = lambda loader: (dataloader._BaseDataLoaderIter if applies(loader) else original)(
        loader
    )
    return lambda: setattr(kind, "_get_iterator", original)


def is_loader(thing: object) -> bool:
    return isinstance(thing, DataLoader)


def kept_iterators(loader: Loader) -> list[Any]:
    """Those of torch's that a subclass has stored, itself or in a generator or a thread."""
    held = [value for name, value in vars(loader).items() if name not in ("_iterator", "dataset")]
    for holder in list(held):
        frame = getattr(holder, "gi_frame", None) if inspect.isgenerator(holder) else None
        held += (
            frame.f_locals.values() if frame else vars(holder).values() if isinstance(holder, Thread) else ()
        )
    return [value for value in held if isinstance(value, dataloader._BaseDataLoaderIter)]


def as_plain(loader: Loader, indices: Any = None) -> Loader:
    """A DataLoader with a subclass's settings, and these indices if given."""
    plain: Loader = object.__new__(DataLoader)
    names = {*vars(DataLoader(cast(Any, [0]))), "pin_memory_device"} & set(vars(loader))
    vars(plain).update({name: vars(loader)[name] for name in names}, _iterator=None)
    vars(plain).update({} if indices is None else {index_sampler_name(loader): indices})
    return plain


def index_sampler(loader: Loader) -> Any:
    return loader._index_sampler


def index_sampler_name(loader: Loader) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def live_iterator(loader: Loader, iterator: object) -> Any:
    """torch's own iterator, where a subclass has wrapped it in a generator or an object."""
    candidates, generator = [iterator, loader._iterator], iterator
    while frame := getattr(generator, "gi_frame", None):
        candidates += frame.f_locals.values()
        generator = getattr(generator, "gi_yieldfrom", None)
    candidates += generator, *getattr(generator, "__dict__", {}).values()
    return next((candidate for candidate in candidates if hasattr(candidate, "_workers")), None)


def worker_pids(iterator: Any) -> tuple[int, ...]:
    return tuple(process.pid for process in getattr(iterator, "_workers", ()))


def is_plain(iterator: Any) -> bool:
    """torch's own, and not a subclass that may keep more for each worker."""
    return type(iterator) is dataloader._MultiProcessingDataLoaderIter


@contextlib.contextmanager
def using_only(iterator: Any, workers: int, prefetch_factor: int) -> Iterator[None]:
    """Between two epochs, makes a persistent iterator leave its other workers idle."""
    names = "_workers", "_index_queues", "_num_workers", "_prefetch_factor", "_workers_status"
    whole = {name: getattr(iterator, name) for name in names}
    iterator._workers, iterator._index_queues = iterator._workers[:workers], iterator._index_queues[:workers]
    iterator._num_workers, iterator._prefetch_factor = workers, prefetch_factor
    try:
        yield
    finally:
        vars(iterator).update(whole)


def drained(iterator: Any) -> bool:
    """Every batch that was asked for has been handed out."""
    return iterator is not None and bool(iterator._rcvd_idx >= iterator._send_idx)


def shut_down(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def abandon(iterator: Any) -> None:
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
    """Counts the workers whose exit torch waits out, without paying 5 s for each."""

    def __init__(self, known: bool) -> None:
        self.stalled = 0
        self.seconds_skipped = 0.0
        self.mid_stream = False  # a worker may then hang on to its unfinished iterator, as no real one does
        self._known, self._gave_up = known, False
        self._watched: set[int] = set()

    def watch(self, iterator: Any) -> None:
        for process in getattr(iterator, "_workers", ()):
            if process.pid not in self._watched:
                self._watched.add(process.pid)
                process.join = functools.partial(self._join, process)

    def _join(self, process: Any, timeout: float | None = None) -> None:
        del process.join  # later joins are torch's own
        if timeout is None:
            process.join()
            return
        wait_seconds = timeout
        if self.stalled or self._gave_up:
            wait_seconds = 0.01
        elif self._known or self.mid_stream:
            wait_seconds = 1.0
        if multiprocessing.connection.wait([process.sentinel], wait_seconds):
            process.join(timeout)
            return
        if self.mid_stream and not self.stalled and process.is_alive():
            self._gave_up = True
            self.seconds_skipped -= wait_seconds
        else:
            self._known = True
            self.stalled += 1
            self.seconds_skipped += JOIN_TIMEOUT - wait_seconds
        if process.is_alive():
            process.terminate()
        process.join = lambda timeout=None: None


def around_map_fetches(manager: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """For the rest of this process's life."""
    fetcher: Any = fetch._MapDatasetFetcher
    original = getattr(fetcher.fetch, "__wrapped__", fetcher.fetch)

    @functools.wraps(original)
    def managed(*arguments: Any) -> Any:
        with manager():
            return original(*arguments)

    fetcher.fetch = managed


def fetch_one(dataset: Any, batched: bool, index: Any) -> Any:
    """As a worker would, but only the first sample of the batch that the sampler's `index` stands for."""
    kind: Any = (
        fetch._IterableDatasetFetcher if isinstance(dataset, IterableDataset) else fetch._MapDatasetFetcher
    )
    return kind(dataset, batched, lambda fetched: fetched, False).fetch(list(index)[:1] if batched else index)


def stream_being_collated() -> Any:
    """From within a collate_fn, the iterator that its samples came from."""
    fetchers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((f.dataset_iter for f in fetchers if isinstance(f, fetch._IterableDatasetFetcher)), None)


def fake_worker_info(
    workers: int | None, dataset: Any = None, number: int | None = None, seed: int | None = None
) -> None:
    """Changes get_worker_info(). By default to the last worker but one, as the last may take a remainder."""
    info: Any = get_worker_info()
    if workers is None:
        worker._worker_info = None
        return
    number = workers - 2 if number is None else number
    base_seed, dataset = (info.seed - info.id, info.dataset) if info else (0, dataset)
    seed = base_seed + number if seed is None else seed  # as torch's are
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)
