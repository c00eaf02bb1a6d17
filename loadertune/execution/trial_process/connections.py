"""Finds the connections that forked workers would share, without sending a byte over one."""

import contextlib
import functools
import os
import select
import socket
import stat
import sys
import threading
import time

from loadertune.checks.shared_handle import holder_of, holds_process_lock
from loadertune.execution.trial_process import attributes, internals
from loadertune.execution.trial_process.posing import Poser, in_the_background, run_posed
from loadertune.execution.trial_process.sampling import Indices
from loadertune.model.reading import Pose

_LONGEST_WAIT = 2.0  # for a sample to use one


def shared_connections(loader: internals.Loader, indices: Indices) -> list[str]:
    """The attributes that hold them, where they have one."""
    descriptors = _sockets() if sys.platform == "linux" else []
    walk = functools.partial(attributes.walk, loader.dataset)
    if not descriptors or holds_process_lock(walk):
        return []
    pose, task = (
        Pose(0, 2),
        functools.partial(_needed, descriptors, loader.batch_sampler is not None, indices),
    )
    needed = run_posed(task, loader, [pose], "fork", 2 * _LONGEST_WAIT).get(pose, [])
    return [holder_of(descriptor, walk) or "" for descriptor in needed]


def _sockets() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                found.append(descriptor)
    return found


def _needed(descriptors: list[int], batched: bool, indices: Indices, poser: Poser) -> list[int]:
    """Swaps each for a socket of our own, and hangs up on whatever writes to it. A logger, or a client that
    connects anew, then still gives its sample.
    """
    listening = {}
    for descriptor in descriptors:
        ours, theirs = socket.socketpair()
        theirs.setblocking(os.get_blocking(descriptor))  # type: ignore[attr-defined, unused-ignore]
        os.dup2(theirs.fileno(), descriptor)
        theirs.close()
        listening[ours] = descriptor
    has_sample = threading.Event()

    def read() -> None:
        poser.become_a_worker()
        internals.fetch_one(poser.dataset, batched, next(indices.starting_at(0)))
        has_sample.set()

    thread, used, deadline = in_the_background(read), [], time.monotonic() + _LONGEST_WAIT
    while thread.is_alive() and time.monotonic() < deadline:
        for ours in select.select(list(listening), [], [], 0.01)[0]:
            with ours:
                descriptor = listening.pop(ours)
                used += [descriptor] * bool(ours.recv(1))
    return [] if has_sample.is_set() or thread.is_alive() else used
