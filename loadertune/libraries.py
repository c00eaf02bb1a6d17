"""Finds the libraries that loadertune uses, even where a project has files of the same names.

The current folder and PYTHONPATH come before the installed packages on `sys.path`, so a project's `rich.py`
or `statistics.py` would take a library's place. loadertune therefore looks in such folders last.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def holds_libraries(entry: str) -> bool:
    """Return True if an entry of `sys.path` is part of Python, or has packages installed into it."""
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
    """Return the entries of an import path with the library folders first, and otherwise in their order."""
    return sorted(path, key=lambda entry: not holds_libraries(entry))


def prefer_libraries() -> None:
    """Make every later import look in library folders first. This is for a process that runs no user code."""
    place_of_the_usual_finder = sys.meta_path.index(PathFinder)
    sys.meta_path.insert(place_of_the_usual_finder, _LibraryFinder())


class _LibraryFinder:
    """An import finder that looks only in the library folders of `sys.path`.

    Reordering `sys.path` would be simpler, but trial processes inherit it and find the user's TARGET by it.
    """

    def __init__(self) -> None:
        self._libraries = [entry for entry in sys.path if holds_libraries(entry)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of a top-level module in a library folder, or None to let other finders look."""
        is_a_submodule = path is not None
        if is_a_submodule:
            return None
        spec = PathFinder.find_spec(name, self._libraries)
        if spec is not None and spec.origin is None:
            return None  # A folder without __init__.py must not hide a real module elsewhere on the path.
        return spec
