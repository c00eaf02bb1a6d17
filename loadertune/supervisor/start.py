"""Starts a tuning or a check on this machine. With --ranks N it runs under torchrun, and rank 0 reports.

The launching process and the ranks talk through files in a temporary folder. `options` holds the pickled job,
rank 0 appends its progress and its result to `messages`, and a file named `stop` passes Ctrl-C on.
"""

import contextlib
import functools
import io
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

from loadertune.errors import LoadertuneError
from loadertune.machine import processes
from loadertune.machine.processes import creation_time_of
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

if TYPE_CHECKING:
    from loadertune.supervisor.processes.ranks.group import Group

T = TypeVar("T")
# A job is given trial processes, and returns what it has found out. Ranks get it by pickling.
JobFunction = Callable[[Options, Listener, Environment], T]
# This is what every rank runs. Only rank 0 returns anything. The path is for the rank's temporary files.
RankFunction = Callable[[Options, Listener, Echo | None, "Group", Path | None], T | None]
# A rank needs about this much memory, for a supervisor and two trial processes that each import torch.
_RANK_BYTES = 700 << 20


@dataclass(frozen=True)
class _LastMessage:
    """Rank 0 sends this as it ends."""

    outcome: object  # This is what it returned, or the exception that it raised.


def tune_here(options: Options, listener: Listener, echo: Echo | None) -> Result:
    """Tunes the target on this machine, and returns the result."""
    return run_here(Job.run, options, listener, echo)


def run_here(job: JobFunction[T], options: Options, listener: Listener, echo: Echo | None) -> T:
    """Runs the job on this machine: in this process, or under torchrun if several ranks were asked for."""
    if options.ranks > 1:
        on_each_rank = functools.partial(run_as_a_rank, job)
        return on_ranks(on_each_rank, options, listener, echo)
    with contextlib.closing(LocalLauncher(echo)) as launcher:
        return job(options, listener, Environment(launcher))


def run_as_a_rank(
    job: JobFunction[T],
    options: Options,
    listener: Listener,
    echo: Echo | None,
    group: "Group",
    folder: Path | None = None,
) -> T | None:
    """Runs the job on rank 0, and returns its outcome.

    Every other rank runs child processes as rank 0 tells it to, and then returns None.
    """
    from loadertune.supervisor.processes.ranks.launcher import rank_launcher  # This imports torch.

    with rank_launcher(group, LocalLauncher(echo, folder)) as launcher:
        if launcher is None:
            return None
        return job(options, listener, Environment(launcher))


def on_ranks(function: RankFunction[T], options: Options, listener: Listener, echo: Echo | None) -> T:
    """Runs the function on `options.ranks` ranks under torchrun, and returns rank 0's outcome."""
    _total_memory, free_memory, _limit = Resources().memory()
    if options.ranks * _RANK_BYTES > free_memory:
        raise LoadertuneError(
            f"{options.ranks:,} ranks would not fit in this machine's free memory. Lower --ranks."
        )
    listener.doing(f"Starting {options.ranks} ranks")
    with contextlib.closing(CleanupProcess()) as cleanup:
        folder = cleanup.folder
        verbose = echo is not None
        (folder / "options").write_bytes(pickle.dumps((function, options, verbose)))
        rank_script = script_for(__name__, str(folder))
        (folder / "rank.py").write_text(rank_script, encoding="utf-8")
        with (folder / "messages").open("w+b") as messages:
            launcher = _launch(options.ranks, folder)
            cleanup.adopt(launcher.pid, creation_time_of(launcher.pid))
            output = Output(cast(io.BufferedReader, launcher.stdout), echo)
            try:
                outcome = _relay(messages, launcher, listener)
            except KeyboardInterrupt:
                (folder / "stop").touch()  # Rank 0 then sends the best answer so far.
                outcome = _relay(messages, launcher, listener)
    launcher.wait()
    if isinstance(outcome, BaseException):
        raise outcome
    if outcome is None:
        said = output.last_lines(20)
        raise LoadertuneError(f"Rank 0 was lost, or never started. torchrun said:\n{said}", 1)
    return cast(T, outcome)


def _launch(ranks: int, folder: Path) -> "subprocess.Popen[bytes]":
    """Starts torchrun with this many ranks on this machine, each running rank.py from the folder."""
    flags = [f"--nproc-per-node={ranks}", f"--log-dir={folder / 'logs'}", "--rdzv-backend=c10d"]
    flags += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *flags, str(folder / "rank.py")],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **processes.detached(),
    )


def _relay(messages: IO[bytes], launcher: "subprocess.Popen[bytes]", listener: Listener) -> object:
    """Passes rank 0's progress messages on to the listener, and returns its final outcome.

    It returns None if torchrun ends before rank 0 has sent an outcome.
    """
    while True:
        running = launcher.poll() is None
        position = messages.tell()
        try:
            message = receive(messages)
        except EOFError:
            if not running:
                return None
            messages.seek(position)  # The next message is not complete yet, so it is read again.
            time.sleep(0.1)
            continue
        if isinstance(message, _LastMessage):
            return message.outcome
        name, arguments = cast(tuple[str, tuple[Any, ...]], message)
        getattr(listener, name)(*arguments)


class _RemoteListener:
    """A Listener that writes each call to a file, from which the launching process replays it."""

    def __init__(self, messages: IO[bytes]) -> None:
        self._messages = messages

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Returns a function that writes a call of the listener's method `name` to the file."""
        return lambda *arguments: send(self._messages, (name, arguments))


def main(where: str) -> None:
    """Runs one rank under torchrun. `where` is the folder with the pickled job and the file of messages."""
    from loadertune.supervisor.processes.ranks.group import Group

    folder = Path(where)
    function, options, verbose = pickle.loads((folder / "options").read_bytes())
    echo = None
    if verbose:
        echo = functools.partial(print, end="", flush=True)
    group = Group(is_told_to_stop=lambda: (folder / "stop").exists() or not folder.exists())
    with (folder / "messages").open("ab") as messages:
        listener = cast(Listener, _RemoteListener(messages))
        try:
            outcome = function(options, listener, echo, group, folder / f"r{group.rank}")
        except (LoadertuneError, KeyboardInterrupt) as error:
            outcome = error
        if group.rank == 0:
            send(messages, _LastMessage(outcome))
