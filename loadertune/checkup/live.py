"""Checks an object of the calling program, such as a loader in a pytest test, and leaves it as it was.

On Linux the trial process is a fork of the caller, which has the very object. Elsewhere, and with ranks, it
gets a pickled copy. So does an object that a fork would break although its own workers are not forked.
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
    """`thing` takes the place of the options' target, and `collate_fn` that of theirs, unless it is None."""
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
    if internals.is_loader(thing):
        return [part for _, part in attributes.walk(thing.dataset, thing.collate_fn)]
    return [part for _, part in attributes.walk(thing, collate_fn)]


def _start_method_of(thing: Any, options: Options) -> str | None:
    """Returns how the workers to check would start, or None if there are none."""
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
    return not live_objects.is_interactive() and source.runs_again_in_workers()


def _check_in_a_fork(
    thing: object, collate_fn: object, options: Options, listener: Listener, echo: Echo | None
) -> CheckResult:
    with contextlib.ExitStack() as stack:
        options = replace(options, target=stack.enter_context(live_objects.left_to_a_fork(thing)))
        if collate_fn is not None:
            options = replace(
                options, collate_fn=stack.enter_context(live_objects.left_to_a_fork(collate_fn))
            )
        launcher = stack.enter_context(contextlib.closing(ForkingLauncher(echo)))
        return check_target(options, listener, Environment(launcher))


def _check_a_copy(
    thing: object, collate_fn: object, options: Options, listener: Listener, echo: Echo | None
) -> CheckResult:
    try:
        options = replace(options, target=live_objects.pack(thing))
        if collate_fn is not None:
            options = replace(options, collate_fn=live_objects.pack(collate_fn))
    except LoadertuneError as error:
        unread = CheckedLoader(options.target.name, "unverified", settings=None)
        unknown = f"nothing was read. {str(error).rstrip('.')}"
        return result_of([verdict.in_doubt(unread, unknown, options.allow)], options)
    return run_here(check_target, options, listener, echo)


def label_of(thing: object) -> PickledObject:
    """Returns a target that only has the object's name, for options that `check_live` will fill in."""
    return PickledObject(live_objects.name_of(thing), content=b"")


@contextlib.contextmanager
def _shared_state_kept(parts: list[Any]) -> Iterator[None]:
    """Puts back small values in shared memory, where a fork's calls of `set_epoch` reach the caller."""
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
    is_plain = tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.is_contiguous()
    return bool(is_plain and tensor.is_shared() and tensor.nbytes <= _LARGEST_SHARED_STATE)
