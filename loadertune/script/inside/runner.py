"""Runs a script as Python would, and stops it before it does harm or finishes training.

Every kind of run uses this runner, with its own first phase: first_run.py, later_run.py and fed_run.py.
A stopped script never resumes and never unwinds, so its `finally` blocks and exit handlers cannot save a
half-trained model. The thread that stops it sends the phase's last answer, and the supervisor then ends us.
"""

import contextlib
import logging
import math
import os
import runpy
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NoReturn

from loadertune import frameworks
from loadertune.script.files import file_guard
from loadertune.script.files.plan import Plan
from loadertune.script.inside import audit, launches, loops, safeguards
from loadertune.script.inside.events import PassCut, Phase, ScriptEvents
from loadertune.script.inside.loader_failures import LoaderFailures
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.run_length import framework_loop_in
from loadertune.script.inside.stops import Stop
from loadertune.target import Script
from loadertune.trial import internals, peers
from loadertune.trial.building import own_iterator
from loadertune.trial.channel import Channel
from loadertune.trial.main import then_exit
from loadertune.trial.tracebacks import users_traceback
from loadertune.units import format_seconds, listed

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


class ScriptRunner:
    def __init__(self, script: Script, channel: Channel) -> None:
        self.script = script
        self.channel = channel
        self.events = ScriptEvents()
        self.guard = file_guard.FileGuard(
            Plan.load(channel.folder), self._stop_before, self.events.report_write
        )
        self._alarm = launches.Alarm(channel.folder / "alarm")
        self._deadline = time.monotonic() + script.deadline_seconds
        self._made_for_validation: list[internals.Loader] = []  # Nothing else keeps these alive.
        self._failures = LoaderFailures()
        self._leaving = threading.Lock()

    def install(self) -> None:
        """Makes the patches and adds the listeners that every run needs."""
        events = self.events
        launch_guard = launches.LaunchGuard(self._alarm, self.refuse)
        events.undo_with_the_rest(launch_guard.install())
        self.guard.install()
        internals.call_first_in_spawned_children(file_guard.guard_a_child, self.channel.folder)
        own_iterator.record_constructor_calls()
        events.install()
        events.add(
            launch_guard,
            self._failures,
            safeguards.UploadGuard(events, self.refuse),
            safeguards.FinishGuard(events, self.refuse),
            safeguards.MainGuardCheck(self.refuse),
            safeguards.DataLoaderCheck(events, self.refuse, may_take_steps=self.script.measures_step),
            self.guard,
        )
        audit.install(lambda: events.listeners)

    def run(self, first_phase: Phase) -> NoReturn:
        script = self.script
        self.events.enter(first_phase, f"{script.name} is starting")
        sys.argv = [script.name, *script.arguments]
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            if script.is_module:
                sys.path.insert(0, self.events.folder)
                runpy.run_module(script.name, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.realpath(script.name)))
                runpy.run_path(os.path.abspath(script.name), run_name="__main__")
        except SystemExit as error:
            if error.code:
                self.refuse(f"exited (status {error.code!r}) before it trained.", see_output=True)
        except Exception as error:
            crash = Stop.crash(script.name, users_traceback(error))
            self._end(crash.blaming(self._failures.loader_that_raised(error)))
        self.refuse(f"ended before {self._awaited()}.{self.loader_advice()}")

    def stop(self, reason: str) -> NoReturn:
        """Stops the script because the phase is done with it. `reason` follows the word "because"."""
        self._end(Stop.planned(reason))

    def refuse(self, what: str, see_output: bool = False) -> NoReturn:
        """Stops the script because of what it did. `what` follows the script's name in a message."""
        if self.events.is_in_a_child:
            self._alarm.raise_from_a_child(what)
        self._end(Stop.refusal(self.script.name, what, see_output))

    def _end(self, stop: Stop) -> NoReturn:
        with self._leaving_the_script(stop.reason):
            answer = self.events.phase.last_answer(stop)
            peers.tell_of_our_end()
            self.channel.send(answer)
            self.channel.receive()  # This waits for the supervisor to end us, together with the workers.
        raise AssertionError("The process has exited.")

    @contextlib.contextmanager
    def taking_over(self, reason: str) -> Iterator[None]:
        """Stops the script, and runs the block in its place. The process exits as the block ends."""
        with self._leaving_the_script(reason):
            sys.settrace(None)
            self.events.uninstall()
            # The file guard stays, since a dataset may write too.
            self.events.listeners = (self.guard,)
            self.guard.stop = file_guard.deny
            yield

    @contextlib.contextmanager
    def _leaving_the_script(self, reason: str) -> Iterator[None]:
        """Lets only one thread in. Any other that tries to stop the script waits here for ever."""
        with self._leaving, then_exit(), self.events.loading():
            logger.debug("Stopped %s, because %s.", self.script.name, reason)
            yield

    def cut_the_epoch_short(self, is_last: bool) -> NoReturn:
        """Ends the pass whose next batch the script wants, so that it goes on to what follows an epoch."""
        progress = self.events.progress
        progress.is_past_the_last_epoch = is_last
        if progress.training_loop:
            # Short epochs may set off early stopping. Tracing sees that at once, but would slow timed steps.
            progress.training_loop.trace(lambda: self.refuse(safeguards.ABOUT_TO_FINISH))
        logger.debug("Cut an epoch short, so that the script goes on to what follows it.")
        raise PassCut

    def lift_the_deadline(self) -> None:
        self._deadline = math.inf

    def frameworks_validation_loaders(self, stack: loops.Stack) -> list[SeenLoader]:
        """Asks the framework that runs the loop for its validation loaders, which it may build much later."""
        running = framework_loop_in(stack)
        if not running:
            return []
        framework, loop = running
        found = []
        for made in framework.validation_loaders(loop):
            owner = frameworks.owner_of(made) or frameworks.PLAIN
            loader = owner.unwrap(made, "").data
            if internals.is_loader(loader):
                self._made_for_validation.append(loader)
                used = self.events.loaders.note(loader, loader.dataset)
                used.loader = weakref.ref(loader)
                found.append(used)
        return found

    def loader_advice(self) -> str:
        """Returns the sentences that tell the user how to name a loader, with a space before them."""
        loaders = self.events.loaders.all
        if not loaders:
            return " If your data has one elsewhere, name it: loadertune my_module:make_loader"
        names = listed([str(used) for used in loaders], most=8)
        return f" Its loaders are {names}. Choose one with --loader N."

    def _awaited(self) -> str:
        if self.script.loader:
            return f"it used --loader {self.script.loader}"
        if self.events.loaders.all:
            return "it trained with a DataLoader"
        return "it built a DataLoader"

    def _stop_before(self, harm: str) -> None:
        if self.events.is_in_a_child:
            file_guard.deny(harm)
        advice = "Point its output at an empty folder, or move that file."
        self.refuse(f"was stopped before it could {harm}. {advice}")

    def _watch(self) -> None:
        """Runs in a thread of its own, so that a script which reports nothing can be stopped too."""
        while not self._leaving.locked():
            self.events.report_tick()
            if peers.has_another_ended():
                self.refuse("was stopped, because another rank was.")
            silent = self._failures.loader_silent_for(self.script.patience_seconds)
            if silent:
                what = f"was stopped, because its loader at {silent.place} hung: {silent.failure.message}."
                self._end(Stop.refusal(self.script.name, what).blaming(silent))
            if time.monotonic() > self._deadline:
                waited = format_seconds(self.script.deadline_seconds)
                self.refuse(
                    f"was stopped after {waited}, before {self._awaited()}. If it needs longer, raise"
                    f" --deadline.{self.loader_advice()}"
                )
            time.sleep(_TICK_SECONDS)
