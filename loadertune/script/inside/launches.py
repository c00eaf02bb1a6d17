"""Notices a script that trains in processes of its own, where we could neither time nor stop it."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from loadertune import frameworks
from loadertune.analysis.source import is_library
from loadertune.script.files.commands import Command
from loadertune.script.inside.listener import Listener
from loadertune.trial import child_processes, import_hooks, patches

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "mpirun", "srun"}
_ADVICE = """\
It trains in processes of its own, which `loadertune run` cannot follow.
Run it with one device, or let torchrun start the processes:
  torchrun --nproc-per-node N -m loadertune run train.py
or name its dataset or loader:
  loadertune my_module:make_loader --ranks N"""


@dataclass(frozen=True)
class Alarm:
    """A file in which a child process leaves a message, to ask the script's main process to stop.

    The child has no pipe to us, so the main process polls this file.
    """

    path: Path

    def raise_from_a_child(self, message: str) -> NoReturn:
        """Ask the script's main process to stop, by writing the message to the file that it polls.

        This child then blocks for ever, so that a parent which waits for it cannot carry on.
        """
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_text(message, encoding="utf-8", errors="replace")
        draft.replace(self.path)
        while True:
            threading.Event().wait()

    def message(self) -> str | None:
        """Return the message that a child has left, or None if there is none."""
        if not self.path.exists():
            return None
        return self.path.read_text(encoding="utf-8")


class LaunchGuard(Listener):
    """Stops a script that starts its training in other processes, as with torchrun or `mp.spawn`."""

    def __init__(self, alarm: Alarm, refuse: Callable[[str], NoReturn]) -> None:
        self._alarm = alarm
        self._refuse = refuse
        self._is_installed = False
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        """Watch `torch.multiprocessing.spawn` once torch is imported, and loaders in spawned children."""
        import_hooks.when_imported("torch", self._patch_torch)
        child_processes.call_in_spawned_children(watch_child, self._alarm)
        self._is_installed = True

    def uninstall(self) -> None:
        """Undo the patches, so that our own trials may start processes that read loaders."""
        self._is_installed = False
        child_processes.stop_calling_in_spawned_children(watch_child)
        self._undo.close()

    def _patch_torch(self, torch: ModuleType) -> None:
        """Patch `start_processes`, which `torch.multiprocessing.spawn` calls, so that it stops the script."""
        # `torch.multiprocessing.spawn` is a function, which hides the module of that name.
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            purpose = "to stop a script that trains in processes of its own"
            self._undo.callback(patches.call_before(module, "start_processes", self._spawning, purpose))

    def command_starting(self, command: Command) -> None:
        """Stop the script if the program that it is about to start would train."""
        launched = why_it_trains(command)
        if launched:
            self._stop_for(launched)

    def child_loading(self) -> None:
        """Have the script stopped if the forked child that reads a loader is not a worker."""
        _stop_unless_in_a_worker(self._alarm)

    def tick(self) -> None:
        """Stop the script if one of its children has left a message in the alarm file.

        A child writes there when it is about to do something that we cannot allow, such as train.
        """
        message = self._alarm.message()
        if message:
            self._refuse(message)

    def _spawning(self, *_: Any, **__: Any) -> None:
        """Stop the script, which is calling `torch.multiprocessing.spawn` or `start_processes`."""
        if self._is_installed:  # A module that imported the patched function still has it afterwards.
            self._stop_for("torch.multiprocessing.spawn")

    def _stop_for(self, launched: str) -> NoReturn:
        """Stop the script with an error that names what it launched, and says what to do instead."""
        self._refuse(f"was stopped as it launched {launched}.\n{_ADVICE}")


def why_it_trains(command: Command) -> str | None:
    """Return a name for what this command starts if that would train a model, and otherwise None.

    It may be a launcher such as torchrun, another rank, or one of the user's scripts that imports torch. We
    could neither time nor stop training in such a process.
    """
    for program in command.may_run({*_LAUNCHERS, "accelerate"}):
        if program.name in _LAUNCHERS:
            return program.name
        if program.arguments[:1] == ("launch",):
            return f"{program.name} launch"

    own_rank = os.environ.get("LOCAL_RANK")
    if command.environment.get("LOCAL_RANK", own_rank) != own_rank:
        return "another rank"

    runs_python = any("python" in word for word in command.words)
    if not runs_python:
        return None
    for program in command.programs:
        for word in (*program.words, *program.tokens):
            if word.endswith(".py") and _is_a_training_script(Path(program.folder, word)):
                return os.path.basename(word)
    return None


def _is_a_training_script(path: Path) -> bool:
    """Return True if this is one of the user's own files, and it imports torch or a training framework."""
    # A library's own helper, such as torch.compile's worker, imports torch without training.
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    is_torchs = torch_file is not None and path.is_relative_to(Path(torch_file).parent)
    if is_library(str(path)) or is_torchs or not os.path.isfile(path):
        return False
    packages = "|".join(frameworks.training_packages())
    imports_one = rf"(?m)^\s*(import|from) ({packages})\b"
    return re.search(imports_one.encode(), path.read_bytes()) is not None


def _stop_unless_in_a_worker(alarm: Alarm) -> None:
    """Have the script stopped because this child reads a loader, unless the child is a DataLoader worker.

    A worker may use a loader inside its dataset, but any other child that uses one is training.
    """
    from torch.utils.data import get_worker_info  # This module is imported before torch is.

    if get_worker_info() is None:
        alarm.raise_from_a_child(f"was stopped as a child process began to load data.\n{_ADVICE}")


def watch_child(alarm: Alarm) -> None:
    """Make this child process stop the script if it begins to read a DataLoader.

    This runs in each child that has none of our patches, because it was spawned, or forked before torch's
    import.
    """

    def hook_iterators(_torch: ModuleType) -> None:
        from loadertune.trial import internals

        internals.hook_iterators(
            starting=lambda iterator, loader: _stop_unless_in_a_worker(alarm),
            fetching=lambda iterator, fetch: fetch(),
        )

    import_hooks.when_imported("torch", hook_iterators)
