"""Lists what an object holds, for every piece of code that takes a dataset, a sample or a batch apart.

Each caller decides where to stop and what to do with the pieces. Only this module knows where Python keeps
them: in a mapping, in a sequence, in `__dict__`, or in the `__slots__` of any base class.
"""

import functools
import itertools
import re
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_SEQUENCES = (list, tuple)
_LONGEST_KEY = 30
_NEXT_STEP = re.compile(r"[.\[]")


class Attribute(str):
    """The name of an attribute. Its type tells it from a mapping's key with the same text."""

    __slots__ = ()


Child = tuple[Any, Any]  # This is an Attribute, a key or an index, and the value that is stored there.


def children(thing: Any, as_stored: bool = False, most_items: int | None = None) -> Iterable[Child]:
    """Returns the items of a mapping or a sequence, or the attributes of any other object.

    A dataset may itself be a mapping or a list whose indexing loads a sample. With `as_stored`, such methods
    are never called. The result is then the first `most_items` items that a built-in container stores,
    followed by all of the object's attributes.
    """
    if as_stored:
        first_items = list(itertools.islice(stored_items(thing), most_items))
        return first_items + attributes_of(thing)
    if isinstance(thing, _SEQUENCES):
        return enumerate(thing)
    if type(thing) is dict or isinstance(thing, Mapping):  # The first test is much the quicker.
        return thing.items()
    return attributes_of(thing)


def label(key: Any) -> str:
    """Returns the code that leads from an object to its child, such as `.rng`, `[3]` or `['image']`."""
    if type(key) is Attribute:
        return f".{key}"
    return f"[{key!r}]"


def path_to(parent: str, key: Any) -> str:
    """Returns a child's path for a message, such as `datasets[3].rng`. The root's own path is empty."""
    if type(key) is Attribute:
        return f"{parent}.{key}" if parent else str(key)
    text = repr(key)
    if len(text) > _LONGEST_KEY:
        # Keys such as file names often differ only at their ends, and two children must not share a path.
        checksum = zlib.crc32(text.encode(errors="backslashreplace"))
        text = f"{text[:_LONGEST_KEY]}...{checksum:08x}"
    return f"{parent}[{text}]"


def paths_above(path: str) -> Iterator[str]:
    """Yields the paths of the objects that a path leads through: "", `a` and `a.b` for `a.b[0]`."""
    if path:
        yield ""
    for step in _NEXT_STEP.finditer(path, 1):
        yield path[: step.start()]


def container_type(thing: Any) -> Any:
    """Returns the built-in container type, such as list or dict, that the object derives from, or None."""
    kind: type = type(thing)
    return _container_base(kind)


def stored_items(thing: Any) -> Iterable[Child]:
    """Returns a built-in container's keys or positions with its values, bypassing a subclass's methods."""
    if container_type(thing) is dict:
        return dict.items(thing)
    return enumerate(stored_values(thing))


def stored_values(thing: Any) -> Iterable[Any]:
    """Returns a built-in container's values, bypassing a subclass's methods."""
    base = container_type(thing)
    if base is None:
        return ()
    if base is dict:
        return dict.values(thing)
    values: Iterable[Any] = base.__iter__(thing)
    return values


def stored_length(thing: Any) -> int:
    """Returns how many values a built-in container stores, or 0 for any other object."""
    base = container_type(thing)
    if base is None:
        return 0
    return int(base.__len__(thing))


def stored_slice(items: list[Any] | tuple[Any, ...], part: slice) -> Any:
    """Slices a list or a tuple, bypassing a subclass's own indexing."""
    return container_type(items).__getitem__(items, part)


def attributes_of(thing: Any) -> list[Child]:
    """Returns the attributes that an object stores, in its `__dict__` or in slots. No property runs."""
    kind: type = type(thing)
    if kind is types.MethodType:
        return [(Attribute("__self__"), thing.__self__)]
    found: list[Child] = []
    own = getattr(thing, "__dict__", None)
    if isinstance(own, dict):
        # The copy is made in one step, so another thread cannot change the dict during the loop.
        for name, value in list(own.items()):
            found.append((Attribute(name), value))
    for name, slot in _slots(kind):
        try:
            found.append((name, slot.__get__(thing)))
        except AttributeError:
            continue  # Nothing has been assigned to this slot.
    return found


@functools.lru_cache(maxsize=4096)
def _container_base(kind: type) -> type | None:
    """Returns the built-in container type that this class derives from, or None."""
    for base in _CONTAINERS:
        if issubclass(kind, base):
            return base
    return None


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> list[tuple[Attribute, Any]]:
    """Returns the name and the descriptor of every slot that a class declares or inherits."""
    slots = []
    for base in kind.__mro__:
        # A partial is written in C, but keeps its function and its arguments in the same way.
        if "__slots__" not in vars(base) and base is not functools.partial:
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                slots.append((Attribute(name), member))
    return slots
