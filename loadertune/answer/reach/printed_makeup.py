import collections
import functools
import inspect
import itertools
from typing import Any

from torch.utils.data import Dataset


def makeup_of(dataset: Any, collate_fn: Any) -> set[str]:
    """Names the classes, functions and switches that make the samples."""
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
            names.add(type(part).__name__)
            for name, value in getattr(part, "__dict__", {}).items():
                queue.append(value)
                if value is True and not name.startswith("_"):
                    names.add(name)
                elif name in ("split", "mode") and isinstance(value, str):
                    names.add(f"{name}={value}")
        elif type(part) in (list, tuple, dict, collections.OrderedDict):
            items = part.values() if isinstance(part, dict) else part
            queue += itertools.islice(items, 100)
    return names - {"Subset", "default_collate", "default_convert"}
