"""Chooses the names that an answer defines, so that none of them replaces the user's worker_init_fn.

That function is often an earlier answer's `init_worker`, in the file that the new answer would be pasted
into or saved as. The new answer calls it, so it needs other names. They are numbered upwards, since
`init_worker_2` may in turn call `init_worker`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from loadertune.results import Workload

SETTINGS_MODULE = "loader_settings"


@dataclass(frozen=True)
class Names:
    """The names of the variable and the functions that the answer for one call defines."""

    prefix: str = ""  # This tells apart the calls of one script, as "val_" does.
    taken: tuple[str, ...] = ()  # These are the names of the user's own functions.

    @property
    def loader_kwargs(self) -> str:
        """The name of the dict of keywords."""
        return self._free("loader_kwargs")

    @property
    def init_worker(self) -> str:
        """The name of the worker_init_fn."""
        return self._free("init_worker")

    @property
    def wrap_dataset(self) -> str:
        """The name of the function that wraps the dataset."""
        return self._free("wrap_dataset")

    @property
    def tuned(self) -> str:
        """The name of the function that goes around a call, as in `tuned(DataLoader)(...)`."""
        return self._free("tuned")

    def _free(self, name: str) -> str:
        """Returns the name with this call's prefix, and with a number if the user has a function so named."""
        return _numbered_after(self.prefix + name, self.taken)


def own_functions(workloads: Iterable[Workload]) -> tuple[str, ...]:
    """Returns the names of these loaders' own worker_init_fn functions."""
    names = []
    for workload in workloads:
        if workload.worker_init:
            _, name = workload.worker_init.split(":")
            names.append(name)
    return tuple(names)


def file_name_for(workloads: Iterable[Workload]) -> str:
    """Returns a file name for the snippet that is not the name of a file with the user's worker_init_fn."""
    modules = []
    for workload in workloads:
        if workload.worker_init:
            module, _ = workload.worker_init.split(":")
            stem = module.split(".")[-1]
            modules.append(stem.lower())  # Some file systems ignore case.
    return f"{_numbered_after(SETTINGS_MODULE, modules)}.py"


def _numbered_after(name: str, taken: Iterable[str]) -> str:
    """Returns `name` if it is free. If `name` or `name_3` is taken, it returns `name_2` or `name_4`."""
    numbers = []
    for other in taken:
        match = re.fullmatch(f"{name}(?:_([0-9]+))?", other)
        if match:
            numbers.append(int(match[1] or 1))
    if not numbers:
        return name
    return f"{name}_{max(numbers) + 1}"
