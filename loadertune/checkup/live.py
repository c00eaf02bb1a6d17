"""Checks an object of the calling program, such as a loader in a pytest test, and leaves it as it was.

On Linux the trial process is a fork of the caller, and so has the very object. On other platforms, and with
several ranks, the trial process gets a pickled copy. A copy is also used if the object holds something that a
fork would break, such as a thread, and its own workers are not forked.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import torch

from loadertune.checkup import verdict
from loadertune.checkup.forking import ForkingLauncher
from loadertune.checkup.target import check_target, result_of
from loadertune.errors import LoadertuneError
from loadertune.findings.failures import HANG
from loadertune.findings.script import NO_MAIN_GUARD
from loadertune.options import Options
from loadertune.results import PICKLING
from loadertune.results.checkup import CheckedLoader, CheckResult
from loadertune.script.inside import source
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.start import run_here
from loadertune.target import PickledObject
from loadertune.trial import internals
from loadertune.trial.building import live_objects
from loadertune.trial.inspecting import attributes

logger = logging.getLogger(__name__)

_UNGUARDED = NO_MAIN_GUARD.finding(
    "Each spawn or forkserver worker would import your script and run these lines again. Put them under"
    ' `if __name__ == "__main__":`.',
    level="problem",
)
_BROKEN_BY_A_FORK = (threading.Thread, Executor, socket.socket)
_C_VALUES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
# Shared memory of more bytes than this holds data or a cache, and not state such as an epoch's number.
_LARGEST_SHARED_STATE = 1 << 20


def check_live(
    thing: object, collate_fn: object, options: Options, listener: Listener, echo: Echo | None
) -> CheckResult:
    """Checks the caller's own loader or dataset, `thing`, in a fork if possible and otherwise as a copy.

    `thing` replaces the target in `options`. `collate_fn` replaces the one in `options`, unless it is None.
    """
    if internals.is_importing_the_main_module():
        raise LoadertuneError(
            'Each spawned worker imports your script. Call check() under `if __name__ == "__main__":`.'
        )
    start_method = _start_method_of(thing, options)
    if start_method in PICKLING and _is_outside_a_main_guard():
        unread = CheckedLoader(options.target.name, "problem", settings=None, findings=(_UNGUARDED,))
        return result_of([unread], options)
    if sys.platform != "linux" or options.ranks > 1:
        return _check_a_copy(thing, collate_fn, options, listener, echo)

    parts = _parts_of(thing, collate_fn)
    forks_workers = start_method == "fork"
    if not forks_workers and any(issubclass(type(part), _BROKEN_BY_A_FORK) for part in parts):
        logger.debug("A copy is checked, since the dataset holds a thread or a socket.")
        return _check_a_copy(thing, collate_fn, options, listener, echo)
    with _shared_state_kept(parts):
        result = _check_in_a_fork(thing, collate_fn, options, listener, echo)
    if not forks_workers and HANG.first_in(result.findings):
        logger.debug("A copy is checked, since our own fork may have caused the hang.")
        return _check_a_copy(thing, collate_fn, options, listener, echo)
    return result


def _parts_of(thing: Any, collate_fn: object) -> list[object]:
    """Returns every object inside a loader's dataset and collate function, or inside a bare dataset's.

    They are searched for what a fork would break, such as threads, and for shared memory that it could
    change.
    """
    dataset = thing
    if internals.is_loader(thing):
        dataset = thing.dataset
        collate_fn = thing.collate_fn
    return [part for _, part in attributes.walk(dataset, collate_fn)]


def _start_method_of(thing: Any, options: Options) -> str | None:
    """Returns the start method of the workers that will be checked, or None if there will be no workers."""
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if options.like:
        default = "spawn"
    if options.workers == 0:
        return None
    if not internals.is_loader(thing):
        return default
    own = internals.settings_of(thing, default)
    if own.num_workers > 0:
        return own.multiprocessing_context
    return default if options.workers else None


def _is_outside_a_main_guard() -> bool:
    """Returns True if a spawned worker, as it imports the script, would run the present call again."""
    return not live_objects.is_interactive() and source.runs_again_in_workers()


def _check_in_a_fork(
    thing: object, collate_fn: object, options: Options, listener: Listener, echo: Echo | None
) -> CheckResult:
    """Checks the caller's object in trial processes that are forked from this one, and so inherit it."""
    with contextlib.ExitStack() as stack:
        inherited_target = stack.enter_context(live_objects.left_to_a_fork(thing))
        options = replace(options, target=inherited_target)
        if collate_fn is not None:
            inherited_collate_fn = stack.enter_context(live_objects.left_to_a_fork(collate_fn))
            options = replace(options, collate_fn=inherited_collate_fn)
        launcher = stack.enter_context(contextlib.closing(ForkingLauncher(echo)))
        return check_target(options, listener, Environment(launcher))


def _check_a_copy(
    thing: object, collate_fn: object, options: Options, listener: Listener, echo: Echo | None
) -> CheckResult:
    """Checks a pickled copy of the caller's object. If it cannot be pickled, the outcome is "unverified"."""
    try:
        options = replace(options, target=live_objects.pack(thing))
        if collate_fn is not None:
            options = replace(options, collate_fn=live_objects.pack(collate_fn))
    except LoadertuneError as error:
        unread = CheckedLoader(options.target.name, "unverified", settings=None)
        reason = str(error).rstrip(".")
        doubted = verdict.in_doubt(unread, f"nothing was read. {reason}", options.allow)
        return result_of([doubted], options)
    return run_here(check_target, options, listener, echo)


def label_of(thing: object) -> PickledObject:
    """Returns a placeholder target that has only the object's name. `check_live` later puts the object in."""
    return PickledObject(live_objects.name_of(thing), content=b"")


@contextlib.contextmanager
def _shared_state_kept(parts: list[Any]) -> Iterator[None]:
    """Saves the small shared tensors and ctypes values among `parts`, and restores them after the block.

    A fork shares that memory with the caller, so its calls of `set_epoch` would change the caller's dataset.
    """
    with contextlib.ExitStack() as afterwards:
        for part in parts:
            if issubclass(type(part), torch.Tensor) and _is_shared_state(part):
                afterwards.callback(part.data.copy_, part.detach().clone())
            elif issubclass(type(part), _C_VALUES) and ctypes.sizeof(part) <= _LARGEST_SHARED_STATE:
                address = ctypes.addressof(part)
                content = ctypes.string_at(address, ctypes.sizeof(part))
                afterwards.callback(ctypes.memmove, address, content, len(content))
        yield


def _is_shared_state(tensor: Any) -> bool:
    """Returns True for a small, contiguous CPU tensor in shared memory, such as one that holds the epoch.

    A check in a forked process could change it for the caller too, so it is saved and restored.
    """
    is_plain = tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.is_contiguous()
    return bool(is_plain and tensor.is_shared() and tensor.nbytes <= _LARGEST_SHARED_STATE)
