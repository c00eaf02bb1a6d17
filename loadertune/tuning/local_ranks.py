"""--ranks N: runs the tuning under torch's own launcher, and relays what rank 0 says."""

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
from loadertune.model.messages import receive, send
from loadertune.model.options import Options
from loadertune.model.result import Result
from loadertune.runner.guard import Guard, library_path
from loadertune.runner.output import Echo, Output
from loadertune.search.bench import Listener
from loadertune.system import processes
from loadertune.system.allowance import Allowance
from loadertune.tuning import pipeline

_SCRIPT = "import sys\nsys.path[:] = {path!r}\nfrom {module} import be_a_rank\nbe_a_rank({folder!r})\n"
_RANK_BYTES = 700 << 20  # a supervisor and two hosts, each with torch


def run(options: Options, listener: Listener, echo: Echo | None) -> Result:
    if options.ranks * _RANK_BYTES > Allowance().memory()[1]:
        raise LoadertuneError(
            f"{options.ranks:,} ranks would not fit in this machine's free memory. Lower --ranks."
        )
    listener.doing(f"Starting {options.ranks} ranks")
    with contextlib.closing(Guard()) as guard:
        folder = guard.folder
        (folder / "options").write_bytes(pickle.dumps((options, echo is not None)))
        script = _SCRIPT.format(path=library_path(), module=__name__, folder=str(folder))
        (folder / "rank.py").write_text(script, encoding="utf-8")
        with (folder / "said").open("w+b") as said:
            launcher = _launch(options.ranks, folder)
            guard.adopt(launcher.pid, psutil.Process(launcher.pid).create_time())
            output = Output(cast(io.BufferedReader, launcher.stdout), echo)
            try:
                outcome = _relay(said, launcher, listener)
            except KeyboardInterrupt:
                (folder / "stop").touch()
                outcome = _relay(said, launcher, listener)
    launcher.wait()
    if isinstance(outcome, BaseException):
        raise outcome
    if outcome is None:
        raise LoadertuneError(
            f"Rank 0 was lost, or never started. torchrun said:\n{output.last_lines(20)}", 1
        )
    return outcome


def _launch(ranks: int, folder: Path) -> "subprocess.Popen[bytes]":
    options = {
        "nproc-per-node": ranks,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": "127.0.0.1:0",
        "local-addr": "127.0.0.1",
        "log-dir": folder / "logs",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *flags, str(folder / "rank.py")],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **processes.detached(),
    )


def _relay(
    said: IO[bytes], launcher: "subprocess.Popen[bytes]", listener: Listener
) -> Result | BaseException | None:
    while True:
        running, position = launcher.poll() is None, said.tell()
        try:
            message = receive(said)
        except EOFError:
            if not running:
                return None
            said.seek(position)
            time.sleep(0.1)
            continue
        if isinstance(message, Result | BaseException):
            return message
        name, arguments = cast(tuple[str, tuple[Any, ...]], message)
        getattr(listener, name)(*arguments)


class _Telling:
    """A Listener whose calls are made in the process that launched us."""

    def __init__(self, said: IO[bytes]) -> None:
        self._said = said

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: send(self._said, (name, arguments))


def be_a_rank(where: str) -> None:
    from loadertune.ranks.group import Group
    from loadertune.ranks.team import team_of

    folder = Path(where)
    options, verbose = pickle.loads((folder / "options").read_bytes())
    echo = functools.partial(print, end="", flush=True) if verbose else None
    group = Group(is_told_to_stop=lambda: (folder / "stop").exists() or not folder.exists())
    with (folder / "said").open("ab") as said:
        try:
            with team_of(group, echo, folder / f"r{group.rank}") as team:
                outcome: object = team and pipeline.run(options, cast(Listener, _Telling(said)), team)
        except (LoadertuneError, KeyboardInterrupt) as error:
            outcome = error
        if group.rank == 0:
            send(said, outcome)
