"""Says what a hung worker is blocked on, from the stack that it prints when asked."""

import linecache
import os
import re
from dataclasses import replace

from loadertune.analysis.source import is_library
from loadertune.results import Failure

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_THREAD = re.compile(r"^.*\(most recent call first\):$", re.MULTILINE)
# Each kind of wait is recognised by the library files that it is in, or by the user's line that waits.
_KINDS = {
    "pool": re.compile(r"concurrent.futures|multiprocessing.pool\.py|executor", re.IGNORECASE),
    "queue": re.compile(r"\bqueues?\.py"),
    "socket": re.compile(r"\b(socket|ssl|waiting)\.py|\.recv|psycopg"),
    "lock": re.compile(r"\b(threading|synchronize)\.py|lock\b|\.acquire", re.IGNORECASE),
}


def with_place(failure: Failure, output: str) -> Failure:
    """Returns the failure of a hang, with a message that says where a worker waits, and on what.

    `output` has the stacks that the workers printed. The first thread that is fetching a batch is used.
    """
    for thread in _THREAD.split(output):
        frames = [(file, int(line)) for file, line, _ in _FRAME.findall(thread)]
        # A thread in our own hashing code is only waiting for the one that hangs.
        is_ours = bool(frames) and frames[0][0].endswith("hashing.py")
        if "in fetch" in thread and not is_ours:
            return _with_frames(failure, frames)
    if failure.on_lock:
        return replace(failure, message=f"{failure.message}, while workers waited on a lock")
    return failure


def _with_frames(failure: Failure, frames: list[tuple[str, int]]) -> Failure:
    """Adds the user's line and the kind of wait to the failure. `frames` has the innermost call first."""
    depth = _depth_of_the_users_code(frames)
    file, line = frames[depth]
    source = linecache.getline(file, line).strip()
    library_files = [name for name, _ in frames[:depth] if name != file]
    kind = _kind_of_wait(" ".join([*library_files, source]))
    if kind is None and failure.on_lock:
        kind = "lock"

    message = f"{failure.message}, and a worker waits"
    if kind:
        message += f" on a {kind}"
    message += f" at {os.path.basename(file)}:{line}"
    if source:
        message += f" (`{source:.80}`)"
    return replace(failure, message=message, attribute=kind)


def _depth_of_the_users_code(frames: list[tuple[str, int]]) -> int:
    """Returns the index of the innermost frame that is not in a library, or 0 if all of them are."""
    for depth, (file, _line) in enumerate(frames):
        if not is_library(file):
            return depth
    return 0


def _kind_of_wait(clues: str) -> str | None:
    """Returns "pool", "queue", "socket" or "lock" if these file names and source text show one, or None."""
    for kind, pattern in _KINDS.items():
        if pattern.search(clues):
            return kind
    return None
