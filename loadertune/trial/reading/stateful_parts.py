"""Finds the indices that lead to those parts of a `ConcatDataset` that hold a generator or an open file.

A reading fetches a few dozen samples, which would seldom come from one small part among hundreds.
"""

import re
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from loadertune.trial.inspecting import attributes

_INTO_A_PART = re.compile(r"datasets\[(\d+)\]\.(.*)")
_POSITION = re.compile(r"\[\d+\]")


def indices_of_stateful_parts(dataset: Any, most: int) -> list[int]:
    """Returns one index for each kind of such part. Parts of one class with the same attribute are a kind."""
    class_at: dict[str, type] = {}
    index_of_kind: dict[tuple[type | None, str], int] = {}
    for path, thing in attributes.walk(dataset):
        class_at[path] = type(thing)
        if not attributes.generator_kind(thing) and not hasattr(type(thing), "fileno"):
            continue
        owner_path = path.rpartition(".")[0]
        kind = (class_at.get(owner_path), _POSITION.sub("", path))
        if kind in index_of_kind:
            continue
        indices = _indices_reaching(dataset, path)
        if indices:
            index_of_kind[kind] = indices[0]
        if len(index_of_kind) == most:
            break
    return list(dict.fromkeys(index_of_kind.values()))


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
