"""Turns an exception in a trial into a typed failure."""

import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any

from loadertune.errors import DeviceBusy, Unsupported
from loadertune.results import Failure
from loadertune.trial.inspecting.walking import Walk
from loadertune.trial.internals import Loader
from loadertune.trial.tracebacks import headline, users_traceback


def failure_of(error: BaseException, loader: Loader) -> Failure:
    if isinstance(error, DeviceBusy):
        return Failure("device-busy", str(error))
    if isinstance(error, Unsupported):
        return Failure("error", str(error))
    message = headline(error)
    frames = traceback.extract_tb(error.__traceback__)
    while_pickling = any(frame.name == "dump" and frame.filename.endswith("reduction.py") for frame in frames)
    if while_pickling and not isinstance(error, OSError):
        roots = {"": loader.dataset, "collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        return Failure("not-picklable", message, attribute=unpicklable_part(roots, pickle.dump))
    if isinstance(error, MemoryError) or message.startswith("MemoryError"):
        return Failure("out-of-memory", message)
    if "DataLoader worker (pid" in message:
        return Failure("worker-died", message)
    if "DataLoader timed out" in message:
        return Failure("hang", message)
    in_collate = "self.collate_fn(data)" in "".join(traceback.format_exception(error))  # a line of torch's
    return Failure("error", message, users_traceback(error), "collate_fn" if in_collate else None)


def _pickles(thing: object, dump: Callable[[Any, Any], None]) -> bool:
    if type(thing).__module__.startswith("multiprocessing") and dump is pickle.dump:
        return True  # these pickle only while a process is being started
    try:
        with open(os.devnull, "wb") as nowhere:
            dump(thing, nowhere)
    except Exception as error:
        return "through inheritance" in str(error) and dump is pickle.dump
    return True


def unpicklable_part(roots: dict[str, Any], dump: Callable[[Any, Any], None]) -> str | None:
    """Returns the path of the innermost attribute that does not pickle."""
    culprit = ""
    candidates = list(roots.items())
    blamed: set[int] = set()
    while True:
        for path, thing in candidates:
            if id(thing) not in blamed and not _pickles(thing, dump):
                culprit = path
                break
        else:
            return culprit or None
        blamed.add(id(thing))
        children = Walk({culprit: thing}).children_of_roots()
        candidates = [(path, child) for path, child in children if "._" not in path]
