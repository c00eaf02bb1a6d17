"""A small process that cleans up once its supervisor's pipe closes, however the supervisor ended."""

import contextlib
import itertools
import os
import pkgutil
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import psutil

from loadertune.machine import processes
from loadertune.supervisor.processes.startup import script_for

_CLEANUP_SECONDS = 4.0


class CleanupProcess:
    """Owns a run's temporary folder and every trial process that it is told of."""

    def __init__(self, folder: Path | None = None) -> None:
        # No longer than multiprocessing's own folder: a socket's path must fit in about 100 bytes.
        self.folder = folder = folder or Path(tempfile.gettempdir()) / f"lt-{secrets.token_hex(4)}"
        self._folders = itertools.count(1)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", script_for(__name__, str(folder), runs_users_code=False)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            **processes.detached(),
        )
        folder.mkdir(mode=0o700)

    @property
    def pipe(self) -> IO[bytes]:
        """It cleans up once every process has closed this."""
        assert self._process.stdin
        return self._process.stdin

    def new_folder(self) -> Path:
        folder = self.folder / str(next(self._folders))
        folder.mkdir()
        return folder

    def adopt(self, pid: int, born: float) -> None:
        self._tell(f"{pid} {born}")

    def remember(self, workers: Iterable[int]) -> None:
        self._tell(*map(str, workers))

    def call_if_killed(self, function: Callable[[str], None]) -> None:
        """It is given the folder, once the trial processes are gone."""
        self._tell(f"call {function.__module__}:{function.__name__}")

    def _tell(self, *lines: str) -> None:
        with processes.ignore_if_gone:
            self.pipe.write("".join(f"{line}\n" for line in lines).encode())
            self.pipe.flush()

    def close(self) -> None:
        self._tell("end")  # a child that our caller forked may hold the pipe open
        self._process.communicate()


def end_family(pid: int, born: float) -> tuple[set[int], list[psutil.Process]]:
    """Kills a process and its descendants. Returns their pids, and the cleanup processes that it spared."""
    killed: set[int] = set()
    while True:
        members = processes.family(pid, born)
        cleanup_processes = [member for member in members if processes.is_cleanup_process(member)]
        victims = [member for member in members if member not in cleanup_processes]
        if all(victim.pid in killed for victim in victims):
            _wait_for(victims, 2.0)
            return killed, cleanup_processes
        processes.kill(victims)
        killed |= {victim.pid for victim in victims}


def _wait_for(members: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(processes.is_running, members)) and time.monotonic() < deadline:
        time.sleep(0.01)


def main(folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    roots, pids = {}, set()
    calls: list[Callable[[str], None]] = []
    for line in sys.stdin:
        if line.strip() == "end":
            calls.clear()
            break
        if line.startswith("call "):
            calls.append(pkgutil.resolve_name(line.split()[1]))
            continue
        pid, *born = line.split()
        pids.add(int(pid))
        if born:
            roots[int(pid)] = float(born[0])
    cleanup_processes = []
    for root, birth in roots.items():
        killed, left = end_family(root, birth)
        pids |= killed
        cleanup_processes += left
    _wait_for(cleanup_processes, _CLEANUP_SECONDS)
    processes.kill(cleanup_processes)
    processes.remove_shared_files(pids)
    for call in calls:
        with contextlib.suppress(OSError):
            call(folder)
    _remove(folder)


def _remove(folder: str) -> None:
    """An overlay leaves folders that even their owner may not read."""
    for parent, children, _ in os.walk(folder):
        for child in (os.path.join(parent, name) for name in children):
            if not os.path.islink(child):
                with contextlib.suppress(OSError):
                    os.chmod(child, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
