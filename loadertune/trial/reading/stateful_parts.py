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
    """Returns one index for each kind of such part. Parts of one class with the same attribute are a kind."""
    things = dict(attributes.walk(dataset))
    index_of_kind: dict[object, int] = {}
    for kind, path in itertools.chain(_generators_and_files(things), _datasets_and_transforms(things)):
        if len(set(index_of_kind.values())) == most:
            break
        if kind in index_of_kind:
            continue
        indices = _indices_reaching(dataset, path)
        if indices:
            index_of_kind[kind] = indices[0]
    return list(dict.fromkeys(index_of_kind.values()))


def _generators_and_files(things: dict[str, Any]) -> Iterator[tuple[object, str]]:
    """Yields the kind and the path of each."""
    for path, thing in things.items():
        if attributes.generator_kind(thing) or hasattr(type(thing), "fileno"):
            owner = things.get(path.rpartition(".")[0])
            yield (type(owner), _POSITION.sub("", path)), path


def _datasets_and_transforms(things: dict[str, Any]) -> Iterator[tuple[object, str]]:
    """Yields the kind and the path of each. Any of them may draw from a global generator."""
    for path, thing in things.items():
        is_only_a_container = isinstance(thing, ConcatDataset | Subset)
        if isinstance(thing, FunctionType):
            yield thing.__code__, path
        elif (isinstance(thing, Dataset) or callable(thing)) and not is_only_a_container:
            yield type(thing), path


def _indices_reaching(dataset: Any, path: str) -> Sequence[int] | None:
    """Returns the indices of the part that holds the object at `path`, or None if no single part holds it."""
    if isinstance(dataset, Subset) and path.startswith("dataset."):
        return _through_a_subset(dataset, path.removeprefix("dataset."))
    step = _INTO_A_PART.fullmatch(path)
    if isinstance(dataset, ConcatDataset) and step:
        return _through_a_part(dataset, int(step[1]), step[2])
    return None


def _through_a_subset(subset: Subset[Any], path: str) -> Sequence[int] | None:
    inner = _indices_reaching(subset.dataset, path)
    if inner is None:
        return None
    wanted = inner if isinstance(inner, range) else set(inner)
    return [place for place, index in enumerate(subset.indices) if int(index) in wanted]


def _through_a_part(whole: ConcatDataset[Any], number: int, path: str) -> Sequence[int]:
    starts = [0, *whole.cumulative_sizes]
    of_the_part = range(starts[number], starts[number + 1])
    inner = _indices_reaching(whole.datasets[number], path)
    if inner is None:
        return of_the_part
    if isinstance(inner, range):
        return of_the_part[inner.start : inner.stop]
    return [of_the_part[index] for index in inner]
