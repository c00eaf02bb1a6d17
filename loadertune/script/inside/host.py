"""Runs a script, and stops it before it does harm or finishes training.

Most of what we do to a script needs torch, which we must leave for the script to import. So the host holds
only what must be in place from the first line on: the guards, the deadline and the way to stop. Neither this
module nor any that it imports may import torch or NumPy. Once the script has imported torch, a Follower such
as the ScriptRunner joins in.

A stopped script never resumes and never unwinds, so its `finally` blocks and exit handlers cannot save a
half-trained model. The thread that stops it sends the last answer, and the supervisor then ends us.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from loadertune.script.files import file_guard
from loadertune.script.files.plan import Plan
from loadertune.script.inside import audit, launches, main_module, process_group, suspects
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.restarts import RestartGuard
from loadertune.script.inside.stops import Stop
from loadertune.target import Script
from loadertune.trial import child_processes
from loadertune.trial.channel import Channel
from loadertune.trial.main import then_exit
from loadertune.trial.tracebacks import users_traceback
from loadertune.units import format_seconds

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


class Follower:
    """The interface between the ScriptHost and the code that follows the script's loaders and steps.

    This base class itself is the follower until the script has imported torch.
    """

    def __init__(self, host: "ScriptHost") -> None:
        self.host = host

    @property
    def listeners(self) -> Sequence[Listener]:
        """The objects to tell when the script uses a file, starts a program or connects to the network."""
        return self.host.listeners

    def report_write(self, path: str, anew: bool) -> None:
        """Tell the listeners that a file is about to be written, or overwritten if `anew`."""
        for listener in self.listeners:
            listener.writing(path, anew)

    def tick(self) -> None:
        """Let each listener check its time limits. A background thread calls this several times a second."""
        for listener in self.listeners:
            listener.tick()

    def awaited_event(self) -> str:
        """Return what we are waiting for, worded to end the sentence "The script ended before ..."."""
        return "it built a DataLoader"

    def loader_advice(self) -> str:
        """Return the sentences that tell the user how to name a loader, with a space before them."""
        return " If your data has one elsewhere, name it: loadertune my_module:make_loader"

    def leaving(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which our own code runs once the script has been stopped."""
        return contextlib.nullcontext()

    def last_answer(self, stop: Stop) -> object:
        """Return the result or error for loadertune's main process, once the script has been stopped."""
        return stop.error


