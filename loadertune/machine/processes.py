"""Finding, measuring and ending processes."""

import contextlib
import faulthandler
import functools
import math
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
# On macOS, psutil lets the last two escape when the kernel will not describe a process.
ignore_if_gone = contextlib.suppress(psutil.Error, OSError, SystemError, RuntimeError)


def detached() -> dict[str, Any]:
    """Popen arguments for a child that the terminal's Ctrl-C does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:  # noqa: RET505 (mypy needs the branch)
        return {"start_new_session": True}


def birth_of(child: int) -> float:
    """Call it just after starting the child. macOS does not tell the birth of one that has died already."""
    with ignore_if_gone:
        return psutil.Process(child).create_time()
    return time.time()


def family(root: int, born: float) -> list[psutil.Process]:
    """A detached process and all that it started, even after its death. `born` guards against reused pids."""
    young: dict[psutil.Process, int] = {}
    for process in psutil.process_iter():
        with ignore_if_gone:
            if process.pid == root and process.create_time() > born + 1:
                return []
            if process.create_time() >= born - 1:
                young[process] = process.ppid()  # slow on Windows, so not asked of every process
    births = {root: born}
    if sys.platform != "win32":  # Windows orphans keep their parent's id; POSIX ones keep its session
        for process in young:
            with ignore_if_gone:
                if os.getsid(process.pid) == root:
                    births[process.pid] = process.create_time()
    # One that is older than its parent had another, whose id was then reused.
    while children := {
        process.pid: process.create_time()
        for process, parent in young.items()
        if process.pid not in births and process.create_time() >= births.get(parent, math.inf)
    }:
        births |= children
    return [process for process in young if process.pid in births and is_running(process)]


def is_running(process: psutil.Process) -> bool:
    with ignore_if_gone:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_cleanup_process(process: psutil.Process) -> bool:
    """These remove shared memory and semaphores once their clients are gone: killing them leaks."""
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
    """torch names its shared memory after the creating process, and leaves it when that one fails."""
    if sys.platform != "linux":
        return  # Only Linux lists its shared memory in a folder.
    for pid in pids:
        for path in SHARED_MEMORY.glob(f"torch_{pid}_*"):
            with ignore_if_gone:
                if not psutil.pid_exists(pid) or not is_running(psutil.Process(pid)):
                    path.unlink()


def memory_metric() -> str:
    """Names the best figure that this system has. Summed RSS would count shared pages for each worker."""
    return {"linux": "pss", "win32": "uss", "darwin": "footprint"}.get(sys.platform, "rss")


def memory_of(pids: Iterable[int]) -> int:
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
    """psutil 8 has a new name for this, and warns of the old."""
    if hasattr(process, "memory_footprint"):
        return process.memory_footprint()
    return process.memory_full_info()


def _context_switches(process: Any) -> Any:
    """psutil 8 has a new name for this, and warns of the old."""
    if hasattr(process, "ctx_switches"):
        return process.ctx_switches()
    return process.num_ctx_switches()


def core_wait_seconds() -> float:
    """How long this thread has been runnable but without a core. Only Linux tells."""
    with ignore_if_gone:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def bytes_read() -> int:
    """By this process, through calls or memory maps. macOS does not tell."""
    with contextlib.suppress(AttributeError, ValueError), ignore_if_gone:
        process: Any = psutil.Process()
        counters = process.io_counters()
        return int(max(counters.read_bytes, getattr(counters, "read_chars", 0)))
    return 0


def cpu_seconds_of(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with ignore_if_gone:
            times = psutil.Process(pid).cpu_times()
            total += times.user + times.system
    return total


def wakeups_of(pids: Iterable[int]) -> int:
    total = 0
    for pid in pids:
        with ignore_if_gone:
            total += _context_switches(psutil.Process(pid)).voluntary
    return total


def read_offsets() -> dict[int, tuple[str, int]]:
    """The path and offset behind each descriptor that can be read. Only Linux tells.

    psutil would leave out files that have no name any more, such as those of `tempfile.TemporaryFile`.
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
    """Those of `read_offsets` that are still open on the same file, at another offset."""
    now = read_offsets() if before else {}
    return {fd: was for fd, was in before.items() if fd in now and now[fd][0] == was[0] and now[fd] != was}


def look_deadlocked(pids: Iterable[int]) -> bool:
    """Some process waits only on locks, and none is asleep or reading. Only Linux tells."""
    waits = []
    for pid in pids:
        with ignore_if_gone:
            waits.append([path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/wchan")])
    idle = ("futex", "poll", "pipe", "accept")
    return any(threads and all("futex" in wait for wait in threads) for threads in waits) and all(
        any(word in wait for word in idle) for threads in waits for wait in threads
    )


def allowed_cores() -> list[int] | None:
    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    return list(affinity()) if affinity else None


@functools.cache
def cores_at_start() -> int:
    """How many this process could use at the first call."""
    return len(allowed_cores() or ())


def ask_for_stacks(pids: Iterable[int]) -> None:
    """One at a time, so that their lines do not mix. A process that has not agreed ignores the signal."""
    if sys.platform != "win32":
        for pid in pids:
            with ignore_if_gone:
                os.kill(pid, signal.SIGURG)
            time.sleep(0.05)


def print_stacks_when_asked() -> None:
    if sys.platform != "win32":
        faulthandler.register(signal.SIGURG, file=2)


def set_affinity(cores: list[int] | None) -> None:
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    if affinity and cores:
        affinity(cores)


def prefer_for_oom_kill() -> None:
    """Asks Linux to kill this process and its workers before anything else of the user's."""
    with ignore_if_gone:
        Path("/proc/self/oom_score_adj").write_text("1000")


def describe_exit(status: int) -> str:
    with contextlib.suppress(ValueError):
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
