import collections
import functools
import inspect
import io
import itertools
from typing import Any

from torch.utils.data import Dataset, Subset


def makeup_of(dataset: Any, collate_fn: Any) -> set[str]:
    """Names the classes, functions and switches that make the samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    names: set[str] = set()
    seen: set[int] = set()
    queue = [dataset, collate_fn]
    for part in itertools.islice(queue, 20_000):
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
            attributes = getattr(part, "__dict__", {})
            names.add(type(part).__name__)
            names.update(map(trait_of, attributes, attributes.values()))
            queue += attributes.values()
        elif type(part) in (list, tuple, dict, collections.OrderedDict):
            items = part.values() if isinstance(part, dict) else part
            queue += itertools.islice(items, 100)
    return names - {"", "Subset", "default_collate", "default_convert"}


def trait_of(name: str, value: Any) -> str:
    """Names a switch that is on, a split, or the class of a helper."""
    if name.startswith("_") or callable(value) or isinstance(value, io.IOBase):
        return ""
    if name in ("split", "mode") and isinstance(value, str):
        return f"{name}={value}" if value.isidentifier() else ""
    if value is True:
        return name
    return type(value).__name__ if hasattr(value, "__dict__") else ""
