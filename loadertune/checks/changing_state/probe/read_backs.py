"""Finds where the user's other code reads what the dataset records. This runs in the trial process."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from loadertune.analysis import objects, readers
from loadertune.analysis.source import is_library, place_of
from loadertune.checks.changing_state.probe.sorting import Moved
from loadertune.trial.inspecting.sample_state import SampleState


class ReadBacks:
    def __init__(self, loader: Any, state: SampleState, is_a_script: bool) -> None:
        self._loader = loader
        self._state = state
        self._is_a_script = is_a_script
        self._things = dict(state.walk())

    def place_that_reads(self, moved: Moved) -> str:
        """Returns a file and a line, or nothing if no code outside the sample code is found to read it."""
        record = readers.Record(moved.name, moved.owner_classes, frozenset(self._variables_holding(moved)))
        reader = readers.first_reader(record, self._program_around(moved))
        return place_of(*reader) if reader else ""

    def place_that_reads_a_sample(self, moved: Moved) -> str:
        """Returns a line that takes a sample straight from a dataset as training goes on, or nothing."""
        reader = readers.first_sample_read_in_training(self._program_around(moved))
        return place_of(*reader) if reader else ""

    def _program_around(self, moved: Moved) -> readers.Program:
        files = readers.imported_files()
        if not self._is_a_script:
            # The training script has not been imported, but it must import the dataset's module.
            for module in sorted(self._module_names()):
                files += readers.project_files_using(module, moved.name)

        variables: dict[str, Any] = {}
        for _, of_one_scope in _users_scopes():
            variables = of_one_scope | variables
        constructors = {type(thing).__name__ for thing in self._state.objects}
        for function in self._state.users_functions:
            constructors.update(function.__qualname__.split(".<locals>.")[:-1])
        # A loader that has a `state_dict` of its own fetches the dataset's from the workers.
        unused_methods = {"state_dict"} if hasattr(self._loader, "state_dict") else set()
        return readers.Program(
            files=list(dict.fromkeys(files)),
            sample_code=tuple(function.__code__ for function in self._state.users_functions),
            is_whole=self._is_a_script,
            constructors=frozenset(constructors),
            unused_methods=frozenset(unused_methods),
            variables=variables,
        )

    def _module_names(self) -> set[str]:
        """Returns the names of the sample code's modules, and those of the packages that they are in."""
        names = set()
        for function in self._state.users_functions:
            path = Path(function.__code__.co_filename)
            names.add(path.stem)
            if path.with_name("__init__.py").exists():
                names.add(path.parent.name)
        return names

    def _variables_holding(self, moved: Moved) -> Iterator[tuple[str, str]]:
        """Yields the file and the name of each variable through which other code could reach the value."""
        variable = self._state.variables.get(moved.path)
        if variable is not None and not moved.owner_classes:
            for function in self._state.users_functions:
                if _has_the_variable(function, variable.holder):
                    yield function.__code__.co_filename, variable.name
            if isinstance(variable.holder, dict) and "__file__" in variable.holder:
                yield variable.holder["__file__"], variable.name

        value = self._things.get(moved.path)
        if objects.container_type(value) is None and not hasattr(value, "__setitem__"):
            return  # Only a container is changed in place, and so shows its changes under another name.
        for file, variables in _users_scopes():
            for name, held in variables.items():
                if held is value:
                    yield file, name


def _has_the_variable(function: FunctionType, holder: Any) -> bool:
    return holder is function.__globals__ or any(cell is holder for cell in function.__closure__ or ())


def _users_scopes() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the variables of the user's running functions, innermost first, and then those of modules."""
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
