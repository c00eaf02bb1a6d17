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
    def alive(self) -> bool: ...
    def ask(self, request: Request[Answer], deadline: float, waits: Waits = NO_LIMIT) -> Answer | Failure: ...
    def stop(self) -> None: ...


class RankLost(LoadertuneError):
    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=1)


class Launcher(Protocol):
    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]: ...
    def start(self, file_system_sharing: bool) -> Process: ...


class LocalLauncher:
    def __init__(self, echo: Echo | None, folder: Path | None = None, server: str = _SERVER) -> None:
        self._cleanup, self._echo, self._server = CleanupProcess(folder), echo, server
        self._processes: list[TrialProcess] = []

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        return (Node(platform.node(), (0,), Resources().machine(default_context, like)),)

    def start(self, file_system_sharing: bool = False) -> TrialProcess:
        self._processes.append(self._launch(self._cleanup.new_folder(), file_system_sharing))
        return self._processes[-1]

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        child = fresh_python(folder, self._echo, file_system_sharing, self._server)
        return TrialProcess(self._cleanup, folder, self._echo, child)

    @property
    def folder(self) -> Path:
        return self._cleanup.folder

    def close(self) -> None:
        try:
            self._cleanup.close()
        finally:
            for process in self._processes:
                process.stop()


def answer_or_raise(answer: Answer | UserError | Failure, when: str) -> Answer:
    if isinstance(answer, UserError):
        raise LoadertuneError(answer.message)
    if isinstance(answer, Failure):
        raise LoadertuneError(answer.told(when))
    return answer
