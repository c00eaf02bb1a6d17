"""Talks to one trial process from the supervisor: sends requests, waits for answers, and detects hangs."""

import contextlib
import io
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol, cast

from loadertune import debug
from loadertune.machine import processes
from loadertune.machine.resources import Resources
from loadertune.privacy import scrub, secrets_of
from loadertune.protocol import messages
from loadertune.protocol.messages import (
    NO_LIMIT,
    Answer,
    Build,
    FindLoaders,
    Heartbeat,
    Request,
    UserError,
    Waits,
)
from loadertune.protocol.reading import Reading
from loadertune.results import Calibration, Failure, Trial
from loadertune.supervisor.processes.cleanup import CleanupProcess, end_family
from loadertune.supervisor.processes.output import Echo, Output
from loadertune.supervisor.processes.stacks import with_place
from loadertune.supervisor.processes.startup import script_for
from loadertune.supervisor.processes.terminal import PseudoTerminal
from loadertune.supervisor.processes.watchdog import Watchdog

logger = logging.getLogger(__name__)

_MAIN = "loadertune.trial.main"
_POLL_SECONDS = 0.1
# After its workers are killed, a trial process gets this long to show that it still works.
_RECOVERY_SECONDS = 1.0
# At most this many hung workers are asked to print their stacks.
_MOST_STACKS = 4
# `Output` decodes UTF-8, while a pipe on Windows would otherwise use the system's code page.
_UTF8_OUTPUT = {"PYTHONIOENCODING": "utf-8:backslashreplace"}


class Child(Protocol):
    """The members of `subprocess.Popen` that a trial process needs. All three of its streams are pipes."""

    @property
    def pid(self) -> int: ...
    @property
    def stdin(self) -> IO[bytes] | None: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    @property
    def stderr(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def kill(self) -> None: ...


def fresh_python(folder: Path, echo: Echo | None, file_system_sharing: bool, server: str) -> Child:
    """Starts a new Python that will build the dataset and measure it as it is asked to.

    `server` names the module whose `serve` answers those requests. `folder` is for its temporary files.
    """
    arguments = (server, str(folder), file_system_sharing, debug.is_enabled())
    # Spawned workers import the main script again. This one then imports torch, as a training script would.
    source = script_for(_MAIN, *arguments, when_imported="import torch")
    return start_python(source, folder, echo, _UTF8_OUTPUT)


def start_python(
    source: str,
    folder: Path,
    echo: Echo | None,
    variables: dict[str, str],
    prefix: Sequence[str] = (),
    screen: PseudoTerminal | None = None,
    inherited: Sequence[int] = (),
) -> Child:
    """Saves the source as a script in the folder, and starts a Python that runs it.

    `variables` are added to its environment, and `prefix` goes before its command. What it prints goes to the
    pseudo-terminal `screen` if there is one, and else to a pipe. The `inherited` descriptors are passed to
    it, and closed here.
    """
    script = folder / "trial_process.py"
    script.write_text(source, encoding="utf-8")
    environment = os.environ | variables
    if sys.platform == "win32":
        environment |= _UTF8_OUTPUT
    command = [*prefix, sys.executable]
    if echo:
        command.append("-u")  # Unbuffered output can be shown as it is printed.
    command.append(str(script))
    stderr = subprocess.PIPE
    if screen:
        stderr = screen.theirs
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=environment,
        pass_fds=inherited,
        **processes.detached(),
    )
    for descriptor in inherited:
        os.close(descriptor)
    if screen:
        os.close(screen.theirs)
        child.stderr = os.fdopen(screen.ours, "rb")
    return child


class InputSupply(Protocol):
    """The source of a script's standard input."""

    def wanted(self, printed: Callable[[], str]) -> None:
        """Is called when the script waits for input. `printed` returns its last lines, such as a prompt."""

    def close(self) -> None: ...


