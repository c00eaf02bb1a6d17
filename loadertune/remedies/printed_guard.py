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

# The speed-ups in this file were checked with certain datasets and transforms.
# The next functions notice one that was added since, such as a new
# augmentation.


@functools.cache
def is_project_module(module: str | None) -> bool:
    """Returns True unless the module is Python's or an installed library's."""
    if module in ("__main__", "__mp_main__"):
        return True
    name = module or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        package = name.partition(".")[0]
        if package and package != module:
            return is_project_module(package)
        is_native = package.startswith(("_", "pybind11"))
        return not is_native and package not in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep)
    return not is_installed and not is_standard


def is_dataset_or_callable(kind: type) -> bool:
    """Returns True for the class of a dataset or of a possible transform."""
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return is_callable or issubclass(kind, Dataset)


def may_hold_transforms(kind: type) -> bool:
    """Returns True for the class of a container, or one of your project's."""
    containers = dict, list, tuple, set, frozenset, deque
    namespaces = types.SimpleNamespace, argparse.Namespace
    if issubclass(kind, containers + namespaces):
        return True
    return is_project_module(kind.__module__) and not issubclass(kind, type)


def filter_by_class(objects: list[Any], test: Any) -> list[Any]:
    """Returns the objects whose class passes the test.

    There may be millions of objects, so no Python code runs for each one.
    """
    all_kinds = set(map(type, objects))
    kinds = set(filter(test, all_kinds))
    if not kinds:
        return []
    is_wanted = map(kinds.__contains__, map(type, objects))
    return list(itertools.compress(objects, is_wanted))


def names_of_function(function: Any) -> Any:
    """Returns a function's name, or for a lambda, the names that it uses."""
    if function.__name__ == "<lambda>":
        return function.__code__.co_names
    return [function.__name__]


def parts_of(dataset: Any) -> set[str]:
    """Returns the names of all the datasets and transforms in a dataset.

    It follows references breadth first, as the garbage collector sees them.
    """
    names = {type(dataset).__name__}
    functions = types.FunctionType, types.BuiltinFunctionType
    seen: set[int] = set()
    level = [dataset, *gc.get_referents(dataset)]
    while level:
        holders = filter_by_class(level, may_hold_transforms)
        for part in filter_by_class(level, is_dataset_or_callable):
            if isinstance(part, functions):
                names.update(names_of_function(part))
            elif not isinstance(part, type):
                names.add(type(part).__name__)
                holders.append(part)
        # Python stops tracking a container that holds only plain values.
        holders = list(filter(gc.is_tracked, holders))
        by_id = dict(zip(map(id, holders), holders, strict=True))
        new_ids = by_id.keys() - seen
        seen |= new_ids
        new_holders = map(by_id.__getitem__, new_ids)
        level = gc.get_referents(*new_holders)
    names.discard("Subset")  # It only chooses indices, so it is always safe.
    return set(filter(str.isidentifier, names))


def is_as_checked(dataset: Any, checked: str) -> bool:
    """Returns True if `checked` names every dataset and transform in use."""
    unchecked = parts_of(dataset) - set(checked.split())
    if unchecked:
        names = ", ".join(sorted(unchecked))
        text = f"The data checks did not see {names}, so the dataset is read"
        warnings.warn(f"{text} as it is. Tune again.", stacklevel=3)
    return not unchecked
