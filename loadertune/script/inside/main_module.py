"""Runs a script as the `python` command would: in the real `__main__`, with Python's own path and argv."""

import builtins
import os
import runpy
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, SourceFileLoader
from typing import Any

from loadertune.target import Script


def path_for(script: Script, pythons_path: Sequence[str]) -> list[str]:
    """Return the `sys.path` that Python would give the script.

    `pythons_path` is the path with which Python started our own file, whose folder is its first entry.
    """
    if getattr(sys.flags, "safe_path", False):
        return list(pythons_path)  # PYTHONSAFEPATH keeps a script's folder off the path.
    if script.is_module:
        return [os.getcwd(), *pythons_path[1:]]
    scripts_folder = os.path.dirname(os.path.realpath(script.name))
    return [scripts_folder, *pythons_path[1:]]


def run(script: Script) -> None:
    """Run the script as `__main__`, and return once it and its non-daemon threads have ended."""
    variables = _empty_main_module()
    if script.is_module:
        sys.orig_argv = [sys.executable, "-m", script.name, *script.arguments]
        sys.argv = ["-m", *script.arguments]
        # This is what `python -m` calls. The public `run_module` would run it in a temporary module.
        vars(runpy)["_run_module_as_main"](script.name)
    else:
        sys.orig_argv = [sys.executable, script.name, *script.arguments]
        sys.argv = [script.name, *script.arguments]
        _run_file(os.path.abspath(script.name), variables)
    _wait_for_its_threads()


def _empty_main_module() -> dict[str, Any]:
    """Reset the variables of `__main__` to those of a fresh interpreter, and return their dictionary.

    The module object itself is kept, since multiprocessing also knows it as `__mp_main__`.
    """
    variables = vars(sys.modules["__main__"])
    had_annotations = "__annotations__" in variables  # Python 3.14 no longer makes them.
    variables.clear()
    variables.update(__name__="__main__", __doc__=None, __package__=None, __spec__=None)
    variables.update(__loader__=BuiltinImporter, __builtins__=builtins)
    if had_annotations:
        variables["__annotations__"] = {}
    return variables


def _run_file(path: str, variables: dict[str, Any]) -> None:
    """Compile a Python file, and run it with `variables` as its globals, as `python path` would."""
    loader = SourceFileLoader("__main__", path)
    variables.update(__file__=path, __cached__=None, __loader__=loader)
    # Given bytes, `compile` heeds a byte order mark and a coding line.
    code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    exec(code, variables)


def _wait_for_its_threads() -> None:
    """Wait for the script's non-daemon threads, as Python does before it exits.

    The threads of a `concurrent.futures` executor are skipped. They end only when Python tells them to at
    exit.
    """
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None) or thread
        module = getattr(target, "__module__", None) or ""
        is_an_executors = module.startswith("concurrent.futures.")
        if thread is not threading.current_thread() and not thread.daemon and not is_an_executors:
            thread.join()
