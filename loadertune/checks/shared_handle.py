"""Forked workers share a connection, or the position of a file, that was opened before they started."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from loadertune.checks.base import Attributes, Check
from loadertune.model.reading import Reading
from loadertune.model.units import quoted
from loadertune.results import Ban, Finding
from loadertune.system import processes

CONNECTIONS = "connections"  # among a reading's records
_BAN = Ban(min_workers=2, contexts=("fork",))
_GLANCE_SECONDS = 0.002
_MOST_WATCHED = 64  # keeps a glance short beside thousands of open shards


class SharedHandle(Check):
    code = "shared-handle"

    @contextlib.contextmanager
    def record(self, attributes: Attributes) -> Iterator[list[str]]:
        """The attributes whose files the workers moved."""
        before, moved = processes.read_offsets(), list[str]()
        with _watching({descriptor: offset for descriptor, (_, offset) in before.items()}) as strayed:
            yield moved
        for descriptor, (path, offset) in (processes.read_offsets() if before else {}).items():
            was_path, was_offset = before.get(descriptor, (None, None))
            has_moved = path == was_path and (offset != was_offset or descriptor in strayed)
            if has_moved and not holds_process_lock(attributes):
                moved.append(holder_of(descriptor, attributes) or f"open({Path(path).name!r})")

    def judge_record(self, reading: Reading) -> Iterator[Finding]:
        """Even if no worker read another's record this time."""
        if (handles := reading.records.get(self.name)) and reading.settings.num_workers > 1:
            message = (
                f"Forked workers share one position in {quoted(handles)}, which was opened before they "
                "started, so they can read each other's records. Open it in each process."
            )
            yield self.problem(message, _BAN)
        elif connections := reading.records.get(CONNECTIONS):
            yield self.in_connections(connections)

    def in_connections(self, holders: list[str]) -> Finding:
        """Even one worker is out: the next finds the connection in whatever state the last left it."""
        named = [holder for holder in holders if holder]
        socket = f"the socket in {quoted(named)}" if named else "a socket"
        message = (
            f"Forked workers would share {socket}, which is open before they start, so they would hang or"
            " take each other's replies. Connect in each process, on first use."
        )
        return self.problem(message, Ban(contexts=("fork",)))

    def in_live_object(self, path: str) -> Finding:
        """Its copy in a trial process has the file closed, so no reading can show this."""
        message = f"`{path}` is open, so forked workers would share one position in it."
        return self.problem(f"{message} Open it in each process.", _BAN)


@contextlib.contextmanager
def _watching(offsets: dict[int, int]) -> Iterator[set[int]]:
    """Those seen elsewhere meanwhile: the last read may leave a file where it was, such as at its end."""
    strayed, ended = set[int](), threading.Event()

    def watch() -> None:
        while offsets and not ended.wait(_GLANCE_SECONDS):
            for descriptor, offset in itertools.islice(offsets.items(), _MOST_WATCHED):
                with contextlib.suppress(OSError):
                    if os.lseek(descriptor, 0, os.SEEK_CUR) != offset:
                        strayed.add(descriptor)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield strayed
    finally:
        ended.set()
        watcher.join()


def holder_of(descriptor: int, attributes: Attributes) -> str | None:
    for path, thing in attributes():
        with contextlib.suppress(Exception):  # each library has its own for a closed one
            if hasattr(type(thing), "fileno") and thing.fileno() == descriptor:
                return path
    return None


def holds_process_lock(attributes: Attributes) -> bool:
    """One of the dataset's own, not the one inside a shared value or a queue."""
    modules = {path: type(thing).__module__ for path, thing in attributes()}
    locks = (path for path, module in modules.items() if module == "multiprocessing.synchronize")
    return any(not modules.get(path.rpartition(".")[0], "").startswith("multiprocessing") for path in locks)
