"""Reads a running script's stack: whose code runs, and whether under the main guard or in an epoch loop."""

import ast
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from loadertune.analysis.source import is_in_body, is_library, loops_of, main_guards_of, mentions_epochs
from loadertune.answer import call_names


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a frame and its callers, innermost first. It starts at the current frame by default."""
    frame = frame or inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    """Return the top-level package of the code that a frame runs, or "" if that code is in no package."""
    package = str(frame.f_globals.get("__package__") or "")
    return package.partition(".")[0]


def is_users_code(frame: FrameType) -> bool:
    """Return True if a frame runs the user's own code, and not a library's.

    An installed package counts as the user's own if they run it with `python -m`.
    """
    if not is_library(frame.f_code.co_filename):
        return True
    dotted_name = str(getattr(sys.modules["__main__"], "__package__", None) or "")
    main_package = dotted_name.partition(".")[0]
    return main_package != "" and package_of(frame) == main_package


def is_code_from_apply(frame: FrameType) -> bool:
    """Return True if a frame runs a module that `apply` wrote, such as loader_settings.py."""
    return call_names.is_our_file(frame.f_code.co_filename)


def own_file_of(module: object) -> str | None:
    """Return the module's file if it is the user's own, and None for a library or a built-in module."""
    path: str | None = getattr(module, "__file__", None)
    if not path or is_library(path):
        return None
    return path


def runs_again_in_workers() -> bool:
    """Return True if the script is now at a top-level line that a spawned worker's import would run too."""
    main = sys.modules["__main__"]
    if str(getattr(main.__spec__, "name", "")).endswith("__main__"):
        return False  # multiprocessing never imports a package's __main__.
    # A variable that held this very frame would be a cycle, and keep all its callers' variables alive.
    for frame in frames(sys._current_frames().get(threading.main_thread().ident or 0)):
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>":
            guards = main_guards_of(frame.f_code.co_filename)
            return not any(is_in_body(frame.f_lineno, guard) for guard in guards)
    return False


def defined_under_the_guard() -> set[str]:
    """Return the names of the script's classes and functions under `if __name__ == "__main__":`.

    A spawned worker skips that block as it imports the script, so it cannot unpickle them.
    """
    names = set()
    main_file = getattr(sys.modules["__main__"], "__file__", None) or ""
    for guard in main_guards_of(main_file):
        for statement in guard.body:
            for node in ast.walk(statement):
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    names.add(node.name)
    return names


def in_epoch_loop(stack: list[tuple[str, int]]) -> bool:
    """Return True if one of the lines is in a loop that mentions "epoch".

    Other loops do not count, since one over folds or seeds keeps its loader for many epochs.
    """
    for filename, line in stack:
        for loop in loops_of(filename):
            if is_in_body(line, loop) and mentions_epochs(loop):
                return True
    return False


def shortened(path: str, folder: str) -> str:
    """Return a path relative to the folder if it is inside it, and otherwise in full."""
    full_path = os.path.abspath(os.path.join(folder, path))
    folder_with_separator = os.path.join(folder, "")
    return full_path.removeprefix(folder_with_separator)
