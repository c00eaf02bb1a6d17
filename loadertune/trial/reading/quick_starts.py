"""Lets many fake workers start quickly where they cannot be forked, as on macOS.

A spawned process imports torch anew, which takes seconds. A forkserver that has imported the libraries once
gives the same freshly unpickled dataset in a fraction of that time. Windows has none.
"""

import contextlib
import multiprocessing
import sys
from collections.abc import Iterator
from types import ModuleType

from loadertune.analysis.source import is_library
from loadertune.results import Context
from loadertune.trial import internals
from loadertune.trial.inspecting.sample_state import SampleState


@contextlib.contextmanager
def quickest_like(context: Context, loader: internals.Loader, task_module: str) -> Iterator[Context]:
    """Yields the quickest start method whose workers see the dataset as those of `context` would.

    In place of spawn, that is a forkserver that has imported the libraries and `task_module`, which is the
    module that the workers will run.
    """
    if context == "fork" or "forkserver" not in multiprocessing.get_all_start_methods():
        yield context
        return
    internals.stop_forkserver()
    multiprocessing.set_forkserver_preload(["torch", task_module, *_libraries_of(loader)])
    try:
        yield "forkserver"
    finally:
        internals.stop_forkserver()


def _libraries_of(loader: internals.Loader) -> list[str]:
    """Returns the library modules that the dataset and collate_fn use, for a forkserver to preload.

    The user's own modules are left out, since what they do on import must happen in each worker.
    """
    state = SampleState(loader.dataset, loader.collate_fn)
    names = {type(thing).__module__ for thing in state.objects}
    for function in state.users_functions:
        for value in function.__globals__.values():
            if isinstance(value, ModuleType):
                names.add(value.__name__)
            elif isinstance(value, type):
                names.add(value.__module__)

    libraries = []
    for name in sorted(names - {"__main__"}):
        module_globals = getattr(sys.modules.get(name), "__dict__", {})
        file = module_globals.get("__file__")
        if isinstance(file, str) and is_library(file):
            libraries.append(name)
    return libraries
