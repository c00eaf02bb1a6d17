"""Notices a script that trains in processes of its own, where we could neither time nor stop it."""

import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info

from loadertune.execution.trial_process import internals

_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|mpirun|srun)\s")
_TRAINS = re.compile(rb"(?m)^\s*(import|from) (torch|lightning|pytorch_lightning|transformers)\b")
_COMMANDS = {"subprocess.Popen": (1, 3), "os.exec": (1, 2), "os.posix_spawn": (1, 2), "os.system": (0, None)}

ADVICE = """\
It trains in processes of its own, which `loadertune run` cannot follow.
Run it with one device and no launcher, or name its dataset or loader:
  loadertune my_module:make_loader --ranks N"""
_LAUNCHED = f"was stopped as it launched {{}}.\n{ADVICE}"


class Launches:
    def __init__(self, alarm: Path, stop: Callable[[str], None]) -> None:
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
            place = _COMMANDS[event][1]
            if reason := _why_it_trains(command, (place and arguments[place]) or {}):
                self._stop(_LAUNCHED.format(reason))


def command_of(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The words of the program that an audit event starts, if it starts one."""
    command = arguments[_COMMANDS[event][0]] if event in _COMMANDS else None
    parts = command if isinstance(command, list | tuple) else [command]
    return [os.fsdecode(part) for part in parts if part]


def _why_it_trains(parts: list[str], environment: Any) -> str | None:
    line = " ".join(parts)
    if launcher := _LAUNCHER.search(f"{line} "):
        return launcher[1]
    if environment.get("LOCAL_RANK", os.environ.get("LOCAL_RANK")) != os.environ.get("LOCAL_RANK"):
        return "another rank"
    scripts = (Path(word) for word in (*parts, *line.split()) if word.endswith(".py") and "python" in line)
    return next((s.name for s in scripts if os.path.isfile(s) and _TRAINS.search(s.read_bytes())), None)


def raise_alarm(alarm: Path, message: str) -> NoReturn:
    """Called in a child, which has no pipe to us. It then blocks, so that its parent cannot carry on."""
    draft = alarm.with_suffix(f".{os.getpid()}")
    draft.write_text(message, encoding="utf-8", errors="replace")
    draft.replace(alarm)
    while True:
        threading.Event().wait()


def check_child(alarm: Path) -> None:
    if get_worker_info() is None:
        raise_alarm(alarm, f"was stopped as a child process began to load data.\n{ADVICE}")


def _watch_child(alarm: Path) -> None:
    internals.hook_iterators(lambda iterator, loader: check_child(alarm), lambda iterator, fetch: fetch())
