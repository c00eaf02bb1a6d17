"""Finds the indices that lead to those parts of a `ConcatDataset` that a reading must not miss.

A reading fetches a few dozen samples, which would seldom come from one small part among hundreds. Parts
that hold a generator or an open file come first, and then one part for each class of dataset or transform.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from loadertune.trial.inspecting import attributes

_INTO_A_PART = re.compile(r"datasets\[(\d+)\]\.?(.*)")
_POSITION = re.compile(r"\[\d+\]")


def indices_of_stateful_parts(dataset: Any, most: int) -> list[int]:
    """Returns up to `most` indices, each of which reaches another kind of part of a `ConcatDataset`.

    Two parts are of one kind if they have the same class and hold a generator or a file in the same
    attribute, or if they use the same class of dataset or transform.
    """
    things = dict(attributes.walk(dataset))
    index_of_kind: dict[object, int] = {}
    candidates = itertools.chain(_generators_and_files(things), _datasets_and_transforms(things))
    for kind, path in candidates:
        if len(set(index_of_kind.values())) == most:
            break
        if kind in index_of_kind:
            continue
        indices = _indices_reaching(dataset, path)
        if indices:
            index_of_kind[kind] = indices[0]
    return list(dict.fromkeys(index_of_kind.values()))  # This drops repeats, and keeps the order.


def _generators_and_files(things: dict[str, Any]) -> Iterator[tuple[object, str]]:
    """Yields a key for the kind of each random generator or open file among the objects, and its path.

    The key is the class of its owner, and its path without any positions such as `[3]`.
    """
    for path, thing in things.items():
        if attributes.generator_kind(thing) or hasattr(type(thing), "fileno"):
            owners_path, _, _ = path.rpartition(".")
            owner = things.get(owners_path)
            kind = (type(owner), _POSITION.sub("", path))
            yield kind, path


def _datasets_and_transforms(things: dict[str, Any]) -> Iterator[tuple[object, str]]:
    """Yields the class or the code of each dataset and transform among the objects, and its path.

    Each kind should be read once, since any of them may draw from a global generator.
    """
    for path, thing in things.items():
        is_only_a_container = isinstance(thing, ConcatDataset | Subset)
        if isinstance(thing, FunctionType):
            yield thing.__code__, path
        elif (isinstance(thing, Dataset) or callable(thing)) and not is_only_a_container:
            yield type(thing), path


def _indices_reaching(dataset: Any, path: str) -> Sequence[int] | None:
    """Returns the indices that a ConcatDataset serves from the part that holds the object at `path`.

    `path` is an attribute path such as `datasets[3].rng`. It returns None if no single part holds the object.
    """
    if isinstance(dataset, Subset) and path.startswith("dataset."):
        return _through_a_subset(dataset, path.removeprefix("dataset."))
    step = _INTO_A_PART.fullmatch(path)
    if isinstance(dataset, ConcatDataset) and step:
        part_number, path_in_part = step.groups()
        return _through_a_part(dataset, int(part_number), path_in_part)
    return None


def _through_a_subset(subset: Subset[Any], path: str) -> Sequence[int] | None:
    """Returns the indices of a subset that reach the object at `path` in its dataset, or None if unknown."""
    inner = _indices_reaching(subset.dataset, path)
    if inner is None:
        return None
    wanted = inner if isinstance(inner, range) else set(inner)
    return [place for place, index in enumerate(subset.indices) if int(index) in wanted]


def _through_a_part(whole: ConcatDataset[Any], number: int, path: str) -> Sequence[int]:
    """Returns the indices of a ConcatDataset that reach the object at `path` in its part of this number."""
    starts = [0, *whole.cumulative_sizes]
    of_the_part = range(starts[number], starts[number + 1])
    inner = _indices_reaching(whole.datasets[number], path)
    if inner is None:
        return of_the_part
    if isinstance(inner, range):
        return of_the_part[inner.start : inner.stop]
    return [of_the_part[index] for index in inner]
