"""Finds where the user's other code reads what the dataset records. This runs in the trial process."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from loadertune.analysis import objects, readers
from loadertune.analysis.source import is_library, place_of
from loadertune.checks.changing_state.probe.sorting import ChangedValue
from loadertune.trial.inspecting.sample_state import SampleState


class ReadBacks:
    """Searches the user's other code, such as the training loop, for uses of what loading changes."""

    def __init__(self, loader: Any, state: SampleState, is_a_script: bool) -> None:
        self._loader = loader
        self._state = state
        self._is_a_script = is_a_script
        self._things = dict(state.walk())

    def place_that_reads(self, changed: ChangedValue) -> str:
        """Returns the file and line at which code that does not load samples reads this value, or ""."""
        variables = frozenset(self._variables_holding(changed))
        record = readers.Record(changed.name, changed.owner_classes, variables)
        reader = readers.first_reader(record, self._program_around(changed))
        if not reader:
            return ""
        return place_of(*reader)

    def place_that_reads_a_sample(self, changed: ChangedValue) -> str:
        """Returns the file and line at which training takes a sample straight from a dataset, or ""."""
        reader = readers.first_sample_read_in_training(self._program_around(changed))
        if not reader:
            return ""
        return place_of(*reader)

    def _program_around(self, changed: ChangedValue) -> readers.Program:
        """Collects the files to search for uses of this value, and what is known about their variables."""
        files = readers.imported_files()
        if not self._is_a_script:
            # The training script has not been imported, but it must import the dataset's module.
            for module in sorted(self._module_names()):
                files += readers.project_files_using(module, changed.name)

        variables: dict[str, Any] = {}
        for _, of_one_scope in _users_scopes():
            variables = of_one_scope | variables  # An inner scope's variable hides an outer scope's.
        constructors = {type(thing).__name__ for thing in self._state.objects}
        for function in self._state.users_functions:
            enclosing_functions = function.__qualname__.split(".<locals>.")[:-1]
            constructors.update(enclosing_functions)
        # A loader that has a `state_dict` of its own fetches the dataset's from the workers.
        unused_methods = set()
        if hasattr(self._loader, "state_dict"):
            unused_methods.add("state_dict")
        return readers.Program(
            files=list(dict.fromkeys(files)),
            sample_code=tuple(function.__code__ for function in self._state.users_functions),
            is_whole=self._is_a_script,
            constructors=frozenset(constructors),
            unused_methods=frozenset(unused_methods),
            variables=variables,
        )

    def _module_names(self) -> set[str]:
        """Returns the names of the user's modules that load samples, and those of their packages."""
        names = set()
        for function in self._state.users_functions:
            path = Path(function.__code__.co_filename)
            names.add(path.stem)
            if path.with_name("__init__.py").exists():
                names.add(path.parent.name)
        return names

    def _variables_holding(self, changed: ChangedValue) -> Iterator[tuple[str, str]]:
        """Yields the file and the name of each variable through which other code could reach the value."""
        variable = self._state.variables.get(changed.path)
        if variable is not None and not changed.owner_classes:
            for function in self._state.users_functions:
                if _has_the_variable(function, variable.holder):
                    yield function.__code__.co_filename, variable.name
            if isinstance(variable.holder, dict) and "__file__" in variable.holder:
                yield variable.holder["__file__"], variable.name

        value = self._things.get(changed.path)
        if objects.container_type(value) is None and not hasattr(value, "__setitem__"):
            return  # Only a container is changed in place, and so shows its changes under another name.
        for file, variables in _users_scopes():
            for name, held in variables.items():
                if held is value:
                    yield file, name


def _has_the_variable(function: FunctionType, holder: Any) -> bool:
    """Returns True if `holder` is the function's dictionary of globals, or one of its closure's cells."""
    if holder is function.__globals__:
        return True
    cells = function.__closure__ or ()
    return any(cell is holder for cell in cells)


def _users_scopes() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the file and variables of each running function of the user's, and then of each module.

    The innermost function comes first.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if not is_library(frame.f_code.co_filename):
            yield frame.f_code.co_filename, dict(frame.f_locals)
        frame = frame.f_back
    imported = set(readers.imported_files())
    for module in list(sys.modules.values()):
        variables = getattr(module, "__dict__", {})
        if isinstance(variables.get("__file__"), str) and variables["__file__"] in imported:
            yield variables["__file__"], dict(variables)
