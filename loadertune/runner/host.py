"""One host process, seen from the supervisor."""

import contextlib
import io
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, cast

import psutil

from loadertune.model.messages import GREETING, Beat, receive, send
from loadertune.model.trial import Failure
from loadertune.runner.guard import Guard, end_family, library_path
from loadertune.runner.output import Output
from loadertune.runner.watchdog import Patience, Watchdog
from loadertune.system import processes
from loadertune.system.allowance import Allowance

# A script, not `-m`, because spawned workers run a training script's top level again.
_SCRIPT = """\
import sys
if __name__ == "__main__":
    sys.path[:] = {path!r}
    from loadertune.host.launch import main
    main({folder!r}, {run_folder!r}, {file_system_sharing!r})
else:
    import torch.multiprocessing
    if {file_system_sharing!r}:
        torch.multiprocessing.set_sharing_strategy("file_system")
"""
_POLL_SECONDS = 0.1
_RECOVERY_SECONDS = 1.0


class Host:
    def __init__(
        self, guard: Guard, number: int, file_system_sharing: bool, echo: Callable[[str], None] | None
    ) -> None:
        self.number = number
        self._guard = guard
        self._allowance = Allowance()
        folder = guard.folder / str(number)
        folder.mkdir()
        script = folder / "host.py"
        text = _SCRIPT.format(
            path=library_path(),
            folder=str(folder),
            run_folder=str(guard.folder),
            file_system_sharing=file_system_sharing,
        )
        script.write_text(text, encoding="utf-8")
        self._process = subprocess.Popen(
            [sys.executable, str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1"} if echo else None,
            **processes.detached(),
        )
        self._born = psutil.Process(self._process.pid).create_time()
        guard.adopt(self._process.pid, self._born)
        self.output = Output(cast(io.BufferedReader, self._process.stderr), echo)
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(EOFError, OSError):
            next((line for line in pipe if line == GREETING[1:]), None)
            while True:
                self._messages.put(receive(pipe))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, patience: Patience) -> object:
        """The answer, or a Failure."""
        assert self._process.stdin
        self.output.tail = ""
        with contextlib.suppress(OSError):  # `answer` reports a dead host
            send(self._process.stdin, request)
        return self.answer(patience)

    def answer(self, patience: Patience) -> object:
        # Forked workers inherit the pipe, so a dead host gives no end-of-file: watch the pid.
        watchdog = Watchdog(self._process.pid, self._born, patience, self._allowance)
        while True:
            was_alive = self.alive
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
                if not isinstance(message, Beat):
                    return message
                if message.workers != watchdog.beat.workers:
                    self._guard.remember(message.workers)
                watchdog.hear(message)
                was_alive = True
            if not was_alive:
                self.stop()
                ending = processes.describe_exit(self._process.returncode)
                return Failure("crash", f"the process {ending}", self.output.last_lines())
            failure = watchdog.verdict() or (
                self.output.cause() if watchdog.silence > 1 and watchdog.beat.workers else None
            )
            if failure:
                self._recover(failure, watchdog.beat.workers)
                return failure

    def _recover(self, failure: Failure, workers: tuple[int, ...]) -> None:
        """Killing only the workers often saves a host whose dataset was dear to build."""
        if workers and failure.code != "out-of-time":
            processes.kill(p for p in processes.family(self._process.pid, self._born) if p.pid in workers)
            deadline = time.monotonic() + _RECOVERY_SECONDS
            with contextlib.suppress(queue.Empty):
                while isinstance(self._messages.get(timeout=max(0, deadline - time.monotonic())), Beat):
                    pass
                processes.remove_shared_files(workers)
                return
        self.stop()

    def stop(self) -> None:
        killed, _ = end_family(self._process.pid, self._born)
        self._process.kill()
        self._process.wait()
        processes.remove_shared_files(killed)
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
