"""A host's first steps, taken before torch is imported, and its last."""

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from loadertune.host.channel import Channel
from loadertune.model.messages import GREETING, Ready


def main(server: str, folder: str, file_system_sharing: bool) -> None:
    """`server` names a module with a function `serve(channel, import_seconds)`."""
    # The pipes move to private descriptors, so that nothing the user's code prints or reads can touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()

    began = time.perf_counter()
    importlib.import_module("torch")
    import_seconds = time.perf_counter() - began
    from loadertune.host import internals
    from loadertune.system import processes

    processes.first_to_go_when_memory_ends()
    internals.keep_temporary_files_in(folder)
    if file_system_sharing:
        internals.share_by_file_system()
    serve = importlib.import_module(server).serve
    channel = Channel(requests, replies, Path(folder))
    with then_exit():
        channel.send(Ready())
        serve(channel, import_seconds)


@contextlib.contextmanager
def then_exit() -> Iterator[None]:
    """Exits without unwinding: the user's `finally` blocks and exit handlers are not ours to run."""
    status = 0
    try:
        with contextlib.suppress(EOFError, BrokenPipeError):
            yield
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)
