"""Turns an exception from a trial into a `Failure`, whose code tells the supervisor what went wrong."""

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
    """Classifies an error from reading this loader. For a pickling error, it finds the attribute at fault."""
    if isinstance(error, DeviceBusy):
        return Failure("device-busy", str(error))
    if isinstance(error, Unsupported):
        return Failure("error", str(error))
    message = headline(error)
    if _was_raised_while_pickling(error) and not isinstance(error, OSError):
        roots = {"": loader.dataset, "collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        return Failure("not-picklable", message, attribute=unpicklable_part(roots, pickle.dump))
    if isinstance(error, MemoryError) or message.startswith("MemoryError"):
        return Failure("out-of-memory", message)
    if "DataLoader worker (pid" in message:
        return Failure("worker-died", message)
    if "DataLoader timed out" in message:
        return Failure("hang", message)

    whole_traceback = "".join(traceback.format_exception(error))
    attribute = None
    if "self.collate_fn(data)" in whole_traceback:  # This is the line of torch that calls collate_fn.
        attribute = "collate_fn"
    return Failure("error", message, users_traceback(error), attribute)


def _was_raised_while_pickling(error: BaseException) -> bool:
    """Returns True if the error came up while multiprocessing pickled a new worker's arguments."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.name == "dump" and frame.filename.endswith("reduction.py") for frame in frames)


def _pickles(thing: object, dump: Callable[[Any, Any], None]) -> bool:
    """Returns True if `dump` can pickle the object.

    Locks and queues from multiprocessing pickle only while a process is being started. `pickle.dump` stands
    for such a start here, so with it they count as picklable.
    """
    is_for_a_new_worker = dump is pickle.dump
    if is_for_a_new_worker and type(thing).__module__.startswith("multiprocessing"):
        return True
    try:
        with open(os.devnull, "wb") as nowhere:
            dump(thing, nowhere)
    except Exception as error:
        return is_for_a_new_worker and "through inheritance" in str(error)
    return True


def unpicklable_part(roots: dict[str, Any], dump: Callable[[Any, Any], None]) -> str | None:
    """Returns the path of the innermost public attribute that `dump` cannot pickle, or None.

    `roots` maps names to the objects to search. It finds a root that fails, then a child of that root that
    fails, and so on until every child pickles. An error message can then name the attribute at fault.
    """
    culprit = ""
    candidates = list(roots.items())
    blamed: set[int] = set()  # This keeps a cycle of references from being followed for ever.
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
