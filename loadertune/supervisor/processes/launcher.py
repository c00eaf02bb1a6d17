"""Starts trial processes. `ranks.launcher` starts one on every rank, behind the same protocols."""

import platform
from pathlib import Path
from typing import Protocol

from loadertune.errors import LoadertuneError
from loadertune.machine.resources import Resources
from loadertune.protocol.messages import NO_LIMIT, Answer, Request, UserError, Waits
from loadertune.results import Context, Failure, Like, Node
from loadertune.supervisor.processes.cleanup import CleanupProcess
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.processes.process import TrialProcess, fresh_python

_SERVER = "loadertune.trial.server"


class Process(Protocol):
    """One trial process, or one on each rank."""

    @property
    def alive(self) -> bool:
        """True until the process has ended."""

    def ask(self, request: Request[Answer], deadline: float, waits: Waits = NO_LIMIT) -> Answer | Failure:
        """Sends a request and returns its answer, or a failure if the process hangs, dies or is too late."""

    def stop(self) -> None:
        """Kills the process and its workers."""


class RankLost(LoadertuneError):
    """Another rank of a distributed tuning has died, or cannot be reached."""

    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=1)


class Launcher(Protocol):
    """Starts trial processes, and describes the machines that they run on."""

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        """Returns each machine of the tuning, with its cores, its memory and its ranks."""

    def start(self, file_system_sharing: bool) -> Process:
        """Starts a trial process, which has not built the dataset yet."""


class LocalLauncher:
    """Starts trial processes on this machine, and ends them all when it is closed."""

    def __init__(self, echo: Echo | None, folder: Path | None = None, server: str = _SERVER) -> None:
        self._cleanup = CleanupProcess(folder)
        self._echo = echo
        self._server = server
        self._processes: list[TrialProcess] = []

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        """Returns this machine as the only node, with rank 0 as its only rank."""
        machine = Resources().machine(default_context, like)
        return (Node(platform.node(), (0,), machine),)

    def start(self, file_system_sharing: bool = False) -> TrialProcess:
        """Starts a trial process with a temporary folder of its own, and does not wait for it."""
        folder = self._cleanup.new_folder()
        process = self._launch(folder, file_system_sharing)
        self._processes.append(process)
        return process

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        """Starts a fresh Python as a trial process. Subclasses start it in other ways."""
        child = fresh_python(folder, self._echo, file_system_sharing, self._server)
        return TrialProcess(self._cleanup, folder, self._echo, child)

    @property
    def folder(self) -> Path:
        """The temporary folder that is removed when the launcher is closed."""
        return self._cleanup.folder

    def close(self) -> None:
        """Ends every trial process, and removes the temporary folder."""
        try:
            self._cleanup.close()
        finally:
            for process in self._processes:
                process.stop()


def answer_or_raise(answer: Answer | UserError | Failure, when: str) -> Answer:
    """Returns the answer, or raises an error for the user if it is a failure.

    `when` begins the error's message, as in "While building the dataset".
    """
    if isinstance(answer, UserError):
        raise LoadertuneError(answer.message)
    if isinstance(answer, Failure):
        raise LoadertuneError(answer.as_message(when))
    return answer
