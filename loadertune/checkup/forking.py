"""Starts trial processes by forking the calling program. trial/forked.py says why, and runs in the fork."""

import multiprocessing
import os
import warnings
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

from loadertune import debug
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.processes.process import TrialProcess
from loadertune.trial import forked


class ForkingLauncher(LocalLauncher):
    """Starts each trial process as a fork of this process, so that it has the caller's live objects."""

    def __init__(self, echo: Echo | None) -> None:
        super().__init__(echo)
        self._forks: list[_Fork] = []

    def _launch(self, folder: Path, file_system_sharing: bool) -> TrialProcess:
        """Forks a new trial process, the child that reads the dataset, and returns a handle on it.

        The child closes the pipes that it inherits to the other children, so that it does not hold them open.
        """
        our_pipes = [self._cleanup.pipe, *(fork.stdin for fork in self._forks)]
        fork = _Fork(folder, file_system_sharing, our_pipes)
        self._forks.append(fork)
        return TrialProcess(self._cleanup, folder, self._echo, fork)


class _Fork:
    """A forked trial process, with the members of `subprocess.Popen` that `TrialProcess` uses."""

    def __init__(self, folder: Path, file_system_sharing: bool, our_pipes: Sequence[IO[bytes]]) -> None:
        """Forks a trial process, whose standard streams are pipes to this one.

        `our_pipes` are this process's ends of other pipes, which the fork must close.
        """
        its_stdin, our_stdin = os.pipe()
        our_stdout, its_stdout = os.pipe()
        our_stderr, its_stderr = os.pipe()
        still_open = [pipe.fileno() for pipe in our_pipes if not pipe.closed]
        handover = forked.Handover(
            standard_streams=(its_stdin, its_stdout, its_stderr),
            to_close=[our_stdin, our_stdout, our_stderr, *still_open],
            start_method=multiprocessing.get_start_method(allow_none=True),
            folder=str(folder),
            file_system_sharing=file_system_sharing,
            sends_its_log=debug.is_enabled(),
        )
        # The type stubs lack this context on Windows, where this code never runs.
        forking: Any = multiprocessing.get_context("fork")
        self._process: BaseProcess = forking.Process(target=forked.main, args=(handover,))
        with warnings.catch_warnings():
            # From 3.12 on, Python warns of any fork in a process that has threads.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()
        for descriptor in handover.standard_streams:
            os.close(descriptor)
        assert self._process.pid is not None
        self.pid = self._process.pid
        self.stdin: IO[bytes] = os.fdopen(our_stdin, "wb")
        self.stdout: IO[bytes] = os.fdopen(our_stdout, "rb")
        self.stderr: IO[bytes] = os.fdopen(our_stderr, "rb")

    def poll(self) -> int | None:
        """Returns the process's exit code, or None if it is still running."""
        return self._process.exitcode

    def wait(self) -> int:
        """Waits for the process to end, and returns its exit code."""
        self._process.join()
        return self._process.exitcode or 0

    def kill(self) -> None:
        self._process.kill()
