"""Finds the transform that a dataset ends with, and how many of its first steps are fixed.

A step is judged by what it does to real samples, and not by its name. It is fixed if it moves no generator
and does not change itself. If it runs code of the user's, that code must not name any randomness either.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loadertune.remedies.caching.printed_state import StateHasher
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.sample_cache.printed_heads import CachedHead, innermost
from loadertune.remedies.sample_cache.printed_lists import AnyTransform, split_transform
from loadertune.remedies.sample_cache.printed_pending import DEFERRED_METHODS
from loadertune.remedies.sample_cache.probe.randomness import why_code_varies
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState

_SAMPLES = 2  # Each step is tried on this many samples.


@dataclass(frozen=True)
class Cut:
    """A point between two steps of a transform, before which every step is deterministic."""

    head: tuple[str, ...]  # The classes of the steps before the cut.
    bytes: int  # The size of a sample at the cut.


@dataclass(frozen=True)
class FoundTransform:
    """A transform that the dataset holds under `attribute`, with the points at which it may be cut."""

    attribute: str
    transform: Any
    cuts: list[Cut]  # There is one before the first step, and one after each fixed step.


class InertResult:
    """Stands in for a transform's result, so that the code around the transform can be watched alone."""

    def __init__(self, *inputs: Any, **keywords: Any) -> None:
        self.inputs = len(inputs)

    def _itself(self, *arguments: Any, **keywords: Any) -> "InertResult":
        return self

    __getitem__ = __truediv__ = _itself

    def __iter__(self) -> Iterator["InertResult"]:
        """Lets the dataset unpack one result for each input, as in `image, mask = transform(image, mask)`."""
        return iter([self] * self.inputs)

    def __getattr__(self, name: str) -> Any:
        """Accepts only the tensor methods, such as `float`, that the cache can record and call later."""
        if name not in DEFERRED_METHODS:
            raise AttributeError(name)
        return self._itself


def find_transform(dataset: Any, keys: list[Any], store: Store) -> FoundTransform | None:
    """Returns the first of the dataset's transforms whose first steps could be cached, or None.

    That needs a `__getitem__` which returns the transform's result without looking at it, so that the
    remaining steps can run afterwards. It is tried on the first few of `keys`.
    """
    for attribute, transform in transforms_of(dataset):
        cached = CachedHead(dataset, store, attribute)
        inputs = []
        for key in keys[:_SAMPLES]:
            read = cached._read(key)
            if read is not None:
                packed_input, _ = read  # With an empty head, this is what the transform was given.
                inputs.append(packed_input)
        if inputs:
            split = split_transform(transform, [])
            return FoundTransform(attribute, transform, _cuts(split, inputs))
    return None


def transforms_of(dataset: Any) -> list[tuple[str, Any]]:
    """Returns the name and the value of each of the dataset's attributes that holds a transform.

    That is a Compose of torchvision, albumentations or MONAI, or any callable that is named `transform`.
    """
    candidates = []
    for name, value in getattr(innermost(dataset), "__dict__", {}).items():
        is_a_known_list = type(split_transform(value, [])) is not AnyTransform
        if is_a_known_list or (name == "transform" and callable(value)):
            candidates.append((name, value))
    return candidates


def _cuts(split: AnyTransform, payloads: list[Any]) -> list[Cut]:
    """Returns the points in a transform at which samples could be cached, with a sample's size at each.

    It runs the steps one by one on `payloads`, which are serialised inputs of the transform, until a step is
    not deterministic. There is a point before the first step, and one after each step that passed.
    """
    cuts = [Cut((), _mean_size(payloads))]
    for step in split.steps():
        one_step = copy.copy(split)
        one_step.head = [step]
        try:
            after = _run_if_fixed(one_step, payloads)
        except Exception:
            after = None
        if after is None:
            break
        payloads = after
        head = (*cuts[-1].head, type(step).__name__)
        cuts.append(Cut(head, _mean_size(payloads)))
    return cuts


def _run_if_fixed(one_step: AnyTransform, payloads: list[Any]) -> list[Any] | None:
    """Runs one step of a transform on these serialised samples, and returns its serialised results.

    It returns None if the step may be random, or if it changes itself as it runs, since its results could
    then not be cached.
    """
    step = one_step.head[0]
    code = SampleState((), step)
    if code.users_functions and why_code_varies(code, []):
        return None
    # MONAI marks its random steps, some of which draw from a generator that their class holds.
    if any(base.__name__ == "RandomizableTrait" for base in type(step).__mro__):
        return None

    results = []
    digests = set()
    with seeds.seeded(0), attributes.generators_rewound(step):
        before = seeds.fingerprint(), one_step.generator_states()
        for payload in payloads:
            arguments, keywords = unpack(payload)
            result = one_step.run_head(arguments, keywords)
            results.append(pack(result))
            digests.add(StateHasher({}).digest_of(one_step.state()))
        has_drawn = before != (seeds.fingerprint(), one_step.generator_states())
    if has_drawn or len(digests) > 1:
        return None
    return results


def _mean_size(payloads: list[Any]) -> int:
    return sum(map(len, payloads)) // len(payloads)
