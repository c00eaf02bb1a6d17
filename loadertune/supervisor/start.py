"""Starts a tuning on this machine. With --ranks N it runs under torchrun, and rank 0 reports back."""

import contextlib
import functools
import io
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

import psutil

from loadertune.errors import LoadertuneError
from loadertune.machine import processes
from loadertune.machine.resources import Resources
from loadertune.options import Options
from loadertune.protocol.messages import receive, send
from loadertune.results import Result
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.job import Job
from loadertune.supervisor.processes.cleanup import CleanupProcess
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.processes.output import Echo, Output
from loadertune.supervisor.processes.startup import script_for

Outcome = Result | BaseException | None
_RANK_BYTES = 700 << 20  # a supervisor and two trial processes, each with torch


def tune_here(options: Options, listener: Listener, echo: Echo | None) -> Result:
    if options.ranks > 1:
        return _on_ranks(options, listener, echo)
    with contextlib.closing(LocalLauncher(echo)) as launcher:
        return Job.run(options, listener, Environment(launcher))


def _on_ranks(options: Options, listener: Listener, echo: Echo | None) -> Result:
    if options.ranks * _RANK_BYTES > Resources().memory()[1]:
        raise LoadertuneError(
            f"{options.ranks:,} ranks would not fit in this machine's free memory. Lower --ranks."
        )
    listener.doing(f"Starting {options.ranks} ranks")
    with contextlib.closing(CleanupProcess()) as cleanup:
        folder = cleanup.folder
        (folder / "options").write_bytes(pickle.dumps((options, echo is not None)))
        (folder / "rank.py").write_text(script_for(__name__, str(folder)), encoding="utf-8")
        with (folder / "messages").open("w+b") as messages:
            launcher = _launch(options.ranks, folder)
            cleanup.adopt(launcher.pid, psutil.Process(launcher.pid).create_time())
            output = Output(cast(io.BufferedReader, launcher.stdout), echo)
            try:
                outcome = _relay(messages, launcher, listener)
            except KeyboardInterrupt:
                (folder / "stop").touch()
                outcome = _relay(messages, launcher, listener)
    launcher.wait()
    if isinstance(outcome, BaseException):
        raise outcome
    if outcome is None:
        said = output.last_lines(20)
        raise LoadertuneError(f"Rank 0 was lost, or never started. torchrun said:\n{said}", 1)
    return outcome


def _launch(ranks: int, folder: Path) -> "subprocess.Popen[bytes]":
    flags = [f"--nproc-per-node={ranks}", f"--log-dir={folder / 'logs'}", "--rdzv-backend=c10d"]
    flags += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *flags, str(folder / "rank.py")],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **processes.detached(),
    )


def _relay(messages: IO[bytes], launcher: "subprocess.Popen[bytes]", listener: Listener) -> Outcome:
    while True:
        running, position = launcher.poll() is None, messages.tell()
        try:
            message = receive(messages)
        except EOFError:
            if not running:
                return None
            messages.seek(position)
            time.sleep(0.1)
            continue
        if isinstance(message, Result | BaseException):
            return message
        name, arguments = cast(tuple[str, tuple[Any, ...]], message)
        getattr(listener, name)(*arguments)


class _RemoteListener:
    """A Listener whose calls are made in the process that launched us."""

    def __init__(self, messages: IO[bytes]) -> None:
        self._messages = messages

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: send(self._messages, (name, arguments))


def main(where: str) -> None:
    """One rank."""
    from loadertune.supervisor.processes.ranks.group import Group
    from loadertune.supervisor.processes.ranks.launcher import rank_launcher

    folder = Path(where)
    options, verbose = pickle.loads((folder / "options").read_bytes())
    echo = functools.partial(print, end="", flush=True) if verbose else None
    group = Group(is_told_to_stop=lambda: (folder / "stop").exists() or not folder.exists())
    outcome: Outcome = None
    with (folder / "messages").open("ab") as messages:
        try:
            with rank_launcher(group, LocalLauncher(echo, folder / f"r{group.rank}")) as launcher:
                listener = cast(Listener, _RemoteListener(messages))
                if launcher:  # Only rank 0 has one. The other ranks have served it, and are done.
                    outcome = Job.run(options, listener, Environment(launcher))
        except (LoadertuneError, KeyboardInterrupt) as error:
            outcome = error
        if group.rank == 0:
            send(messages, outcome)
