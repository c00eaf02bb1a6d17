"""Starts the processes that run the user's script, each kept from the user's files and from a clean state."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune import debug
from loadertune.script import trackers
from loadertune.script.files import protection
from loadertune.script.files.protector import FileProtector
from loadertune.script.files.undoing import undo_the_rest
from loadertune.script.standard_input import StandardInput
from loadertune.supervisor.processes import terminal
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.processes.process import TrialProcess, start_python
from loadertune.supervisor.processes.startup import host_script_for
from loadertune.target import Script

_SERVER = "loadertune.script.inside.server"

Exchange = Callable[[Any], list[Any]]  # This takes one rank's value, and returns every rank's, in rank order.


def _exchange_alone(value: Any) -> list[Any]:
    """Stand in for the exchange between ranks where there is only one, which gets its own value back."""
    return [value]


class ScriptLauncher(LocalLauncher):
    """Starts one rank's runs of the script, with its files protected and its experiment trackers off."""

    def __init__(
        self, script: Script, echo: Echo | None, node: str = "", exchange: Exchange | None = None
    ) -> None:
        """Agree with the other ranks on how the user's files will be protected.

        The ranks on one machine, which `node` names, share one view of the files. The first of them chooses
        the protection, and `exchange` passes that choice to the rest.
        """
        super().__init__(echo)
        exchange = exchange or _exchange_alone
        own_folder = os.path.realpath(self.folder)
        everyone = exchange((node, own_folder))
        self.run_folders = [folder for their_node, folder in everyone if their_node == node]
        why_no_overlay = "" if script.isolates else "--no-isolation was given"
        if len(self.run_folders) < len(everyone):
            why_no_overlay = "ranks on several nodes must see each other's files"
        chosen = None
        if own_folder == self.run_folders[0]:
            chosen = protection.choose(script, self.run_folders, why_no_overlay)
        leader = everyone.index((node, self.run_folders[0]))
        choices_by_rank = exchange(chosen)
        self.files = FileProtector(choices_by_rank[leader], own_folder)
        self._cleanup.call_if_killed(undo_the_rest)
        self._started: dict[str, TrialProcess] = {}
        self.input = StandardInput()
        self.scripts_variables: dict[str, str] = {}  # The script would run itself again to have these set.

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        """Prepare the file protection and the environment for one run of the script, and start it."""
        still_running = [name for name, process in self._started.items() if process.alive]
        prefix = self.files.prepare(folder, still_running)
        variables = self.scripts_variables | trackers.switched_off(folder) | self.files.variables_for(folder)
        process = self._start_the_host(folder, file_system_sharing, variables, prefix)
        self._started[folder.name] = process
        return process

    def _start_the_host(
        self, folder: Path, file_system_sharing: bool, variables: dict[str, str], prefix: list[str]
    ) -> TrialProcess:
        """Start the Python process that will run the script, with standard streams like our own.

        `prefix` holds any words that must come before the Python command to protect the user's files.
        """
        supply = self.input.for_a_run()
        inherited = [] if supply.descriptor is None else [supply.descriptor]
        source = host_script_for(
            _SERVER, str(folder), file_system_sharing, debug.is_enabled(), supply.descriptor
        )
        child = start_python(source, folder, self._echo, variables, prefix, terminal.for_output(), inherited)
        return TrialProcess(self._cleanup, folder, self._echo, child, supply)

    def close(self) -> None:
        """Stop every run of the script, and then end the protection of the user's files."""
        try:
            for process in self._started.values():
                process.stop()
            self.files.close()
        finally:
            super().close()
