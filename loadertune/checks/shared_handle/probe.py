"""Finds the files and sockets that forked workers share with the trial process.

A forked worker shares each open file's position with its parent, so the trial process sees the position move
while the workers read. A shared socket must be found before any worker uses it, since one stray request
garbles the connection. So a fake worker reads a sample with dummies in place of the sockets.
"""

import contextlib
import functools
import itertools
import os
import select
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune.machine import processes
from loadertune.protocol.probing import Probe, ProbedLoader
from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals
from loadertune.trial.inspecting import attributes
from loadertune.trial.reading.fake_workers import in_the_background, run_in_fake_workers

_POLL_SECONDS = 0.002
_MOST_WATCHED = 64  # This keeps each poll short where thousands of shards are open.
_SELECT_SECONDS = 0.01
_STDERR = 2
_LONGEST_SAMPLE_SECONDS = 2.0  # How long we wait for a sample to use a socket.


class HandleProbe(Probe):
    """Finds the open files and sockets of this process that forked workers would use."""

    _watcher: "_OffsetWatcher"

    def find_hazard(self, probed: ProbedLoader) -> list[str] | None:
        """Returns the attributes that hold the open sockets which a sample needs, or else None.

        Forked workers would share those sockets, and one stray request garbles a connection. So a sample is
        read in a separate process, with dummies in place of the sockets.
        """
        dataset = probed.loader.dataset
        descriptors = _open_sockets()
        if not descriptors or _holds_process_lock(dataset):
            return None
        worker = FakeWorker(0, 2)
        task = functools.partial(_sockets_needed, descriptors, probed)
        answers = run_in_fake_workers(task, probed.loader, [worker], "fork", 2 * _LONGEST_SAMPLE_SECONDS)
        needed = answers.get(worker)
        if not needed:
            return None
        return [_holder_of(descriptor, dataset) or "" for descriptor in needed]

    def before_reading(self, probed: ProbedLoader) -> None:
        """Starts to watch the positions of this process's open files, before any worker is forked."""
        self._watcher = _OffsetWatcher()

    def after_reading(self, probed: ProbedLoader, reports: list[Any]) -> list[str]:
        """Returns a name for each open file whose position the workers moved: its attribute, or its path."""
        dataset = probed.loader.dataset
        moved = self._watcher.stop()
        if not moved or _holds_process_lock(dataset):
            return []
        holders = []
        for descriptor, path in moved.items():
            holder = _holder_of(descriptor, dataset)
            if not holder:
                file_name = Path(path).name
                holder = f"open({file_name!r})"
            holders.append(holder)
        return holders


class _OffsetWatcher:
    """Notices which of this process's open files have their position moved, as by a forked worker.

    It polls in a thread, since the last read may leave a file's position where it began, such as at the end.
    """

    def __init__(self) -> None:
        self._before = processes.read_offsets()
        self._seen_elsewhere: set[int] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        """Polls the files' positions until `stop` is called, and notes each that has left its first value."""
        while self._before and not self._stopped.wait(_POLL_SECONDS):
            for descriptor, (_, offset) in itertools.islice(self._before.items(), _MOST_WATCHED):
                with contextlib.suppress(OSError):
                    if os.lseek(descriptor, 0, os.SEEK_CUR) != offset:
                        self._seen_elsewhere.add(descriptor)

    def stop(self) -> dict[int, str]:
        """Stops watching, and returns the path of each file whose position moved, keyed by its descriptor."""
        self._stopped.set()
        self._thread.join()
        if not self._before:
            return {}
        moved = {}
        for descriptor, (path, offset) in processes.read_offsets().items():
            old_path, old_offset = self._before.get(descriptor, (None, None))
            if path == old_path and (offset != old_offset or descriptor in self._seen_elsewhere):
                moved[descriptor] = path
        return moved


def _open_sockets() -> list[int]:
    """Returns the descriptors of this process's open sockets, except the standard streams. Linux only."""
    if sys.platform != "linux":
        return []
    sockets = []
    for name in os.listdir("/dev/fd"):
        descriptor = int(name)
        with contextlib.suppress(OSError):
            if descriptor > _STDERR and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                sockets.append(descriptor)
    return sockets


def _sockets_needed(
    descriptors: list[int], probed: ProbedLoader, worker: FakeWorker, start_worker: Callable[[], Any]
) -> list[int]:
    """Returns the sockets that a sample needs. This runs in a forked process that poses as a worker.

    Each socket is swapped for a dummy that hangs up on whatever writes to it. A logger, or a client that
    connects anew, then still gives its sample.
    """
    descriptor_of = {}
    for descriptor in descriptors:
        our_end, dummy = socket.socketpair()
        dummy.setblocking(os.get_blocking(descriptor))  # type: ignore[attr-defined, unused-ignore]
        os.dup2(dummy.fileno(), descriptor)
        dummy.close()
        descriptor_of[our_end] = descriptor

    has_sample = threading.Event()

    def read() -> None:
        """Reads one sample as a worker would, and sets `has_sample` if that succeeds."""
        dataset = start_worker()
        is_batched = probed.loader.batch_sampler is not None
        internals.fetch_one(dataset, is_batched, next(probed.indices()))
        has_sample.set()

    thread = in_the_background(read)
    used = []
    deadline = time.monotonic() + _LONGEST_SAMPLE_SECONDS
    while thread.is_alive() and time.monotonic() < deadline:
        readable, _, _ = select.select(list(descriptor_of), [], [], _SELECT_SECONDS)
        for our_end in readable:
            descriptor = descriptor_of.pop(our_end)
            with our_end:
                if our_end.recv(1):
                    used.append(descriptor)
    if has_sample.is_set() or thread.is_alive():
        return []
    return used


def _holder_of(descriptor: int, dataset: Any) -> str | None:
    """Returns the path of the dataset's attribute that has this descriptor."""
    for path, thing in attributes.walk(dataset):
        # Each library raises an error of its own for a closed file.
        with contextlib.suppress(Exception):
            if hasattr(type(thing), "fileno") and thing.fileno() == descriptor:
                return path
    return None


def _holds_process_lock(dataset: Any) -> bool:
    """Returns True if the dataset has a multiprocessing lock, with which it presumably guards its handles.

    The lock inside a shared value or a queue does not count.
    """
    module_of = {path: type(thing).__module__ for path, thing in attributes.walk(dataset)}
    for path, module in module_of.items():
        owner = path.rpartition(".")[0]
        is_inside_another = module_of.get(owner, "").startswith("multiprocessing")
        if module == "multiprocessing.synchronize" and not is_inside_another:
            return True
    return False
