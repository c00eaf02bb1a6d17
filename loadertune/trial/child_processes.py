"""Uses the private parts of multiprocessing, to control how children start and what they run first.

This module is part of `internals`, but lies outside that package so that it can be imported without torch.
"""

import contextlib
import importlib
import logging
import multiprocessing
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import multiprocessing.util
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from loadertune.machine import descriptors
from loadertune.trial import patches

logger = logging.getLogger(__name__)
_called_first: set[Callable[..., None]] = set()


class CallWhenUnpickled:
    """Turns into the result of a call, in the process that unpickles it.

    Sent in place of an index, it runs our function in the worker, and that function returns the real index.
    Wrapping the dataset instead would hide it from the user's `get_worker_info().dataset`.
    """

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _inherited_config() -> dict[str, Any]:
    """Returns the settings that multiprocessing hands on to each child, by pickling unless it forks."""
    process: Any = multiprocessing.current_process()
    config: dict[str, Any] = process._config
    return config


def keep_temporary_files_in(folder: str) -> None:
    """Makes multiprocessing put its sockets in this folder. TMPDIR stays, since the user's code uses it."""
    _inherited_config()["tempdir"] = folder


def call_in_spawned_children(function: Callable[..., None], *arguments: Any) -> None:
    """Makes each spawn or forkserver child call a function after it has imported `__main__`.

    The call comes before the child's own work. It travels in the settings that each child unpickles.
    """
    _inherited_config()[function.__name__] = CallWhenUnpickled(function, *arguments)
    logger.debug("Each spawned child will call %s.%s as it starts.", function.__module__, function.__name__)


def stop_calling_in_spawned_children(function: Callable[..., None]) -> None:
    """Undoes `call_in_spawned_children` for the children that start from now on."""
    _inherited_config().pop(function.__name__, None)


def call_first_in_spawned_children(function: Callable[..., None], *arguments: Any) -> None:
    """Makes each spawn or forkserver child call a function before it imports `__main__`.

    The forkserver itself makes the call too.
    """
    call = CallWhenUnpickled(_call_once, function, arguments)
    prepare = multiprocessing.spawn.get_preparation_data
    start = multiprocessing.util.spawnv_passfds

    def get_preparation_data(name: str) -> dict[str, Any]:
        """Adds the call to the data that a spawned child unpickles before anything else."""
        return prepare(name) | {function.__name__: call}

    def spawnv_passfds(program: Any, words: Any, inherited: Any) -> int:
        """Puts the call into the forkserver's `python -c` command, which is all the data that it gets.

        The forkserver needs the call too, since it may preload the script.
        """
        words = list(words)
        if "-c" in words:
            place = words.index("-c") + 1
            code = words[place]
            if "multiprocessing.forkserver" in code:
                words[place] = f"import pickle; pickle.loads({pickle.dumps(call)!r}); {code}"
        return start(program, words, inherited)

    purpose = f"to call {function.__name__} in each spawned child before it imports the script"
    patches.replace(multiprocessing.spawn, "get_preparation_data", get_preparation_data, purpose)
    patches.replace(multiprocessing.util, "spawnv_passfds", spawnv_passfds, purpose)


def _call_once(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Calls the function, unless this process or the forkserver that it was forked from has done so."""
    if function not in _called_first:
        _called_first.add(function)
        function(*arguments)


def share_by_file_system() -> None:
    """Imitates macOS: this process and its workers get file_system sharing, and its limit on open files."""
    descriptors.imitate_macos_limit()
    strategies = importlib.import_module("torch.multiprocessing")
    strategies.set_sharing_strategy("file_system")
    call_in_spawned_children(strategies.set_sharing_strategy, "file_system")


def shares_by_file_system() -> bool:
    """Returns True if torch sends tensors between processes as named files, as it does on macOS."""
    strategies = importlib.import_module("torch.multiprocessing")
    return bool(strategies.get_sharing_strategy() == "file_system")


def spawn_by_default() -> None:
    """Makes spawn the default start method. Unlike `set_start_method`, it lets the user choose another."""
    contexts: Any = multiprocessing.context
    spawn = multiprocessing.get_context("spawn")
    patches.replace(contexts._default_context, "_default_context", spawn, "to spawn as macOS and Windows do")


def is_importing_the_main_module() -> bool:
    """Returns True in a spawned child, for as long as it runs the top level of its parent's script."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def forget_forkserver() -> None:
    """In a fork, lets go of the parent's forkserver, which we must neither use nor stop."""
    module = sys.modules.get("multiprocessing.forkserver")
    if module is not None:
        module._forkserver.__init__()


def stop_forkserver() -> None:
    """Kills this process's forkserver, if it has one, and resets the list of modules to preload.

    A server that outlived its trial would hide the cost of its start from the next trial, and would ignore a
    new preload list.
    """
    module = sys.modules.get("multiprocessing.forkserver")
    if module is None:
        return
    server = module._forkserver
    if server._forkserver_pid is not None:
        psutil.Process(server._forkserver_pid).kill()  # A polite stop would wait for torch to unload.
        server._stop()
    server.set_forkserver_preload(["__main__"])


@dataclass
class StartTimes:
    """How long the parent process was busy with starting its children."""

    blocked: list[float] = field(default_factory=list)  # How long each `Process.start()` took.
    pickling: float = 0.0  # The CPU seconds that those calls spent on pickling.


@contextlib.contextmanager
def timing_starts() -> Iterator[StartTimes]:
    """Times every process that is started within the block."""
    process_class = multiprocessing.process.BaseProcess
    dump: Any = multiprocessing.reduction.dump
    start = process_class.start
    times = StartTimes()

    def timed_dump(*arguments: Any) -> None:
        """Pickles as multiprocessing does, and adds the CPU time of that to `times.pickling`."""
        # This is CPU time, since on Windows it writes into a pipe and waits for the worker's imports.
        began = time.thread_time()
        dump(*arguments)
        times.pickling += time.thread_time() - began

    def timed_start(process: Any) -> None:
        """Starts a process, and records how long that blocked the caller."""
        began = time.perf_counter()
        start(process)
        times.blocked.append(time.perf_counter() - began)

    restore_dump = patches.replace(multiprocessing.reduction, "dump", timed_dump, "to time pickling")
    restore_start = patches.replace(process_class, "start", timed_start, "to time each worker's start")
    try:
        yield times
    finally:
        restore_dump()
        restore_start()
