"""Finds, measures and ends processes, in a way that works on Linux, macOS and Windows.

Any process may end while it is being looked at, so these functions pass over the ones that have gone.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from loadertune.machine.footprint import physical_footprint

SHARED_MEMORY = Path("/dev/shm")
_CLOCK_SLACK_SECONDS = 1  # Two readings of one process's creation time may differ by this much.
_MEMORY_METRICS = {"linux": "pss", "win32": "uss", "darwin": "footprint"}
# A thread that waits in a kernel function with one of these words is waiting for another thread or process.
_WAITS_FOR_OTHERS = ("futex", "poll", "pipe", "accept")

# On macOS, psutil lets SystemError and RuntimeError escape when the kernel will not describe a process.
ignore_if_gone = contextlib.suppress(psutil.Error, OSError, SystemError, RuntimeError)


def detached() -> dict[str, Any]:
    """Returns the Popen arguments for a child that the terminal's Ctrl-C does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:  # noqa: RET505 (mypy needs the branch)
        return {"start_new_session": True}


def creation_time_of(child: int) -> float:
    """Returns the creation time of a child process that has just been started.

    macOS does not report it for a child that has died already. The present time is then near enough.
    """
    with ignore_if_gone:
        return psutil.Process(child).create_time()
    return time.time()


def family(root: int, born: float) -> list[psutil.Process]:
    """Returns those still running among the process `root`, started `detached`, and all its descendants.

    It works even after the root has died. `born` is the root's creation time, which tells it from a later
    process that was given the same pid.
    """
    parents: dict[psutil.Process, int] = {}  # This has each process that is no older than the root.
    for process in psutil.process_iter():
        with ignore_if_gone:
            if process.pid == root and process.create_time() > born + _CLOCK_SLACK_SECONDS:
                return []  # The pid has been reused.
            if process.create_time() >= born - _CLOCK_SLACK_SECONDS:
                parents[process] = process.ppid()  # This is slow on Windows, so older ones are not asked.

    births = {root: born}
    # An orphan keeps its parent's pid on Windows. Elsewhere it gets a new parent, but keeps its session.
    if sys.platform != "win32":
        for process in parents:
            with ignore_if_gone:
                if os.getsid(process.pid) == root:
                    births[process.pid] = process.create_time()
    while True:
        children = _children_of(births, parents)
        if not children:
            break
        births |= children
    return [process for process in parents if process.pid in births and is_running(process)]


def _children_of(births: dict[int, float], parents: dict[psutil.Process, int]) -> dict[int, float]:
    """Returns the pid and creation time of each process that is not in `births`, but whose parent is.

    `births` maps the pids found so far to their creation times, and `parents` maps each candidate to its
    parent's pid.
    """
    children = {}
    for process, parent in parents.items():
        if process.pid in births or parent not in births:
            continue
        # A process that is older than its parent really had another parent, whose pid was then reused.
        if process.create_time() >= births[parent]:
            children[process.pid] = process.create_time()
    return children


def is_running(process: psutil.Process) -> bool:
    """Returns True if the process exists and is not a zombie."""
    with ignore_if_gone:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_cleanup_process(process: psutil.Process) -> bool:
    """Returns True for torch's shared-memory manager and for multiprocessing's resource tracker.

    They remove shared memory and semaphores once their clients are gone, so killing them would leak those.
    """
    for _ in range(2):  # On macOS, the kernel at times fails to give a command line.
        with ignore_if_gone:
            command = " ".join(process.cmdline())
            return "torch_shm_manager" in command or "multiprocessing.resource_tracker" in command
    return False


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with ignore_if_gone:
            process.kill()


def remove_shared_files(pids: Iterable[int]) -> None:
    """Deletes the files in /dev/shm that torch made in those of these processes that have ended.

    torch names such a file after the process that made it, and leaves it behind if that process fails.
    """
    if sys.platform != "linux":
        return  # Only Linux lists its shared memory in a folder.
    for pid in pids:
        for path in SHARED_MEMORY.glob(f"torch_{pid}_*"):
            with ignore_if_gone:
                if not psutil.pid_exists(pid) or not is_running(psutil.Process(pid)):
                    path.unlink()


def memory_metric() -> str:
    """Returns the name of this system's best measure of a process's memory: pss, uss, footprint or rss.

    RSS is the last resort, since its sum would count shared pages again for each worker.
    """
    return _MEMORY_METRICS.get(sys.platform, "rss")


def memory_of(pids: Iterable[int]) -> int:
    """Returns the bytes that these processes use together, by PSS, USS or macOS's footprint, or else RSS."""
    metric = memory_metric()
    total = 0
    for pid in pids:
        with ignore_if_gone:
            process = psutil.Process(pid)
            if metric in ("pss", "uss"):
                total += getattr(_detailed_memory(process), metric)
            else:
                total += private_memory_of(pid) or process.memory_info().rss
    return total


def private_memory_of(pid: int) -> int:
    """Returns the bytes that a process shares with no other, or 0 where the system does not tell."""
    metric = memory_metric()
    if metric == "footprint":
        return physical_footprint(pid) or 0
    if metric != "rss":
        with ignore_if_gone:
            return int(_detailed_memory(psutil.Process(pid)).uss)
    return 0


def _detailed_memory(process: Any) -> Any:
    """Returns a process's USS and PSS from psutil, whose version 8 renamed the method for that."""
    if hasattr(process, "memory_footprint"):
        return process.memory_footprint()
    return process.memory_full_info()


