"""Runs a script as Python would, and stops it before it does harm or finishes training. It never resumes."""

import ast
import contextlib
import os
import runpy
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from loadertune import frameworks
from loadertune.execution.trial_process import internals, own_iterator, peers
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.main import then_exit
from loadertune.execution.trial_process.tracebacks import users_traceback
from loadertune.model.messages import UserError
from loadertune.model.target import Script
from loadertune.model.units import format_seconds, listed
from loadertune.results import PICKLING
from loadertune.script import launches, loops, source
from loadertune.script.devices import devices_of
from loadertune.script.hooks import Hooks
from loadertune.script.loaders import SeenLoader
from loadertune.script.protection import commands, file_guard
from loadertune.script.protection.plan import Plan
from loadertune.script.run_length import trainer_in

_MOST_STEPS_WITHOUT_A_LOADER = 16  # a warm-up on made-up batches takes fewer
_OUTWARD = {"socket.connect", "http.client.send", *commands.STARTS}


class Interception(Hooks):
    def __init__(self, script: Script, channel: Channel) -> None:
        self.alarm = launches.Alarm(channel.folder / "alarm")
        super().__init__(self.alarm)
        self.script, self.channel = script, channel
        self.devices: set[str] = set()
        self.training_loop: loops.TrainingLoop | None = None
        self.loops_around_the_optimizer: set[ast.AST] = set()  # over seeds or folds, not over epochs
        self.is_past_the_last_epoch = False
        self.deadline = time.monotonic() + script.deadline_seconds
        self.guard = file_guard.FileGuard(Plan.load(channel.folder))
        self._launches = launches.Launches(self.alarm, self.refuse)
        self._learners: set[int] = set()
        self._steps_without_a_loader = 0
        self._made_for_validation: list[internals.Loader] = []
        self._leaving = threading.Lock()
        self._is_hooked = True

    def ending(self, why: str) -> None:
        """The script goes no further, for the reason given. If this returns, it is refused."""

    def writing(self, path: str, anew: bool) -> None:
        self._check_training_goes_on()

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
            self.failed(f"failed:\n{users_traceback(error)}")
        self.refuse(f"ended before {self._awaited()}.{self.choices()}")

    def failed(self, what: str) -> NoReturn:
        self.reply(UserError(f"{self.script.name} {what}"))

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Only one thread gets here, and nothing unwinds into the script's `finally` blocks and handlers."""
        with self._leaving, then_exit(), self.loading():
            yield

    def unhook(self) -> None:
        """The file guard stays, since a dataset may write too."""
        self.guard.stop, self._is_hooked = file_guard.deny, False
        self._launches.remove()
        super().unhook()

    def reply(self, answer: object) -> NoReturn:
        with self.leaving():
            self.send_last(answer)
        raise AssertionError

    def send_last(self, answer: object) -> None:
        peers.tell_of_our_end()
        self.channel.send(answer)
        self.channel.receive()  # the supervisor ends us, with the workers

    def refuse(self, what: str, see_output: bool = False) -> NoReturn:
        if os.getpid() != self.pid:
            self.alarm.raise_from_a_child(what)
        self.ending(f"it {what.partition('. ')[0].rstrip('.')}")
        self.reply(UserError(f"{self.script.name} {what}", see_output))

    def choices(self) -> str:
        if not self.loaders.all:
            return " If your data has one elsewhere, name it: loadertune my_module:make_loader"
        return f" Its loaders are {self.seen()}. Choose one with --loader N."

    def seen(self) -> str:
        return listed([str(used) for used in self.loaders.all], most=8)

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        if (
            internals.settings_of(loader).multiprocessing_context in PICKLING
            and source.runs_again_in_workers()
        ):
            self.refuse(
                f"was stopped: the workers of its loader at {used.site.place} would each run the whole"
                ' script again (no-main-guard). Put the training under `if __name__ == "__main__":`.'
            )

    def building_an_optimizer(self) -> None:
        if not self.training_loop:
            self.loops_around_the_optimizer |= {loop.node for loop in loops.loops_in(loops.current_stack())}

    def learning(self, learner: Any) -> None:
        if not self.devices or (hasattr(learner, "param_groups") and id(learner) not in self._learners):
            self._learners.add(id(learner))
            self.devices |= devices_of(learner)
        if self.live is None:
            self._steps_without_a_loader += 1
            if self._steps_without_a_loader > _MOST_STEPS_WITHOUT_A_LOADER * self.script.measures_step:
                self.refuse(
                    "is unsupported: it trains on batches that do not come from torch's DataLoader, which is"
                    " what loadertune tunes."
                )
        elif not self.training_loop and (around := self.loops_in(loops.current_stack())):
            self.training_loop = loops.TrainingLoop(around)

    def stop_as_the_loop_ends(self) -> None:
        """Short epochs may set off early stopping. Tracing is exact, but too slow for timed steps."""
        if self.training_loop:
            self.training_loop.trace(lambda: self.refuse("was about to finish training."))

    def loops_in(self, stack: loops.Stack) -> list[loops.Loop]:
        return loops.loops_in(stack, but_not=self.loops_around_the_optimizer)

    def frameworks_validation_loaders(self, stack: loops.Stack) -> list[SeenLoader]:
        """It may build them only much later, so we ask for them now."""
        if not (trainer := trainer_in(stack)):
            return []
        found = []
        for made in trainer[0].validation_loaders(trainer[1]):
            loader = (frameworks.owner_of(made) or frameworks.PLAIN).unwrap(made, "").data
            if internals.is_loader(loader):
                self._made_for_validation.append(loader)
                found.append(self.loaders.note(loader, loader.dataset))
                found[-1].loader = weakref.ref(loader)
        return found

    def _awaited(self) -> str:
        if self.script.loader:
            return f"it used --loader {self.script.loader}"
        return "it trained with a DataLoader" if self.loaders.all else "it built a DataLoader"

    def _about_to(self, harm: str) -> None:
        if os.getpid() != self.pid:
            file_guard.deny(harm)
        advice = "Point its output at an empty folder, or move that file."
        self.refuse(f"was stopped before it could {harm}. {advice}")

    def _is_script_acting(self) -> bool:
        return os.getpid() == self.pid and not self.is_loading and self._is_hooked

    def _check_training_goes_on(self) -> None:
        loop = self.training_loop if self._is_script_acting() else None
        if loop and (self.is_past_the_last_epoch or loop.has_ended()):
            self.refuse("was about to finish training.")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Once the model has changed, whatever the script sends might be that model."""
        if event not in _OUTWARD or not self.devices:
            return
        words = commands.command_of(event, arguments)
        connects = event == "http.client.send" or (
            event == "socket.connect" and isinstance(arguments[1], tuple)
        )
        if (connects or commands.could_upload(words)) and self._is_script_acting():
            self.refuse("was about to use the network, where it might publish its model.")
        if words:
            self._check_training_goes_on()

    def _watch(self) -> None:
        while not self._leaving.locked():
            if message := self.alarm.message():
                self.refuse(message)
            if peers.has_another_ended():
                self.refuse("was stopped, because another rank was.")
            if self.training_loop and self.training_loop.has_ended():
                self.refuse("was about to finish training.")
            if time.monotonic() > self.deadline:
                waited = format_seconds(self.script.deadline_seconds)
                self.refuse(
                    f"was stopped after {waited}, before {self._awaited()}. If it needs longer, raise"
                    f" --deadline.{self.choices()}"
                )
            self.tick()
            time.sleep(0.2)

    def _install(self) -> None:
        self._launches.install()
        sys.addaudithook(self._audit)
        self.guard.stop, self.guard.writing = self._about_to, self.writing
        self.guard.install()
        internals.call_first_in_spawned_children(file_guard.guard_a_child, self.channel.folder)
        own_iterator.record_constructor_calls()
        self.hook()