class TrialProcess:
    """The supervisor's end of one trial process, which holds the dataset and answers requests about it."""

    def __init__(
        self,
        cleanup: CleanupProcess,
        folder: Path,
        echo: Echo | None,
        child: Child,
        supply: InputSupply | None = None,
    ) -> None:
        """Takes charge of a started child process: registers it for cleanup, and reads its output.

        `echo` shows that output, and `supply` provides a script's standard input.
        """
        self._supply = supply
        self._process = child
        self._cleanup = cleanup
        self._name = folder.name
        self._secrets = secrets_of([], os.environ)
        self._ready = False
        self._stopped = False
        self._stopping = threading.Lock()
        self._resources = Resources()
        self._born = processes.creation_time_of(self._process.pid)
        cleanup.adopt(self._process.pid, self._born)
        self._output = Output(cast(io.BufferedReader, self._process.stderr), echo)
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def _listen(self, pipe: IO[bytes]) -> None:
        """Receives the process's messages in a background thread, until its pipe closes.

        Debug records are logged, requests for input are passed on, and all other messages are queued.
        """
        with pipe, contextlib.suppress(EOFError, OSError):
            # Whatever Python printed as it started comes before the greeting, and is skipped.
            for line in pipe:
                if line == messages.GREETING[1:]:
                    break
            while True:
                message = messages.receive(pipe)
                if isinstance(message, debug.DebugRecord):
                    self._log_record(message)
                elif isinstance(message, messages.InputWanted) and self._supply:
                    self._supply.wanted(lambda: self._output.last_lines(4))
                else:
                    self._messages.put(message)

    def _log_record(self, record: debug.DebugRecord) -> None:
        """Logs a debug message from the trial process here, with credentials removed."""
        message = scrub(record.message, self._secrets)
        logging.getLogger(record.logger_name).debug("[process %s] %s", self._name, message)

    def _note_secrets(self, request: object) -> None:
        """Notes any credentials among the user's arguments in this request, to keep them out of the log."""
        if isinstance(request, FindLoaders):
            self._secrets = secrets_of([request.script], os.environ)
        elif isinstance(request, Build):
            targets = [request.options.target]
            if request.options.collate_fn:
                targets.append(request.options.collate_fn)
            self._secrets = secrets_of(targets, os.environ)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request[Answer], deadline: float, waits: Waits = NO_LIMIT) -> Answer | Failure:
        """Sends a request to the process, and returns its answer or a failure.

        `deadline` is a time on `time.monotonic()`. `waits` says how long a batch and a start should take, so
        that a hang can be detected. A failure names the cause that the process's output shows, if any.
        """
        if not self._ready:
            greeting = self._answer(deadline, NO_LIMIT)
            if isinstance(greeting, Failure):
                return greeting
            self._ready = True
        self._note_secrets(request)
        assert self._process.stdin
        self._output.tail = ""
        with contextlib.suppress(OSError, ValueError):  # If the process is dead, `_answer` reports that.
            messages.send(self._process.stdin, request)
        answer = self._answer(deadline, waits)
        return cast("Answer | Failure", self._with_causes(answer))

    def _with_causes(self, answer: object) -> object:
        """Returns the answer, with any error in it explained by what the process has printed."""
        if isinstance(answer, UserError) and answer.see_output:
            printed = self._output.last_lines(4)
            if printed:
                return replace(answer, message=f"{answer.message}\nIt printed:\n{printed}", see_output=False)
        if isinstance(answer, Trial | Calibration | Reading) and answer.failure:
            return replace(answer, failure=self._with_known_cause(answer.failure))
        if isinstance(answer, Failure):
            return self._with_known_cause(answer)
        return answer

    def _with_known_cause(self, failure: Failure) -> Failure:
        """Returns the more specific failure that the process's output shows, or else the given one."""
        if failure.code == "out-of-time":
            return failure
        return self._output.cause(failure.message) or failure

    def _answer(self, deadline: float, waits: Waits) -> object:
        """Waits for the process's next message other than a heartbeat, and returns it.

        It returns a failure instead if the process dies, hangs, exhausts memory or passes the deadline.
        """
        watchdog = Watchdog(self._process.pid, self._born, deadline, waits, self._resources)
        while True:
            # Forked workers inherit the pipe, so a death gives no end-of-file. The pid is polled instead.
            was_alive = self.alive
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
                if not isinstance(message, Heartbeat):
                    return message
                if message.workers != watchdog.heartbeat.workers:
                    self._cleanup.remember(message.workers)
                watchdog.record(message)
                was_alive = True  # Further messages may be queued, even if the process has died since.
            if not was_alive:
                self.stop()
                ending = processes.describe_exit(self._process.wait())
                return Failure("crash", f"the process {ending}", self._output.last_lines())
            failure = self._reason_to_give_up(watchdog)
            if failure:
                logger.debug("Gave up waiting for process %s: %s.", self._name, failure.code)
                self._recover(failure, watchdog.heartbeat.workers)
                return failure

    def _reason_to_give_up(self, watchdog: Watchdog) -> Failure | None:
        """Returns why waiting for the running process is pointless, or None if it may still answer.

        For a hang, the workers are asked for their stacks, so that the failure can say where they wait.
        """
        workers = watchdog.heartbeat.workers
        workers_are_silent = watchdog.silence > 1 and bool(workers)
        failure = watchdog.verdict()
        if failure is None and workers_are_silent:
            failure = self._output.cause()
        if failure and failure.code == "hang":
            processes.ask_for_stacks(workers[:_MOST_STACKS])
            failure = with_place(failure, self._output.tail)
        return failure

    def _recover(self, failure: Failure, workers: tuple[int, ...]) -> None:
        """Ends a request that has failed: kills its workers, and the trial process too if that stays stuck.

        Killing only the workers often saves a trial process whose dataset was costly to build.
        """
        if workers and failure.code != "out-of-time":
            family = processes.family(self._process.pid, self._born)
            processes.kill(member for member in family if member.pid in workers)
            if self._answers_within(_RECOVERY_SECONDS):
                processes.remove_shared_files(workers)
                return
        self.stop()

    def _answers_within(self, seconds: float) -> bool:
        """Returns True if a message other than a heartbeat arrives in time. That message is discarded."""
        deadline = time.monotonic() + seconds
        while True:
            seconds_left = max(0, deadline - time.monotonic())
            try:
                message = self._messages.get(timeout=seconds_left)
            except queue.Empty:
                return False
            if not isinstance(message, Heartbeat):
                return True

    def stop(self) -> None:
        """Kills the process and its descendants. It may be called again, and from any thread."""
        with self._stopping:
            if not self._stopped:  # Once it has been stopped, its pid may belong to another process.
                self._end()
                self._stopped = True

    def _end(self) -> None:
        """Kills the process and its descendants, removes their shared-memory files, and closes its input."""
        killed, _ = end_family(self._process.pid, self._born)
        self._process.kill()
        self._process.wait()
        processes.remove_shared_files(killed)
        if self._supply:
            self._supply.close()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
