"""A small process that cleans up once its supervisor's pipe closes, however the supervisor ended."""

import itertools
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from loadertune.system import processes

_JANITOR_SECONDS = 4.0


def library_path() -> list[str]:
    """Our import path, less the current folder, whose files may shadow the standard library."""
    entries = (Path(entry).absolute() for entry in sys.path)
    return [*(str(entry) for entry in entries if entry != Path.cwd()), str(Path(__file__).parents[2])]


class Guard:
    """Owns a run's temporary folder and every host that it is told of."""

    def __init__(self, folder: Path | None = None) -> None:
        # No longer than multiprocessing's own folder: a socket's path must fit in about 100 bytes.
        self.folder = folder = folder or Path(tempfile.gettempdir()) / f"lt-{secrets.token_hex(4)}"
        self._folders = itertools.count(1)
        code = (
            f"import sys; sys.path[:] = {library_path()!r}; from {__name__} import main;"
            f" main({str(folder)!r})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            **processes.detached(),
        )
        folder.mkdir(mode=0o700)

    def new_folder(self) -> Path:
        folder = self.folder / str(next(self._folders))
        folder.mkdir()
        return folder

    def adopt(self, host: int, born: float) -> None:
        self._tell(f"{host} {born}")

    def remember(self, workers: Iterable[int]) -> None:
        self._tell(*map(str, workers))

    def _tell(self, *lines: str) -> None:
        assert self._process.stdin
        with processes.gone_is_fine:
            self._process.stdin.write("".join(f"{line}\n" for line in lines).encode())
            self._process.stdin.flush()

    def close(self) -> None:
        self._tell("end")  # a child that our caller forked may hold the pipe open
        self._process.communicate()


def end_family(host: int, born: float) -> tuple[set[int], list[psutil.Process]]:
    """Kills a host and all that it started. Returns their pids, and the janitors left to finish."""
    killed: set[int] = set()
    while True:
        members = processes.family(host, born)
        janitors = [member for member in members if processes.is_janitor(member)]
        victims = [member for member in members if member not in janitors]
        if all(victim.pid in killed for victim in victims):
            _wait_for(victims, 2.0)
            return killed, janitors
        processes.kill(victims)
        killed |= {victim.pid for victim in victims}


def _wait_for(members: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(processes.is_running, members)) and time.monotonic() < deadline:
        time.sleep(0.01)


def main(folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    hosts, pids = {}, set()
    for line in sys.stdin:
        if line.strip() == "end":
            break
        pid, *born = line.split()
        pids.add(int(pid))
        if born:
            hosts[int(pid)] = float(born[0])
    janitors = []
    for host, birth in hosts.items():
        killed, left = end_family(host, birth)
        pids |= killed
        janitors += left
    _wait_for(janitors, _JANITOR_SECONDS)
    processes.kill(janitors)
    processes.remove_shared_files(pids)
    shutil.rmtree(folder, ignore_errors=True)
