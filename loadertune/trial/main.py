"""A trial process's entry point: sets up its pipes, times the import of torch, and calls a server."""

import contextlib
import importlib
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from loadertune.machine import processes
from loadertune.protocol.messages import GREETING
from loadertune.trial import child_processes, private_log
from loadertune.trial.channel import Channel


def main(server: str, folder: str, file_system_sharing: bool, sends_its_log: bool) -> None:
    """Sets up this trial process, and answers the supervisor's requests until the process exits.

    `server` names a module with a function `serve(channel, import_seconds)`. `folder` is this process's own
    temporary folder.
    """
    channel = open_channel(folder, sends_its_log)
    began = time.perf_counter()
    importlib.import_module("torch")
    import_seconds = time.perf_counter() - began
    if file_system_sharing:
        child_processes.share_by_file_system()
    allow_any_worker_count()
    serve = importlib.import_module(server).serve
    with then_exit():
        channel.send("ready")
        serve(channel, import_seconds)


def open_channel(folder: str, sends_its_log: bool) -> Channel:
    """Returns the pipes to the supervisor (loadertune's main process), and does the set-up without torch.

    `folder` is this process's own temporary folder. With `sends_its_log`, our log records go to the
    supervisor.
    """
    # The pipes move to private descriptors, so that nothing the user's code prints or reads can touch them.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()
    channel = Channel(requests, replies, Path(folder))
    if sends_its_log:
        private_log.send_to_supervisor(channel.send)
    else:
        private_log.separate()

    processes.cores_at_start()  # Importing an OpenMP runtime may bind this process to fewer cores.
    processes.prefer_for_oom_kill()
    processes.print_stacks_when_asked()
    child_processes.call_in_spawned_children(processes.print_stacks_when_asked)
    child_processes.call_in_spawned_children(private_log.separate)
    child_processes.keep_temporary_files_in(folder)
    return channel


def allow_any_worker_count() -> None:
    """Silences torch's warning of more workers than cores, which the user's filters may make an error."""
    warnings.filterwarnings("ignore", "This DataLoader will create")


@contextlib.contextmanager
def then_exit() -> Iterator[None]:
    """Ends the process at once when the block ends. The status is 1 after an unexpected error.

    The user's `finally` blocks and exit handlers do not run, since they belong to real training. A closed
    pipe is not an error, because that is how the supervisor says that it is done.
    """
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
