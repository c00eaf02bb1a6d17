"""Finds the libraries that we use, even where a project has files of the same names.

The current folder and PYTHONPATH come before the installed packages on `sys.path`, so a project's `rich.py`
or `statistics.py` would take a library's place. Our own code therefore looks in such folders last.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def holds_libraries(entry: str) -> bool:
    """Returns True if an entry of `sys.path` is part of Python, or has packages installed into it."""
    if not isinstance(entry, str):
        return False
    if entry.startswith(_STANDARD_LIBRARY) or os.path.basename(entry) in ("DLLs", "lib-dynload"):
        return True
    try:
        names = os.listdir(entry)
    except OSError:
        return False
    return any(name.endswith(".dist-info") for name in names)


def libraries_first(path: Sequence[str]) -> list[str]:
    return sorted(path, key=lambda entry: not holds_libraries(entry))


def prefer_libraries() -> None:
    """Makes every later import look among the libraries first. It is for a process without user's code."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _LibraryFinder())


class _LibraryFinder:
    """Leaves `sys.path` in its order, since trial processes find the user's TARGET by it."""

    def __init__(self) -> None:
        self._libraries = [entry for entry in sys.path if holds_libraries(entry)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None:
            return None
        spec = PathFinder.find_spec(name, self._libraries)
        is_a_bare_folder = spec is not None and spec.origin is None
        return None if is_a_bare_folder else spec