def _context_switches(process: Any) -> Any:
    """Returns a process's context switches from psutil, whose version 8 renamed the method for that."""
    if hasattr(process, "ctx_switches"):
        return process.ctx_switches()
    return process.num_ctx_switches()


def core_wait_seconds() -> float:
    """Returns how long this thread has waited for a free core in all. It is 0 except on Linux."""
    with ignore_if_gone:
        fields = Path("/proc/thread-self/schedstat").read_bytes().split()
        nanoseconds = int(fields[1])
        return nanoseconds / 1e9
    return 0.0


def bytes_read() -> int:
    """Returns the bytes that this process has read, through calls or memory maps. It is 0 on macOS."""
    with contextlib.suppress(AttributeError, ValueError), ignore_if_gone:
        process: Any = psutil.Process()
        counters = process.io_counters()
        return int(max(counters.read_bytes, getattr(counters, "read_chars", 0)))
    return 0


def cpu_seconds_of(pids: Iterable[int]) -> float:
    """Returns the user and system CPU time that these processes have used in all."""
    total = 0.0
    for pid in pids:
        with ignore_if_gone:
            times = psutil.Process(pid).cpu_times()
            total += times.user + times.system
    return total


def wakeups_of(pids: Iterable[int]) -> int:
    """Returns how often these processes have blocked and been woken: their voluntary context switches."""
    total = 0
    for pid in pids:
        with ignore_if_gone:
            total += _context_switches(psutil.Process(pid)).voluntary
    return total


def read_offsets() -> dict[int, tuple[str, int]]:
    """Returns the path and the offset of each file that this process has open for reading, by descriptor.

    It is empty except on Linux. psutil would leave out files that have no name any more, such as those of
    `tempfile.TemporaryFile`.
    """
    offsets: dict[int, tuple[str, int]] = {}
    if sys.platform == "linux":
        import fcntl  # Windows has no such module.

        with ignore_if_gone:
            for name in os.listdir("/proc/self/fd"):
                descriptor = int(name)
                with ignore_if_gone:
                    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                    is_for_writing = flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_APPEND
                    if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_for_writing:
                        path = os.readlink(f"/proc/self/fd/{name}").removesuffix(" (deleted)")
                        offsets[descriptor] = (path, os.lseek(descriptor, 0, os.SEEK_CUR))
    return offsets


def moved_since(before: dict[int, tuple[str, int]]) -> dict[int, tuple[str, int]]:
    """Returns the entries of `before` whose file is still open, but is now at another offset.

    `before` is an earlier result of `read_offsets`, which maps each descriptor to its path and its offset.
    Forked workers share those offsets with this process, so their reads move them.
    """
    if not before:
        return {}
    now = read_offsets()
    moved = {}
    for descriptor, (path, offset) in before.items():
        if descriptor not in now:
            continue
        present_path, present_offset = now[descriptor]
        if present_path == path and present_offset != offset:
            moved[descriptor] = (path, offset)
    return moved


def look_deadlocked(pids: Iterable[int]) -> bool:
    """Returns True if one of these processes waits only on locks, and none is working, sleeping or reading.

    It looks at the kernel function in which each thread waits, so it is always False except on Linux.
    """
    one_waits_only_on_locks = False
    for pid in pids:
        waits = _kernel_waits_of(pid)
        for wait in waits:
            if not any(word in wait for word in _WAITS_FOR_OTHERS):
                return False
        if waits and all("futex" in wait for wait in waits):
            one_waits_only_on_locks = True
    return one_waits_only_on_locks


def _kernel_waits_of(pid: int) -> list[str]:
    """Returns the name of the kernel function in which each of a process's threads is waiting."""
    with ignore_if_gone:
        threads = Path(f"/proc/{pid}/task")
        return [path.read_text() for path in threads.glob("*/wchan")]
    return []


def allowed_cores() -> list[int] | None:
    """Returns the cores that this process may run on, or None on macOS, which has no CPU affinity."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    if affinity is None:
        return None
    return list(affinity())


@functools.cache
def cores_at_start() -> int:
    """Returns how many cores this process could use when this was first called, or 0 if that is unknown.

    A trial process calls it as it starts, because importing an OpenMP runtime may bind it to fewer cores.
    """
    return len(allowed_cores() or ())


def ask_for_stacks(pids: Iterable[int]) -> None:
    """Signals each of these processes to print its Python stacks to its standard error.

    They are asked one at a time, so that their lines do not mix. A process that has not called
    `print_stacks_when_asked` ignores the signal.
    """
    if sys.platform != "win32":
        for pid in pids:
            with ignore_if_gone:
                os.kill(pid, signal.SIGURG)
            time.sleep(0.05)


def print_stacks_when_asked() -> None:
    """Makes this process print the Python stacks of its threads when `ask_for_stacks` signals it."""
    if sys.platform != "win32":
        faulthandler.register(signal.SIGURG, file=2)


def set_affinity(cores: list[int] | None) -> None:
    """Binds this process to these cores. It does nothing if none are given, or on macOS."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    if affinity and cores:
        affinity(cores)


def prefer_for_oom_kill() -> None:
    """Asks Linux to kill this process and its workers before anything else of the user's."""
    with ignore_if_gone:
        Path("/proc/self/oom_score_adj").write_text("1000")


def describe_exit(status: int) -> str:
    """Returns words such as "was killed by SIGKILL" or "exited with status 1" for a process's status."""
    with contextlib.suppress(ValueError):
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
