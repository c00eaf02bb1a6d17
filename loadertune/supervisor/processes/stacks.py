"""Says what a hung worker is blocked on, from the stack that it prints when asked."""

import linecache
import os
import re
from dataclasses import replace

from loadertune.analysis.source import is_library
from loadertune.results import Failure

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_THREAD = re.compile(r"^.*\(most recent call first\):$", re.MULTILINE)
_KINDS = {  # by the files that the wait is in, or by the line that waits
    "pool": re.compile(r"concurrent.futures|multiprocessing.pool\.py|executor", re.IGNORECASE),
    "queue": re.compile(r"\bqueues?\.py"),
    "socket": re.compile(r"\b(socket|ssl|waiting)\.py|\.recv|psycopg"),
    "lock": re.compile(r"\b(threading|synchronize)\.py|lock\b|\.acquire", re.IGNORECASE),
}


def with_place(failure: Failure, output: str) -> Failure:
    for thread in _THREAD.split(output):
        frames = [(file, int(line)) for file, line, _ in _FRAME.findall(thread)]
        is_ours = bool(frames) and frames[0][0].endswith("hashing.py")  # it waits for the one that hangs
        if "in fetch" not in thread or is_ours:
            continue
        depth = next((n for n, (file, _) in enumerate(frames) if not is_library(file)), 0)
        file, line = frames[depth]
        text = linecache.getline(file, line).strip()
        signs = " ".join([*(name for name, _ in frames[: depth + 1] if name != file), text])
        kind = next((k for k, sign in _KINDS.items() if sign.search(signs)), "lock" * failure.on_lock)
        place = f"{os.path.basename(file)}:{line}" + f" (`{text:.80}`)" * bool(text)
        waits = f"a worker waits{f' on a {kind}' * bool(kind)} at {place}"
        return replace(failure, message=f"{failure.message}, and {waits}", attribute=kind or None)
    return replace(failure, message=failure.message + ", while workers waited on a lock" * failure.on_lock)
