"""Runs a script as Python would, with hooks on its loaders and optimizers. Once stopped, it never resumes."""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import runpy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.main import then_exit
from loadertune.execution.trial_process.tracebacks import users_traceback
from loadertune.model.messages import UserError
from loadertune.model.target import Script
from loadertune.model.units import format_seconds, listed
from loadertune.script import launches, source
from loadertune.script.file_guard import FileGuard
from loadertune.script.loaders import Loaders, SeenLoader


class Interception:
    def __init__(self, script: Script, channel: Channel) -> None:
        self.script, self.channel, self.folder = script, channel, os.getcwd()
        self.loaders = Loaders(self.folder)
        # By loader, oldest first: whether it was read with gradients on, and whether its epoch goes on.
        self._recent: dict[int, tuple[bool, bool]] = {}
        self.exit_handler: str | None = None  # one that spawned workers would run too
        self.file_guard = FileGuard(channel.folder, script.began, self._about_to, self._save)
        self._alarm = channel.folder / "alarm"
        self._launches = launches.Launches(self._alarm, self.refuse)
        self._pid = os.getpid()
        self._iterators: weakref.WeakKeyDictionary[Any, SeenLoader] = weakref.WeakKeyDictionary()
        self._hooks = contextlib.ExitStack()
        self._leaving = threading.Lock()

    @property
    def live(self) -> SeenLoader | None:
        """The loader that gave the last batch, ignoring a validation pass in the middle of a step."""
        number = max(reversed(self._recent), key=lambda number: self._recent[number], default=0)
        return self.loaders.all[number - 1] if number else None

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        """An epoch begins. No worker has started yet."""

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Callable[[], Any]) -> Any:
        return fetch()

    def learning(self, optimizer: object | None) -> None:
        """An optimizer is about to step; or with None, a backward pass to run."""

    def saving(self) -> None:
        """A new checkpoint is about to be written."""

    def ending(self) -> None:
        """The script goes no further. If this returns, it is refused."""

    def tick(self) -> None:
        """From another thread, several times a second."""

    def run(self) -> NoReturn:
        script = self.script
        self._install()
        sys.argv = [script.name, *script.arguments]
        beside = os.path.dirname(os.path.realpath(script.name))
        sys.path.insert(0, self.folder if script.is_module else beside)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            if script.is_module:
                runpy.run_module(script.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(script.name), run_name="__main__")
        except SystemExit as error:
            if error.code:
                self.refuse(f"exited (status {error.code!r}) before it trained.", see_output=True)
        except Exception as error:
            self.refuse(f"failed:\n{users_traceback(error)}", may_end=False)
        self.refuse(f"ended before {self._awaited()}.{self.choices()}")

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Only one thread gets here, and nothing unwinds into the script's `finally` blocks and handlers."""
        with self._leaving, then_exit():
            yield

    def unhook(self) -> None:
        self.file_guard.active = False
        self._launches.remove()
        self._hooks.close()

    def reply(self, answer: object) -> None:
        with self.leaving():
            self.channel.send(answer)
            self.channel.receive()  # the supervisor ends us, with the workers

    def refuse(self, what: str, see_output: bool = False, may_end: bool = True) -> NoReturn:
        if os.getpid() != self._pid:
            launches.raise_alarm(self._alarm, what)
        if may_end:
            self.ending()
        self.reply(UserError(f"{self.script.name} {what}", see_output))
        raise AssertionError

    def _awaited(self) -> str:
        if self.script.loader:
            return f"it used --loader {self.script.loader}"
        return "it trained with a DataLoader" if self.loaders.all else "it built a DataLoader"

    def choices(self) -> str:
        if not self.loaders.all:
            return " If your data has one elsewhere, name it: loadertune my_module:make_loader"
        return f" Its loaders are {self.seen()}. Choose one with --loader N."

    def seen(self) -> str:
        return listed([str(used) for used in self.loaders.all], most=8)

    def _about_to(self, harm: str) -> None:
        advice = "Point its output at an empty folder, or move that file."
        self.refuse(f"was stopped before it could {harm}. {advice}")

    def _watch(self) -> None:
        deadline = time.monotonic() + self.script.deadline_seconds
        while not self._leaving.locked():
            if self._alarm.exists():
                self.refuse(self._alarm.read_text(encoding="utf-8"))
            if time.monotonic() > deadline:
                waited = format_seconds(self.script.deadline_seconds)
                self.refuse(
                    f"was stopped after {waited}, before {self._awaited()}. If it needs longer, raise"
                    f" --deadline.{self.choices()}"
                )
            self.tick()
            time.sleep(0.2)

    def _install(self) -> None:
        self.file_guard.install()
        self._launches.install()
        self._hooks.callback(internals.hook_iterators(self._start, self._fetch))
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._learn(optimizer))
        self._hooks.callback(hook.remove)
        self._before(torch.autograd, "backward", lambda *_, **__: self._learn(None))
        self._before(DataLoader, "__setattr__", self._set)
        self._before(atexit, "register", self._register)

    def _before(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def hooked(*arguments: Any, **keywords: Any) -> Any:
            if not self._leaving.locked():
                hook(*arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, name, hooked)
        self._hooks.callback(setattr, owner, name, original)

    def _set(self, loader: internals.Loader, name: str, value: object) -> None:
        if name == "dataset" and os.getpid() == self._pid:  # even a subclass that skips __init__ sets this
            self.loaders.note(loader, value)

    def _register(self, function: Any, *_: Any, **__: Any) -> None:
        outside = (frame for frame in source.frames() if source.package_of(frame) != "loadertune")
        if any(map(source.is_theirs, itertools.islice(outside, 1))) and source.runs_again_in_workers():
            self.exit_handler = getattr(function, "__name__", "a function")

    def _start(self, iterator: Any, loader: internals.Loader) -> None:
        if os.getpid() != self._pid:
            launches.check_child(self._alarm)
            return
        used = self._iterators[iterator] = self.loaders.note(loader, loader.dataset)
        used.loader = weakref.ref(loader)  # a framework may have rebuilt it
        used.iterations += 1
        self.starting(used, loader)
        if loader.num_workers and start_method_of(loader) != "fork" and source.runs_again_in_workers():
            self.refuse(
                f"was stopped: the workers of its loader at {used.site.place} would each run the whole"
                ' script again (no-main-guard). Put the training under `if __name__ == "__main__":`.'
            )

    def _fetch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        used = self._iterators.get(iterator)
        if used is None or os.getpid() != self._pid:
            return fetch()
        try:
            batch = self.fetching(used, iterator, fetch)
        except StopIteration:
            if used.number in self._recent:
                self._recent[used.number] = self._recent[used.number][0], False
            raise
        self._recent.pop(used.number, None)
        self._recent[used.number] = torch.is_grad_enabled(), True
        return batch

    def _learn(self, optimizer: object | None) -> None:
        if os.getpid() == self._pid:
            self.learning(optimizer)

    def _save(self) -> None:
        if os.getpid() == self._pid:
            self.saving()


def start_method_of(loader: internals.Loader) -> str:
    if loader.multiprocessing_context:
        return str(loader.multiprocessing_context.get_start_method())
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
