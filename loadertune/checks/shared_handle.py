"""Forked workers share the position of a file that was opened before they started."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from loadertune.checks.base import Attributes, Check
from loadertune.model.reading import Reading
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding
from loadertune.system import processes

_BAN = Ban(min_workers=2, contexts=("fork",))


class SharedHandle(Check):
    code = "shared-handle"

    @contextlib.contextmanager
    def record(self, attributes: Attributes) -> Iterator[list[str]]:
        """The attributes whose files the workers moved."""
        before, moved = processes.read_offsets(), list[str]()
        yield moved
        for descriptor, (path, _) in processes.moved_since(before).items():
            if not _holds_process_lock(attributes):
                moved.append(_holder_of(descriptor, attributes) or f"open({Path(path).name!r})")

    def judge_record(self, reading: Reading) -> Iterator[Finding]:
        """Even if no worker read another's record this time."""
        if (handles := reading.records.get(self.name)) and reading.settings.num_workers > 1:
            message = (
                f"Forked workers share one position in {quoted(handles)}, which was opened before they "
                "started, so they can read each other's records. Open it in each process."
            )
            name = handles[0].rpartition(".")[2]
            fix = (
                "if self.pid != os.getpid():  # before each read; None at first\n"
                f"    self.pid, self.{name if name.isidentifier() else 'file'} = os.getpid(), open(...)"
            )
            yield self.problem(message, fix, _BAN)

    def in_live_object(self, path: str) -> Finding:
        """Its copy in a trial process has the file closed, so no reading can show this."""
        message = f"`{path}` is open, so forked workers would share one position in it."
        return self.problem(f"{message} Open it in each process.", "", _BAN)


def _holder_of(descriptor: int, attributes: Attributes) -> str | None:
    for path, thing in attributes():
        with contextlib.suppress(OSError, ValueError):
            if hasattr(type(thing), "fileno") and thing.fileno() == descriptor:
                return path
    return None


def _holds_process_lock(attributes: Attributes) -> bool:
    """One of the dataset's own, not the one inside a shared value or a queue."""
    modules = {path: type(thing).__module__ for path, thing in attributes()}
    locks = (path for path, module in modules.items() if module == "multiprocessing.synchronize")
    return any(not modules.get(path.rpartition(".")[0], "").startswith("multiprocessing") for path in locks)
