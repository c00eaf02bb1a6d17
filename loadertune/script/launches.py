"""Notices a script that trains in processes of its own, where we could neither time nor stop it."""

import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.tracebacks import is_library
from loadertune.script.protection.commands import command_of

_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|mpirun|srun)\s")
_TRAINS = re.compile(rb"(?m)^\s*(import|from) (torch|lightning|pytorch_lightning|transformers)\b")
_PLACE_OF_VARIABLES = {"subprocess.Popen": 3, "os.exec": 2, "os.posix_spawn": 2}
_TORCH = Path(torch.__file__).parent

ADVICE = """\
It trains in processes of its own, which `loadertune run` cannot follow.
Run it with one device, or let torchrun start the processes:
  torchrun --nproc-per-node N -m loadertune run train.py
or name its dataset or loader:
  loadertune my_module:make_loader --ranks N"""
_LAUNCHED = f"was stopped as it launched {{}}.\n{ADVICE}"


@dataclass(frozen=True)
class Alarm:
    """A file through which a child, which has no pipe to us, has the script stopped."""

    path: Path

    def raise_from_a_child(self, message: str) -> NoReturn:
        """It then blocks, so that its parent cannot carry on."""
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_text(message, encoding="utf-8", errors="replace")
        draft.replace(self.path)
        while True:
            threading.Event().wait()

    def message(self) -> str | None:
        return self.path.read_text(encoding="utf-8") if self.path.exists() else None


class Launches:
    def __init__(self, alarm: Alarm, stop: Callable[[str], None]) -> None:
        self._alarm, self._stop, self._active = alarm, stop, True

    def install(self) -> None:
        def start_processes(*arguments: Any, **keywords: Any) -> Any:
            if self._active:
                self._stop(_LAUNCHED.format("torch.multiprocessing.spawn"))
            return original(*arguments, **keywords)

        original = vars(torch.multiprocessing)["start_processes"]
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            vars(module)["start_processes"] = start_processes
        sys.addaudithook(self._audit)
        internals.call_in_spawned_children(_watch_child, self._alarm)

    def remove(self) -> None:
        self._active = False
        internals.stop_calling_in_spawned_children(_watch_child)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._active and (command := command_of(event, arguments)):
            place = _PLACE_OF_VARIABLES.get(event)
            if reason := why_it_trains(command, (place and arguments[place]) or {}):
                self._stop(_LAUNCHED.format(reason))


def why_it_trains(parts: list[str], environment: Any) -> str | None:
    line = " ".join(parts)
    if launcher := _LAUNCHER.search(f"{line} "):
        return launcher[1]
    if environment.get("LOCAL_RANK", os.environ.get("LOCAL_RANK")) != os.environ.get("LOCAL_RANK"):
        return "another rank"
    scripts = (Path(word) for word in (*parts, *line.split()) if word.endswith(".py") and "python" in line)
    # A library's own helper, such as torch.compile's worker, imports torch without training.
    theirs = (
        script for script in scripts if not is_library(str(script)) and not script.is_relative_to(_TORCH)
    )
    return next((s.name for s in theirs if os.path.isfile(s) and _TRAINS.search(s.read_bytes())), None)


def check_child(alarm: Alarm) -> None:
    if get_worker_info() is None:
        alarm.raise_from_a_child(f"was stopped as a child process began to load data.\n{ADVICE}")


def _watch_child(alarm: Alarm) -> None:
    internals.hook_iterators(lambda iterator, loader: check_child(alarm), lambda iterator, fetch: fetch())
