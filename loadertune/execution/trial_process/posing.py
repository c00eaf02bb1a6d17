"""Processes of our own that the dataset takes for workers, with any id, count and seed that a check needs."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from loadertune.execution.trial_process import internals, seeds
from loadertune.model.reading import Pose

T = TypeVar("T")
_SEEDS_APART = 1_000_003  # from one epoch to the next


@dataclass
class Poser:
    """In the new process."""

    dataset: Any
    worker_init: Callable[[int], None] | None
    pose: Pose

    def become_a_worker(self) -> None:
        pose = self.pose
        seed = _SEEDS_APART * (1 + pose.epoch) + (0 if pose.has_first_seed else pose.id)
        torch.set_num_threads(1)
        seeds.seed_everything(seed)
        internals.fake_worker_info(pose.workers, self.dataset, pose.id, seed)
        if self.worker_init:
            self.worker_init(pose.id)


def in_the_background(work: Callable[[], object]) -> threading.Thread:
    """For reads that may never return. What they raise is the other checks' to report."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def run_posed(
    task: Callable[[Poser], T],
    loader: internals.Loader,
    poses: list[Pose],
    context: str,
    seconds: float,
    while_waiting: Callable[[], None] = lambda: None,
) -> dict[Pose, T]:
    """All at once. A pose that gives no answer in time is left out."""
    method: Any = multiprocessing.get_context(context)
    waiting: dict[Any, Pose] = {}
    answers, started = {}, []
    try:
        for pose in poses:
            ours, theirs = method.Pipe(duplex=False)
            poser = Poser(loader.dataset, loader.worker_init_fn, pose)
            process = method.Process(
                target=_answer, args=(functools.partial(task, poser), theirs), daemon=True
            )
            with theirs:
                process.start()
            started.append(process)
            waiting[ours] = pose
        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            while_waiting()
            ready: list[Any] = wait(list(waiting), 0.2)
            for pipe in ready:
                with pipe, contextlib.suppress(EOFError, OSError):
                    pose = waiting.pop(pipe)
                    answers[pose] = pipe.recv()
    finally:
        for process in started:
            process.kill()
            process.join()
        for pipe in waiting:
            pipe.close()
    return answers


def _answer(task: Callable[[], object], pipe: Connection) -> None:
    with contextlib.suppress(Exception):
        pipe.send(task())
    os._exit(0)  # the read may still be going on
