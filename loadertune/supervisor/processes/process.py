"""One trial process, seen from the supervisor."""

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
_RECOVERY_SECONDS = 1.0
_MOST_STACKS = 4
_AS_OUTPUT_READS_IT = {"PYTHONIOENCODING": "utf-8:backslashreplace"}  # a pipe on Windows has a code page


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
    """`server` names the module whose `serve` answers requests."""
    arguments = (server, str(folder), file_system_sharing, debug.is_enabled())
    # A script that imports torch, because spawned workers run a training script's top level again.
    source = script_for(_MAIN, *arguments, when_imported="import torch")
    return start_python(source, folder, echo, _AS_OUTPUT_READS_IT)


def start_python(
    source: str,
    folder: Path,
    echo: Echo | None,
    variables: dict[str, str],
    prefix: Sequence[str] = (),
    screen: PseudoTerminal | None = None,
    inherited: Sequence[int] = (),
) -> Child:
    """Saves the source in the folder, and runs it. `prefix` goes before its command.

    What it prints goes to `screen`, if there is one. The `inherited` descriptors are closed in this process.
    """
    script = folder / "trial_process.py"
    script.write_text(source, encoding="utf-8")
    environment = os.environ | variables
    if sys.platform == "win32":
        environment |= _AS_OUTPUT_READS_IT
    unbuffered = ["-u"] if echo else []
    child = subprocess.Popen(
        [*prefix, sys.executable, *unbuffered, str(script)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=screen.theirs if screen else subprocess.PIPE,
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

    def wanted(self, printed: Callable[[], str]) -> None: ...
    def close(self) -> None: ...


class TrialProcess:
    def __init__(
        self,
        cleanup: CleanupProcess,
        folder: Path,
        echo: Echo | None,
        child: Child,
        supply: InputSupply | None = None,
    ) -> None:
        self._supply = supply
        self._process = child
        self._cleanup = cleanup
        self._name = folder.name
        self._secrets = secrets_of([], os.environ)
        self._ready = False
        self._stopped = False
        self._stopping = threading.Lock()
        self._resources = Resources()
        self._born = processes.birth_of(self._process.pid)
        cleanup.adopt(self._process.pid, self._born)
        self._output = Output(cast(io.BufferedReader, self._process.stderr), echo)
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(EOFError, OSError):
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
        message = scrub(record.message, self._secrets)
        logging.getLogger(record.logger_name).debug("[process %s] %s", self._name, message)

    def _note_secrets(self, request: object) -> None:
        """Learns from a trial process's first request which arguments its records must not repeat."""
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
        """`deadline` is on time.monotonic(). A failure names the cause that the process's output shows."""
        if not self._ready:
            greeting = self._answer(deadline, NO_LIMIT)
            if isinstance(greeting, Failure):
                return greeting
            self._ready = True
        self._note_secrets(request)
        assert self._process.stdin
        self._output.tail = ""
        with contextlib.suppress(OSError, ValueError):  # `_answer` reports a dead trial process
            messages.send(self._process.stdin, request)
        return cast("Answer | Failure", self._with_causes(self._answer(deadline, waits)))

    def _with_causes(self, answer: object) -> object:
        if isinstance(answer, UserError) and answer.see_output and (said := self._output.last_lines(4)):
            return replace(answer, message=f"{answer.message}\nIt printed:\n{said}", see_output=False)
        if isinstance(answer, Trial | Calibration | Reading) and answer.failure:
            return replace(answer, failure=self._named(answer.failure))
        return self._named(answer) if isinstance(answer, Failure) else answer

    def _named(self, failure: Failure) -> Failure:
        return failure if failure.code == "out-of-time" else self._output.cause(failure.message) or failure

    def _answer(self, deadline: float, waits: Waits) -> object:
        # Forked workers inherit the pipe, so a dead trial process gives no end-of-file: watch the pid.
        watchdog = Watchdog(self._process.pid, self._born, deadline, waits, self._resources)
        while True:
            was_alive = self.alive
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
                if not isinstance(message, Heartbeat):
                    return message
                if message.workers != watchdog.heartbeat.workers:
                    self._cleanup.remember(message.workers)
                watchdog.hear(message)
                was_alive = True
            if not was_alive:
                self.stop()
                ending = processes.describe_exit(self._process.wait())
                return Failure("crash", f"the process {ending}", self._output.last_lines())
            is_stuck = watchdog.silence > 1 and watchdog.heartbeat.workers
            failure = watchdog.verdict() or (self._output.cause() if is_stuck else None)
            if failure and failure.code == "hang":
                processes.ask_for_stacks(watchdog.heartbeat.workers[:_MOST_STACKS])
                failure = with_place(failure, self._output.tail)
            if failure:
                logger.debug("Gave up waiting for process %s: %s.", self._name, failure.code)
                self._recover(failure, watchdog.heartbeat.workers)
                return failure

    def _recover(self, failure: Failure, workers: tuple[int, ...]) -> None:
        """Killing only the workers often saves a trial process whose dataset was costly to build."""
        if workers and failure.code != "out-of-time":
            processes.kill(p for p in processes.family(self._process.pid, self._born) if p.pid in workers)
            deadline = time.monotonic() + _RECOVERY_SECONDS
            with contextlib.suppress(queue.Empty):
                while isinstance(self._messages.get(timeout=max(0, deadline - time.monotonic())), Heartbeat):
                    pass
                processes.remove_shared_files(workers)
                return
        self.stop()

    def stop(self) -> None:
        with self._stopping:
            if not self._stopped:  # by now its id may be another process's
                self._end()
                self._stopped = True

    def _end(self) -> None:
        killed, _ = end_family(self._process.pid, self._born)
        self._process.kill()
        self._process.wait()
        processes.remove_shared_files(killed)
        if self._supply:
            self._supply.close()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
