"""Starts a script's trial processes, each protected and from the same clean state."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune import debug
from loadertune.script import trackers
from loadertune.script.files import folders
from loadertune.script.files.leftovers import Leftovers
from loadertune.script.files.plan import Plan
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
        self._leads = self.run_folders[0] == own
        refusal = None if script.isolates else "--no-isolation was given"
        if len(self.run_folders) < len(everyone):
            refusal = "ranks on several nodes must see each other's files"
        chosen = folders.choose(script, refusal, self._scratch_folder) if self._leads else None
        self.folders: folders.Folders = exchange(chosen)[everyone.index((node, self.run_folders[0]))]
        self._leftovers = Leftovers(Path(own), self.folders.isolated)
        self._cleanup.call_if_killed(undo_the_rest)
        self._started: dict[str, TrialProcess] = {}
        self.discarded: set[str] = set()
        self.input = StandardInput()

    def _scratch_folder(self) -> Path:
        folder = self.folder / f"probe-{len(os.listdir(self.folder))}"
        folder.mkdir()
        return folder

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        if len(self._started) == 1:
            self._leftovers.keep_caches_of(*self._started)
        self._leftovers.undo(but_for=[name for name, process in self._started.items() if process.alive])
        shared, chosen = self.run_folders[0], self.folders
        plan = Plan(os.path.realpath(folder), shared, chosen.isolated, [*chosen.mounts, *self.run_folders])
        plan.caches = str(self._leftovers.cache_layers) if self._leftovers.caches else None
        plan.joins = None if self._leads else os.path.join(shared, folder.name)
        plan.save()
        prefix = folders.command_prefix(plan) if plan.isolated else []
        variables = trackers.switched_off(folder)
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

    def forget_caches(self) -> bool:
        """Whether there were any."""
        had, self._leftovers.caches = self._leftovers.caches, []
        return any("__pycache__" not in path for path in had)

    def close(self) -> None:
        try:
            for name, process in self._started.items():
                process.stop()
                written = self._leftovers.in_overlays(name).items()
                self.discarded |= {path for path, place in written if not os.path.isdir(place)}
            self.discarded |= set(self._leftovers.caches)
            entries = (entry for entry in self._leftovers.entries if entry.kind in ("created", "diverted"))
            self.discarded |= {entry.path for entry in entries if os.path.isfile(entry.path)}
            self.discarded = {path for path in self.discarded if "__pycache__" not in path}
            self._leftovers.close()
        finally:
            super().close()
