"""Keeps a project's modules apart from the libraries of the same names that we use.

A project may have its own `statistics.py` or `psutil.py`, but a process has only one `sys.modules`. Whoever
imported such a name first would hand the wrong module to the other. So while a module of ours is being
imported, those names stand for the libraries, and at all other times they stand for the project's files.

Spawned children import this module before it can protect them, so it uses only what torch needs too.
"""

import contextlib
import sys
import threading
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from loadertune.libraries import holds_libraries
from loadertune.trial import import_hooks

_DEPENDENCIES = {"psutil", "cloudpickle", "msgspec", "threadpoolctl"}
_LIBRARIES = (sys.stdlib_module_names | _DEPENDENCIES) - set(sys.builtin_module_names)


def separate(our_path: Sequence[str], script_path: Sequence[str], pythons_modules: Collection[str]) -> None:
    """From now on, give loadertune the real libraries, and the script its own files of the same names.

    `our_path` and `script_path` are the two values of `sys.path`. `pythons_modules` are the modules that
    Python imports as it starts, which no script can replace.
    """
    modules = _OwnModules(our_path, script_path)
    contested = modules.contested_names().difference(pythons_modules)
    already_imported = [name for name in contested if modules.has_the_library(name)]
    modules.hide(already_imported)
    sys.meta_path.insert(0, modules)
    import_hooks.around_imports(lambda name: name.startswith("loadertune."), modules.showing_ours)


class _OwnModules:
    """An import finder that swaps libraries in and out of `sys.modules` where the project has namesakes.

    A name is "contested" if it stands for a library to us, and for one of the project's files to the script.
    """

    def __init__(self, our_path: Sequence[str], script_path: Sequence[str]) -> None:
        self._our_path = list(our_path)
        self._script_path = list(script_path)  # A child has yet to get this from its parent.
        self._contested_by_path: dict[tuple[str, ...], set[str]] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._thread = threading.local()

    def contested_names(self) -> set[str]:
        """Return the libraries' names under which the script would import another file than we do.

        For example, "statistics" is among them if the project has its own `statistics.py`.
        """
        path = tuple(sys.path)
        if path not in self._contested_by_path:
            self._contested_by_path[path] = self._contested_on(self._script_path) | self._contested_on(path)
        return self._contested_by_path[path]

    def _contested_on(self, path: Sequence[str]) -> set[str]:
        """Return the names of the libraries that a project's file would shadow on this import path."""
        entries = list(path)
        project_folders = [entry for entry in entries if not holds_libraries(entry)]
        names = set()
        for name in _LIBRARIES:
            if not _file_of(name, project_folders) or FrozenImporter.find_spec(name):
                continue
            our_file = _file_of(name, self._our_path)
            if our_file and _file_of(name, entries) != our_file:
                names.add(name)
        return names

    def hide(self, names: Collection[str]) -> None:
        """Move these libraries out of `sys.modules`, so that the script's imports find its own files."""
        taken = _take_out(sys.modules, names)
        self._hidden.update(taken)
        for module in taken.values():
            if getattr(module, "sys", None) is sys:
                vars(module)["sys"] = _SysForHiddenModules(self._hidden)

    @contextlib.contextmanager
    def showing_ours(self) -> Iterator[None]:
        """Within the block, make a name like `statistics` import the library, not the project's own file.

        This surrounds each import of a loadertune module. Afterwards the project's modules are put back.
        """
        if getattr(self._thread, "names", None) is not None:
            yield  # An outer import in this thread has swapped the modules already.
            return
        # A library may have been imported before the script put its own file on the path. Both then use it.
        names = {name for name in self.contested_names() if not self.has_the_library(name)}
        projects_modules = _take_out(sys.modules, names)
        sys.modules.update(_take_out(self._hidden, names))
        self._thread.names = names
        try:
            yield
        finally:
            self._thread.names = None
            self.hide(names)
            sys.modules.update(projects_modules)

    def has_the_library(self, name: str) -> bool:
        """Return True if `sys.modules[name]` is the real library, and not a project's file of that name."""
        spec = getattr(sys.modules.get(name), "__spec__", None)
        return spec is not None and spec.origin == _file_of(name, self._our_path)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find the real library for a name that a project's file shadows, while loadertune is importing.

        At any other time the result is None, which leaves the import to Python's other finders.
        """
        names = getattr(self._thread, "names", None)
        if names and name in names:
            return PathFinder.find_spec(name, self._our_path)
        return None


class _SysForHiddenModules:
    """Stands in for `sys` in a hidden library, which may look itself up in `sys.modules`, as psutil does."""

    def __init__(self, hidden: dict[str, ModuleType]) -> None:
        self.modules = ChainMap(hidden, sys.modules)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)


def _file_of(name: str, path: list[str]) -> str | None:
    """Return the file that importing `name` from these folders would load, or None if there is none."""
    spec = PathFinder.find_spec(name, path)
    return spec.origin if spec else None


def _take_out(modules: dict[str, ModuleType], names: Collection[str]) -> dict[str, ModuleType]:
    """Remove the modules of these names from `modules`, with their submodules, and return them."""
    taken = {}
    for name in list(modules):
        if name.partition(".")[0] in names:
            taken[name] = modules.pop(name)
    return taken
