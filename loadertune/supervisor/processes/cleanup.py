"""Makes sure that no process or temporary file outlives a tuning, even if the supervisor is killed.

The supervisor starts a small helper process, and tells it through a pipe what there is to clean up. When the
pipe closes, for whatever reason, the helper kills those processes and removes the files. Each line is one of:

`PID BIRTH` for a process to kill with its descendants; `PID` for a worker whose shared-memory files must go;
`call MODULE:FUNCTION` for a function to call if the supervisor was killed; and `end` for an orderly finish.
"""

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

# Other cleanup processes get this long to finish their own work before they are killed.
_CLEANUP_SECONDS = 4.0
_DYING_SECONDS = 2.0  # Killed processes are awaited for at most this long.


class CleanupProcess:
    """The supervisor's handle on the helper that removes the temporary folder and kills trial processes."""

    def __init__(self, folder: Path | None = None) -> None:
        """Starts the cleanup process, and creates the temporary folder that it will remove at the end."""
        if folder is None:
            # The name is short, because the path of a socket inside it must fit in about 100 bytes.
            folder = Path(tempfile.gettempdir()) / f"lt-{secrets.token_hex(4)}"
        self.folder = folder
        self._folders = itertools.count(1)
        source = script_for(__name__, str(folder), runs_users_code=False)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", source],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            **processes.detached(),
        )
        folder.mkdir(mode=0o700)

    @property
    def pipe(self) -> IO[bytes]:
        """The pipe to the helper, which cleans up once every process that holds this pipe has closed it."""
        assert self._process.stdin
        return self._process.stdin

    def new_folder(self) -> Path:
        """Creates and returns a new numbered folder inside the temporary one, for one trial process."""
        folder = self.folder / str(next(self._folders))
        folder.mkdir()
        return folder

    def adopt(self, pid: int, born: float) -> None:
        """Has the cleanup process kill this process and its descendants when the tuning ends.

        `born` is the process's start time, which tells it from a later process with the same pid.
        """
        self._tell(f"{pid} {born}")

    def remember(self, workers: Iterable[int]) -> None:
        """Tells the cleanup process the pids of DataLoader workers, whose shared-memory files it removes."""
        self._tell(*map(str, workers))

    def call_if_killed(self, function: Callable[[str], None]) -> None:
        """Has the cleanup process call this function if we die without calling `close`.

        The function is given the temporary folder, once the trial processes are gone.
        """
        self._tell(f"call {function.__module__}:{function.__name__}")

    def _tell(self, *lines: str) -> None:
        """Sends these lines to the cleanup process, and ignores the error if that has already ended."""
        text = "".join(f"{line}\n" for line in lines)
        with processes.ignore_if_gone:
            self.pipe.write(text.encode())
            self.pipe.flush()

    def close(self) -> None:
        """Has the cleanup process kill our children and remove their files now, and waits for it."""
        # Closing the pipe is not enough, since a child that our caller forked may hold it open.
        self._tell("end")
        self._process.communicate()


def end_family(pid: int, born: float) -> tuple[set[int], list[psutil.Process]]:
    """Kills a process and all its descendants, repeating until no new one has appeared.

    Other cleanup helpers among them are spared, so that they can do their work. It returns the pids that it
    killed, and those helpers.
    """
    killed: set[int] = set()
    while True:
        members = processes.family(pid, born)
        cleanup_processes = [member for member in members if processes.is_cleanup_process(member)]
        victims = [member for member in members if member not in cleanup_processes]
        if all(victim.pid in killed for victim in victims):
            _wait_for(victims, _DYING_SECONDS)
            return killed, cleanup_processes
        processes.kill(victims)
        killed |= {victim.pid for victim in victims}


def _wait_for(members: list[psutil.Process], seconds: float) -> None:
    """Waits until all these processes have ended, or until the seconds have passed."""
    deadline = time.monotonic() + seconds
    while any(map(processes.is_running, members)) and time.monotonic() < deadline:
        time.sleep(0.01)


def main(folder: str) -> None:
    """Runs the cleanup process, which outlives the tuning to kill its processes and remove its files.

    It reads what to clean up from standard input, and acts once that ends, even if the tuning was killed.
    """
    # A job scheduler signals every process of a job, and this one must outlive the others.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    births, pids, calls = _read_instructions()

    cleanup_processes = []
    for pid, birth in births.items():
        killed, spared = end_family(pid, birth)
        pids |= killed
        cleanup_processes += spared
    _wait_for(cleanup_processes, _CLEANUP_SECONDS)
    processes.kill(cleanup_processes)
    processes.remove_shared_files(pids)
    for call in calls:
        with contextlib.suppress(OSError):
            call(folder)
    _remove(folder)


def _read_instructions() -> tuple[dict[int, float], set[int], list[Callable[[str], None]]]:
    """Reads the supervisor's lines from standard input, until it says "end" or dies.

    Returns the start time of each process to kill by its pid, every pid that was named, and the functions to
    call. After an orderly "end", there are no functions to call.
    """
    births = {}
    pids = set()
    calls: list[Callable[[str], None]] = []
    for line in sys.stdin:
        words = line.split()
        if words == ["end"]:
            calls.clear()
            break
        if words[0] == "call":
            calls.append(pkgutil.resolve_name(words[1]))
            continue
        pid = int(words[0])
        pids.add(pid)
        if len(words) > 1:
            births[pid] = float(words[1])
    return births, pids, calls


def _remove(folder: str) -> None:
    """Deletes the folder with all that is in it.

    Its subfolders are made accessible first, since overlayfs leaves some that even their owner may not read.
    """
    for parent, names, _ in os.walk(folder):
        for name in names:
            child = os.path.join(parent, name)
            if not os.path.islink(child):
                with contextlib.suppress(OSError):
                    os.chmod(child, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
