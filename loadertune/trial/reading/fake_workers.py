"""Makes the dataset take this process for a worker with any id, count and seed.

How a stream is split shows best at worker counts that no machine could start, such as a million. A dataset
learns its place only from `get_worker_info()` and from the seeds, so we set those as a `FakeWorker` says.
`pose_as` changes the first, `become` also does the rest of a real worker's set-up, and `run_in_fake_workers`
does that in short-lived processes of their own.
"""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals, seeds

T = TypeVar("T")
# Runs in a new process. Its second argument turns that process into the worker, and returns its dataset.
Task = Callable[[FakeWorker, Callable[[], Any]], T]

_SEEDS_APART = 1_000_003  # The distance between the seeds of one epoch and those of the next.
_OTHER_SEEDS_APART = 7_777_777_777  # The distance between the seeds for two values of `other_seed`.
_POLL_SECONDS = 0.2


def pose_as(worker: FakeWorker, dataset: Any) -> int:
    """Makes `get_worker_info()` in this process describe this made-up worker, and returns its seed.

    Torch gives each worker the loader's base seed plus its id. A real worker keeps its loader's base seed.
    """
    seed = _SEEDS_APART * (1 + worker.epoch)
    real = get_worker_info()
    if real is not None:
        seed = real.seed - real.id
    seed += worker.id
    fields = {"id": worker.id, "num_workers": worker.num_workers, "seed": seed, "dataset": dataset}
    internals.fake_worker_info(fields)
    return seed


def stop_posing() -> None:
    """Undoes `pose_as`: makes `get_worker_info()` return None again, as it must in a main process."""
    internals.fake_worker_info(None)


def become(worker: FakeWorker, dataset: Any, worker_init_fn: Callable[[int], None] | None) -> None:
    """Sets this process up as torch would set up that made-up worker. This cannot be undone.

    It sets the thread count, `get_worker_info()` and the seeds, and calls `worker_init_fn`.
    """
    torch.set_num_threads(1)
    seed = pose_as(worker, dataset)
    seeds.seed_everything(seed + _OTHER_SEEDS_APART * worker.other_seed)
    if worker_init_fn is not None:
        worker_init_fn(worker.id)


def in_the_background(work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread for a read from the dataset that may never return, and returns the thread.

    The read's errors are dropped, since the data checks' ordinary passes report them.
    """

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def run_in_fake_workers(
    task: Task[T],
    loader: internals.Loader,
    workers: list[FakeWorker],
    context: str,
    seconds: float,
    while_waiting: Callable[[], None] = lambda: None,
) -> dict[FakeWorker, T]:
    """Runs the task in new processes that each pretend to be one of these workers, and returns the answers.

    This shows what the dataset does for any worker id and count, without a DataLoader. The processes run all
    at once. One that fails, or gives no answer within `seconds`, is left out. All are then killed.
    """
    start_method: Any = multiprocessing.get_context(context)
    processes = []
    waiting: dict[Any, FakeWorker] = {}
    answers = {}
    try:
        for worker in workers:
            our_end, their_end = start_method.Pipe(duplex=False)
            arguments = (task, worker, loader.dataset, loader.worker_init_fn, their_end)
            process = start_method.Process(target=_run_task, args=arguments, daemon=True)
            with their_end:
                process.start()
            processes.append(process)
            waiting[our_end] = worker

        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            while_waiting()
            ready: list[Any] = wait(list(waiting), _POLL_SECONDS)
            for pipe in ready:
                worker = waiting.pop(pipe)
                with pipe, contextlib.suppress(EOFError, OSError):
                    answers[worker] = pipe.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in waiting:
            pipe.close()
    return answers


def _run_task(
    task: Task[object],
    worker: FakeWorker,
    dataset: Any,
    worker_init_fn: Callable[[int], None] | None,
    pipe: Connection,
) -> None:
    """Runs the task in a process that pretends to be a worker, and sends back its answer unless it fails."""

    def start_worker() -> Any:
        """Sets this process up as the fake worker, and returns its copy of the dataset."""
        become(worker, dataset, worker_init_fn)
        return dataset

    with contextlib.suppress(Exception):
        pipe.send(task(worker, start_worker))
    # A read may still be going on in another thread, so an ordinary exit could wait forever.
    os._exit(0)