class ScriptHost:
    """Runs the user's script in this process, with its guards and its deadline, and can stop it for good."""

    def __init__(self, script: Script, channel: Channel) -> None:
        self.script = script
        self.channel = channel
        self.folder = os.getcwd()  # The script may move to another.
        self.follower = Follower(self)
        self.guard = file_guard.FileGuard(Plan.load(channel.folder), self._stop_before, self._report_write)
        self.alarm = launches.Alarm(channel.folder / "alarm")
        self.launch_guard = launches.LaunchGuard(self.alarm, self.refuse)
        restart_guard = RestartGuard(script.name, self.end)
        # A follower puts these listeners after its own.
        self.listeners: list[Listener] = [restart_guard, self.launch_guard, self.guard]
        # When the script fails, each of these functions may add an explanation to the Stop.
        self.explainers: list[Callable[[Stop, BaseException], Stop]] = [suspects.explain]
        self.began = time.monotonic()
        self._pid = os.getpid()
        self._deadline = self.began + script.deadline_seconds
        self._leaving = threading.Lock()

    @property
    def is_in_a_child(self) -> bool:
        """True if this code runs in a process that the script has forked."""
        return os.getpid() != self._pid

    def install(self) -> None:
        """Make the patches that every run needs from the script's first line on.

        They protect the user's files, and notice a script that starts its training in other processes.
        """
        self.launch_guard.install()
        self.guard.install()
        process_group.allow_leading_it()
        child_processes.call_first_in_spawned_children(file_guard.guard_a_child, self.channel.folder)
        audit.install(lambda: self.follower.listeners)

    def run(self) -> NoReturn:
        """Run the script, and tell loadertune's main process if it crashes or ends before we stop it.

        A child that the script forks returns through this function too, and must exit as under plain Python.
        """
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            main_module.run(self.script)
        except SystemExit as error:
            if self.is_in_a_child:
                _exit_as_python_would(error)
            if error.code:
                what = f"exited (status {error.code!r}) before it trained."
                self._fail(Stop.refusal(self.script.name, what, see_output=True), error)
        except (Exception, KeyboardInterrupt) as error:
            if self.is_in_a_child:
                raise
            self._fail(Stop.crash(self.script.name, users_traceback(error)), error)
        if self.is_in_a_child:
            _exit_as_python_would(SystemExit())
        what = f"ended before {self.follower.awaited_event()}.{self.follower.loader_advice()}"
        stop = Stop.refusal(self.script.name, what)
        self.end(replace(stop, has_finished=True))

    def _fail(self, stop: Stop, error: BaseException) -> NoReturn:
        """Report that the script has raised `error`, with any hints about its cause, and never return.

        Each function in `explainers` may add to `stop`, for example the loader that raised the error.
        """
        for explain in self.explainers:
            stop = explain(stop, error)
        self.end(stop)

    def refuse(self, what: str, see_output: bool = False) -> NoReturn:
        """Stop the script because of something that it did.

        `what` follows the script's name in the user's message. `see_output` refers the user to the script's
        output.
        """
        if self.is_in_a_child:
            self.alarm.raise_from_a_child(what)
        self.end(Stop.refusal(self.script.name, what, see_output))

    def end(self, stop: Stop) -> NoReturn:
        """Stop the script for good: send our result or error to loadertune's main process, and block.

        That process then kills this one. No exception is raised, so the script's `finally` blocks and exit
        handlers cannot save a half-trained model.
        """
        with self.leaving_the_script(stop.reason):
            answer = self.follower.last_answer(stop)
            if stop.error.see_output:
                _flush_the_output()
            self.channel.send(answer)
            self.channel.receive()  # This waits for the supervisor to end us, together with the workers.
        raise AssertionError("The process has exited.")

    @contextlib.contextmanager
    def leaving_the_script(self, reason: str) -> Iterator[None]:
        """Run the block in place of the script, and exit the process when the block ends.

        Only the first thread to arrive gets in. Any other thread waits here for ever.
        """
        with self._leaving, then_exit(), self.follower.leaving():
            logger.debug("Stopped %s, because %s.", self.script.name, reason)
            yield

    def lift_the_deadline(self) -> None:
        """Let the script run for as long as it takes from now on."""
        self._deadline = math.inf

    def _report_write(self, path: str, anew: bool) -> None:
        self.follower.report_write(path, anew)

    def _stop_before(self, harm: str) -> None:
        """Stop the script before it harms a file. In a forked child, only make the operation fail.

        `harm` says what the script was about to do, such as "delete data.csv".
        """
        if self.is_in_a_child:
            file_guard.deny(harm)
        advice = "Point its output at an empty folder, or move that file."
        self.refuse(f"was stopped before it could {harm}. {advice}")

    def _watch(self) -> None:
        """Run the periodic checks several times a second, and stop the script once `--deadline` has passed.

        This runs in a thread of its own, so that a script which hangs, or never uses a loader, can be stopped
        too.
        """
        while not self._leaving.locked():
            self.follower.tick()
            if time.monotonic() > self._deadline:
                waited = format_seconds(self.script.deadline_seconds)
                self.refuse(
                    f"was stopped after {waited}, before {self.follower.awaited_event()}. If it needs longer,"
                    f" raise --deadline.{self.follower.loader_advice()}"
                )
            time.sleep(_TICK_SECONDS)


def _flush_the_output() -> None:
    """Flush both the current and the original standard output, ignoring any error."""
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(Exception):  # The script may have closed or replaced it.
            if stream:
                stream.flush()


def _exit_as_python_would(exit_: SystemExit) -> NoReturn:
    """End a child that the script made with `os.fork`, with the exit status that Python would give it.

    Its parent goes on, and may wait for that status.
    """
    _flush_the_output()
    status = exit_.code or 0
    if not isinstance(status, int):
        status = 1  # The script passed a message to `sys.exit`.
    os._exit(status)
