import argparse
import functools
import gc
import itertools
import os
import sys
import types
import warnings
from collections import deque
from typing import Any

from torch.utils.data import Dataset


@functools.cache
def is_yours(module: str | None) -> bool:
    """Returns False for the modules of Python and of installed libraries."""
    if module in ("__main__", "__mp_main__"):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        package = (module or "").partition(".")[0]
        if package and package != module:
            return is_yours(package)
        is_native = package.startswith(("_", "pybind11"))
        return not is_native and package not in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    is_pythons = file.startswith(os.path.dirname(os.__file__) + os.sep)
    return not is_installed and not is_pythons


def is_a_part(kind: type) -> bool:
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return is_callable or issubclass(kind, Dataset)


def may_hold_a_part(kind: type) -> bool:
    containers = dict, list, tuple, set, frozenset, deque
    namespaces = types.SimpleNamespace, argparse.Namespace
    if issubclass(kind, containers + namespaces):
        return True
    return is_yours(kind.__module__) and not issubclass(kind, type)


def of_kinds(things: list[Any], test: Any) -> list[Any]:
    """Filters by class, without a step in Python for each of the things."""
    kinds = set(filter(test, set(map(type, things))))
    if not kinds:
        return []
    is_wanted = map(kinds.__contains__, map(type, things))
    return list(itertools.compress(things, is_wanted))


def names_of_function(function: Any) -> Any:
    """A lambda has no name, so it is known by the names that it uses."""
    if function.__name__ == "<lambda>":
        return function.__code__.co_names
    return [function.__name__]


def parts_of(dataset: Any) -> set[str]:
    """Names all the datasets and transforms that a dataset is made of."""
    names = {type(dataset).__name__}
    functions = types.FunctionType, types.BuiltinFunctionType
    seen: set[int] = set()
    level = [dataset, *gc.get_referents(dataset)]
    while level:
        holders = of_kinds(level, may_hold_a_part)
        for part in of_kinds(level, is_a_part):
            if isinstance(part, functions):
                names.update(names_of_function(part))
            elif not isinstance(part, type):
                names.add(type(part).__name__)
                holders.append(part)
        # Python stops tracking a container that holds only plain values.
        holders = list(filter(gc.is_tracked, holders))
        by_id = dict(zip(map(id, holders), holders, strict=True))
        new = by_id.keys() - seen
        seen |= new
        level = gc.get_referents(*map(by_id.__getitem__, new))
    return set(filter(str.isidentifier, names)) - {"Subset"}


def is_as_checked(dataset: Any, checked: str) -> bool:
    new = ", ".join(sorted(parts_of(dataset) - set(checked.split())))
    if new:
        text = f"The data checks did not see {new}, so the dataset is read"
        warnings.warn(f"{text} as it is. Tune again.", stacklevel=3)
    return not new
