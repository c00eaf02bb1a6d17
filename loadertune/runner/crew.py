"""Where hosts come from: this process alone, or every rank at once."""

import platform
from pathlib import Path
from typing import Protocol

from loadertune.errors import LoadertuneError
from loadertune.model.machine import Like, Node
from loadertune.model.settings import Context
from loadertune.runner.guard import Guard
from loadertune.runner.host import Host
from loadertune.runner.output import Echo
from loadertune.runner.watchdog import Patience
from loadertune.system.allowance import Allowance


class Asked(Protocol):
    """One host, or one on each rank."""

    @property
    def alive(self) -> bool: ...
    def ask(self, request: object, patience: Patience) -> object: ...
    def stop(self) -> None: ...


class RankLost(LoadertuneError):
    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=1)


class Crew(Protocol):
    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]: ...
    def start(self, file_system_sharing: bool) -> Asked: ...


class LocalCrew:
    def __init__(self, echo: Echo | None, folder: Path | None = None) -> None:
        self._guard, self._echo = Guard(folder), echo
        self._hosts: list[Host] = []

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        return (Node(platform.node(), (0,), Allowance().machine(default_context, like)),)

    def start(self, file_system_sharing: bool = False, server: str = "loadertune.host.server") -> Host:
        self._hosts.append(Host(self._guard, self._echo, file_system_sharing, server))
        return self._hosts[-1]

    @property
    def folder(self) -> Path:
        return self._guard.folder

    def close(self) -> None:
        try:
            self._guard.close()
        finally:
            for host in self._hosts:
                host.stop()
