"""Walks a dataset's attributes, so that a finding can name the generator, file or cache at fault."""

import contextlib
import functools
import itertools
import random
import types
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_MOST_OBJECTS = 5000
_MOST_ITEMS = 24
_PLAIN = (bool, int, float, str, bytes, type(None))
_LEAVES = (*_PLAIN, torch.Tensor, np.ndarray, types.ModuleType, type)


def stored(items: Any, part: slice) -> Any:
    """A dataset may be a subclass of list, whose own indexing loads a sample."""
    base: Any = list if isinstance(items, list) else tuple
    return base.__getitem__(items, part)


def children(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, _LEAVES) or type(thing).__module__.startswith(("logging", "threading")):
        return
    if isinstance(thing, dict):
        for key, item in itertools.islice(dict.items(thing), _MOST_ITEMS):
            yield f"{path}[{key!r:.30}]", item
    elif isinstance(thing, list | tuple):
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(stored(thing, slice(_MOST_ITEMS))))
    elif isinstance(thing, types.MethodType):
        yield f"{path}.__self__", thing.__self__
    elif isinstance(thing, functools.partial):
        yield from ((f"{path}.{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    else:
        attributes = getattr(thing, "__dict__", None)
        for name, item in list(attributes.items()) if isinstance(attributes, dict) else ():
            yield f"{path}.{name}".lstrip("."), item


def walk(dataset: object, collate_fn: object = None) -> Iterator[tuple[str, Any]]:
    """Paths such as `datasets[0].transform.rng` with their values, nearest first. The dataset's is ""."""
    while isinstance(dataset, Dataset) and "__wrapped__" in vars(dataset):  # by a remedy
        dataset = vars(dataset)["__wrapped__"]
    queue: deque[tuple[str, Any]] = deque([("", dataset), ("collate_fn", collate_fn)])
    seen = set()
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        path, thing = queue.popleft()
        if isinstance(thing, _PLAIN) or id(thing) not in seen:
            seen.add(id(thing))
            yield path, thing
            queue.extend(children(path, thing))


def generator_kind(thing: object) -> str | None:
    if isinstance(thing, random.SystemRandom):
        return None
    kinds = {
        np.random.Generator: "Generator",
        np.random.RandomState: "RandomState",
        random.Random: "Random",
        torch.Generator: "torch",
    }
    return next((name for kind, name in kinds.items() if isinstance(thing, kind)), None)


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state()
        return bytes(state[1].tobytes()) + repr(state[2:]).encode()
    state = generator.getstate() if isinstance(generator, random.Random) else generator.bit_generator.state
    return repr(state).encode()


def state_of(dataset: object, collate_fn: object = None) -> dict[str, str]:
    """The counters and generators that a dataset carries from one sample to the next."""
    state = {}
    for path, thing in walk(dataset, collate_fn):
        if generator_kind(thing):
            state[path] = str(zlib.crc32(_generator_state(thing)))
        elif isinstance(thing, int | float) and not path.endswith("]"):
            state[path] = repr(thing)
        elif isinstance(thing, torch.Tensor) and thing.ndim == 0 and thing.is_cpu:
            state[path] = repr(thing.item())
        elif not isinstance(thing, _LEAVES):  # `epoch = 0` in the class body, until it is first advanced
            defaults = (item for kind in type(thing).__mro__ for item in vars(kind).items())
            for name, value in defaults:
                if type(value) is int and not name.startswith("__"):
                    state.setdefault(f"{path}.{name}".lstrip("."), repr(value))
    return state


@contextlib.contextmanager
def only_counters_kept(dataset: object) -> Iterator[None]:
    """Undoes every assignment to an attribute, except where a number went up by one."""
    owners = (thing for _, thing in walk(dataset) if not isinstance(thing, _LEAVES))
    saved = [(vars(o), dict(vars(o))) for o in owners if isinstance(getattr(o, "__dict__", None), dict)]
    yield
    for now, before in saved:
        counters = {name for name, was in before.items() if type(was) is type(now.get(name)) is int}
        now.update({n: was for n, was in before.items() if not (n in counters and now[n] == was + 1)})


@contextlib.contextmanager
def generators_rewound(dataset: object) -> Iterator[None]:
    """Afterwards the dataset's own generators draw the same numbers again."""
    own = (getattr(part, "bit_generator", part) for _, part in walk(dataset) if generator_kind(part))
    saved = [
        functools.partial(g.set_state, g.get_state())
        if isinstance(g, torch.Generator)
        else functools.partial(g.__setstate__, g.__getstate__())
        for g in own
    ]
    yield
    for rewind in saved:
        rewind()


def with_set_epoch(dataset: object, collate_fn: object = None) -> dict[str, Any]:
    """The outermost objects with a set_epoch method: those that a training script would call."""
    found: dict[str, Any] = {}
    for path, thing in walk(dataset, collate_fn):
        inside_another = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if callable(getattr(type(thing), "set_epoch", None)) and not inside_another:
            found[path] = thing
    return found


def container_sizes(dataset: object) -> dict[str, int]:
    """How full each container and unbounded functools cache is: one that grows with reads is a cache."""
    sizes = {}
    for path, thing in walk(dataset):
        if isinstance(thing, list):
            sizes[path] = _filled(thing)
        elif isinstance(thing, dict):
            sizes[path] = len(thing)
        for name, member in (("", thing), *vars(type(thing)).items()):
            if isinstance(member, functools._lru_cache_wrapper) and member.cache_info().maxsize is None:
                sizes[f"{path}.{name}".strip(".")] = member.cache_info().currsize
    return sizes


def _filled(items: list[Any]) -> int:
    length = list.__len__(items)
    has_slots = any(item is None for item in stored(items, slice(None, None, max(1, length // _MOST_ITEMS))))
    return sum(item is not None for item in list.__iter__(items)) if has_slots else length


def unshared_tensor_bytes(dataset: object) -> int:
    tensors = (t for _, t in walk(dataset) if isinstance(t, torch.Tensor) and t.layout == torch.strided)
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and not t.is_shared())  # type: ignore[no-untyped-call]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
