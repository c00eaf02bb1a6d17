"""Starts a script's trial processes, each protected and from the same clean state."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune import debug
from loadertune.script import trackers
from loadertune.script.files import protection
from loadertune.script.files.custodian import Custodian
from loadertune.script.files.undoing import undo_the_rest
from loadertune.script.standard_input import StandardInput
from loadertune.supervisor.processes import terminal
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.processes.process import TrialProcess, start_python
from loadertune.supervisor.processes.startup import host_script_for
from loadertune.target import Script

_SERVER = "loadertune.script.inside.server"

Exchange = Callable[[Any], list[Any]]  # gives every rank's value, by rank


class ScriptLauncher(LocalLauncher):
    def __init__(
        self, script: Script, echo: Echo | None, node: str = "", exchange: Exchange | None = None
    ) -> None:
        """A node's ranks share one view of the files, which its first rank looks after."""
        super().__init__(echo)
        exchange = exchange or (lambda value: [value])
        own = os.path.realpath(self.folder)
        everyone = exchange((node, own))
        self.run_folders = [folder for their_node, folder in everyone if their_node == node]
        why_no_overlay = "" if script.isolates else "--no-isolation was given"
        if len(self.run_folders) < len(everyone):
            why_no_overlay = "ranks on several nodes must see each other's files"
        chosen = None
        if own == self.run_folders[0]:
            chosen = protection.choose(script, self.run_folders, why_no_overlay)
        leader = everyone.index((node, self.run_folders[0]))
        self.files = Custodian(exchange(chosen)[leader], own)
        self._cleanup.call_if_killed(undo_the_rest)
        self._started: dict[str, TrialProcess] = {}
        self.input = StandardInput()
        self.scripts_variables: dict[str, str] = {}  # The script would run itself again to have these set.

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        still_running = [name for name, process in self._started.items() if process.alive]
        prefix = self.files.prepare(folder, still_running)
        variables = self.scripts_variables | trackers.switched_off(folder) | self.files.variables_for(folder)
        process = self._start_the_host(folder, file_system_sharing, variables, prefix)
        self._started[folder.name] = process
        return process

    def _start_the_host(
        self, folder: Path, file_system_sharing: bool, variables: dict[str, str], prefix: list[str]
    ) -> TrialProcess:
        """Starts the process that will run the script, with standard streams like our own."""
        supply = self.input.for_a_run()
        inherited = [] if supply.descriptor is None else [supply.descriptor]
        source = host_script_for(
            _SERVER, str(folder), file_system_sharing, debug.is_enabled(), supply.descriptor
        )
        child = start_python(source, folder, self._echo, variables, prefix, terminal.for_output(), inherited)
        return TrialProcess(self._cleanup, folder, self._echo, child, supply)

    def close(self) -> None:
        try:
            for process in self._started.values():
                process.stop()
            self.files.close()
        finally:
            super().close()
