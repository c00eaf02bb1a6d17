import gc
import itertools
import warnings
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch.utils.data import Dataset


def parts_of(dataset: Any) -> set[str]:
    """The names of the datasets and transforms that it is made of."""
    names, seen, queue = set[str](), set(), [dataset]
    for part in itertools.islice(queue, 20_000):
        if id(part) in seen or isinstance(part, type):
            continue
        seen.add(id(part))
        if isinstance(part, FunctionType) and part.__name__ == "<lambda>":
            names.update(part.__code__.co_names)
        elif isinstance(part, FunctionType | BuiltinFunctionType):
            names.add(part.__name__)
        elif callable(part) or isinstance(part, Dataset) or part is dataset:
            names.add(type(part).__name__)
            queue += gc.get_referents(part)[:100]
        elif isinstance(part, dict | list | tuple):
            items = dict.values(part) if isinstance(part, dict) else part
            queue += itertools.islice(items, 100)
    return set(filter(str.isidentifier, names)) - {"Subset"}


def is_as_checked(dataset: Any, checked: str) -> bool:
    if new := ", ".join(sorted(parts_of(dataset) - set(checked.split()))):
        text = f"The data checks did not see {new}, so the dataset is not"
        warnings.warn(f"{text} wrapped. Tune again.", stacklevel=3)
    return not new
