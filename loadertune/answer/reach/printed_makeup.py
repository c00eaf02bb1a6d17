import collections
import functools
import inspect
import io
import itertools
from typing import Any

from torch.utils.data import Dataset, Subset

MOST_PARTS = 20_000
MOST_ITEMS_OF_A_CONTAINER = 100


def makeup_of(dataset: Any, collate_fn: Any) -> set[str]:
    """Names the classes, functions and switches that make the samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    names: set[str] = set()
    seen: set[int] = set()
    queue = [dataset, collate_fn]  # The loop adds what each part holds.
    for part in itertools.islice(queue, MOST_PARTS):
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, functools.partial):
            queue += [part.func, part.args, part.keywords]
        elif inspect.isfunction(part) and part.__name__ == "<lambda>":
            names.update(["lambda", *part.__code__.co_names])
        elif inspect.isroutine(part) or inspect.isclass(part):
            names.add(getattr(part, "__name__", "function"))
        elif part is dataset or callable(part) or isinstance(part, Dataset):
            names.add(type(part).__name__)
            for name, value in list(getattr(part, "__dict__", {}).items()):
                names.add(trait_of(name, value))
                queue.append(value)
        elif type(part) in (list, tuple):
            queue += part[:MOST_ITEMS_OF_A_CONTAINER]
        elif type(part) in (dict, collections.OrderedDict):
            queue += itertools.islice(part.values(), MOST_ITEMS_OF_A_CONTAINER)
    return names - {"", "Subset", "default_collate", "default_convert"}


def trait_of(name: str, value: Any) -> str:
    """Names an attribute that is True, a split, or a helper's class."""
    if name.startswith("_") or callable(value) or isinstance(value, io.IOBase):
        return ""
    if name in ("split", "mode") and isinstance(value, str):
        return f"{name}={value}" if value.isidentifier() else ""
    if value is True:
        return name
    if hasattr(value, "__dict__"):
        return type(value).__name__
    return ""
