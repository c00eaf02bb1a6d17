"""Turns a fork of the calling program into a trial process, without touching that program.

`loadertune.check(loader)` must see the loader as the caller's own workers would, with its lambdas, its open
files and whatever a test has patched. Only a fork gives that. But a fork also shares things with its parent,
so before it reads a sample it lets go of the caller's output, the positions in its files, and its workers.
"""

import contextlib
import gc
import multiprocessing
import os
import stat
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loadertune.trial import internals, server
from loadertune.trial import main as trial_main
from loadertune.trial.channel import Channel

# A fork has no import of torch to time, though a spawned worker will need about this long for it.
_USUAL_IMPORT_SECONDS = 4.0


@dataclass(frozen=True)
class Handover:
    """What the caller tells its fork."""

    standard_streams: tuple[int, int, int]  # These pipes become standard input, output and error.
    # Other processes wait for these pipes to close, so only the caller may hold them.
    to_close: Sequence[int]
    start_method: str | None  # This is the default that the caller has set, if it has set one.
    folder: str
    file_system_sharing: bool
    sends_its_log: bool


def main(handover: Handover) -> None:
    """Runs in a fork of the program that called `loadertune.check()`, and serves the checks' requests.

    It first lets go of that program's workers, open files and output, so that reading the dataset here cannot
    disturb the program.
    """
    # The caller's garbage must not be collected here, where it would delete the caller's temporary files.
    gc.disable()
    internals.disown_inherited_workers()
    gc.freeze()
    gc.enable()
    if sys.platform != "win32":
        os.setsid()
    # A fork of a process that has run a parallel torch operation would hang in its own first one.
    torch.set_num_threads(1)
    internals.forget_forkserver()
    multiprocessing.set_start_method(handover.start_method, force=True)
    warnings.resetwarnings()  # A test run may have made errors of all warnings, ours included.

    for descriptor in handover.to_close:
        os.close(descriptor)
    _separate_files(output=handover.standard_streams[2])
    _take_standard_streams(handover.standard_streams)
    trial_main.main(__name__, handover.folder, handover.file_system_sharing, handover.sends_its_log)


def serve(channel: Channel, _import_seconds: float) -> None:
    """Answers requests as any trial process does. A fork inherits torch, so its import time is assumed."""
    server.serve(channel, _USUAL_IMPORT_SECONDS)


def _separate_files(output: int) -> None:
    """Reopens this fork's inherited files, so that reading them does not move the parent's offsets.

    A descriptor for the parent's standard output or error is redirected to the descriptor `output` instead.
    """
    callers_outputs = []
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            callers_outputs.append(os.fstat(descriptor))
    for name in os.listdir("/proc/self/fd"):
        descriptor = int(name)
        with contextlib.suppress(OSError):  # The listing's own descriptor has been closed by now.
            file = os.fstat(descriptor)
            if descriptor <= 2 or not stat.S_ISREG(file.st_mode):
                continue
            if any(os.path.samestat(file, callers) for callers in callers_outputs):
                os.dup2(output, descriptor)  # pytest captures output in a file, which loggers write to.
            else:
                _open_again(descriptor)


def _open_again(descriptor: int) -> None:
    """Replaces an inherited descriptor with a new one for the same file, at the same position.

    Reads through the new descriptor no longer move the parent's position. This works only on Linux.
    """
    if sys.platform != "linux":
        return
    import fcntl  # Windows has no such module.

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    access = flags & os.O_ACCMODE
    if access == os.O_WRONLY:
        return  # With a position of our own, we would write over what the caller writes next.
    own = os.open(f"/proc/self/fd/{descriptor}", access | (flags & os.O_APPEND))
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(own)


def _take_standard_streams(pipes: tuple[int, int, int]) -> None:
    """Makes these three pipes the standard input, output and error of this process."""
    for standard, pipe in enumerate(pipes):
        os.dup2(pipe, standard)
        os.close(pipe)
    # The caller's own objects may write elsewhere, as those of pytest and of notebooks do.
    sys.stdout = sys.stderr = os.fdopen(
        2, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
    )
