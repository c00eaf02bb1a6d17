"""Runs code of ours around the user's own imports.

We patch torch and other libraries, but must not be the first to import them: they read variables such as
OMP_NUM_THREADS as they load, which a script may set in its first lines. So a patch waits for the user's
import. A finder at the head of `sys.meta_path` lets the other finders locate the module, and lends it a
loader that runs the real one inside our context.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Context = Callable[[], contextlib.AbstractContextManager[None]]

_rules: list[tuple[Callable[[str], bool], Context]] = []


def when_imported(name: str, function: Callable[[ModuleType], None]) -> None:
    """Gives a module to `function` as soon as it has been imported, which may be at once or never."""
    if sys.modules.get(name) is not None:
        function(sys.modules[name])
        return

    @contextlib.contextmanager
    def then_call() -> Iterator[None]:
        """Lets the import run, and then gives the module to `function`, only once."""
        yield
        if rule in _rules:  # OpenCV imports its own name once more, from within its import.
            _rules.remove(rule)
            function(sys.modules[name])

    rule = (name.__eq__, then_call)
    _add(rule)


def around_imports(is_wanted: Callable[[str], bool], context: Context) -> None:
    """From now on, imports each module inside `with context():` if `is_wanted` accepts its name."""
    _add((is_wanted, context))


def _add(rule: tuple[Callable[[str], bool], Context]) -> None:
    """Registers an import hook, and puts our finder on `sys.meta_path` if it is not there yet.

    `rule` is a test of module names, and the context manager inside which matching modules are imported.
    """
    _rules.append(rule)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        sys.addaudithook(_stay_first)


def _contexts_for(name: str) -> list[Context]:
    """Returns the context managers that were registered to surround the import of this module."""
    return [context for is_wanted, context in list(_rules) if is_wanted(name)]


def _stay_first(event: str, _arguments: tuple[Any, ...]) -> None:
    """An audit hook that moves our finder back to the front of `sys.meta_path` before each import.

    Libraries that patch torch put finders of their own before ours, which would then not be asked.
    """
    if event == "import" and sys.meta_path and sys.meta_path[0] is not _FINDER:
        others = [finder for finder in sys.meta_path if finder is not _FINDER]
        sys.meta_path[:] = [_FINDER, *others]


class _Finder:
    """The import finder that wraps the loader of each module that a rule applies to."""

    def __init__(self) -> None:
        self._being_found: set[str] = set()  # Another finder may ask all finders in its turn.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Returns the other finders' spec with its loader wrapped, or None if this import is not hooked."""
        if name in self._being_found or not _contexts_for(name):
            return None
        self._being_found.add(name)
        try:
            spec = _found_by_any_finder(name, path, target)
        finally:
            self._being_found.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            lent: Any = _LentLoader(spec)
            spec.loader = lent
        return spec


def _found_by_any_finder(name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Returns a module's spec from the first finder in `sys.meta_path` that knows it, or None."""
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


class _LentLoader:
    """Acts as a module's loader, and puts the real one back before the module's code runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        """Runs the module's code with the real loader, inside the context managers registered for it."""
        self._spec.loader = self._real
        module.__loader__ = self._real
        with contextlib.ExitStack() as stack:
            # Contexts exit in reverse order, so the earliest rule acts first once the module has run.
            for context in reversed(_contexts_for(self._spec.name)):
                stack.enter_context(context())
            self._real.exec_module(module)


_FINDER = _Finder()
