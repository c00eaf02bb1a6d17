"""Finds out whether indexing the dataset with a list gives the very batch that collating its samples does.

Code such as `row - row.mean()` accepts a list without an error and returns other values, perhaps only for
one odd row. So a thorough inspection compares the two ways on the whole dataset, with the printed code.
"""

import math
import random
import time
from typing import Any

import torch
from torch.utils.data import default_collate

from loadertune.analysis.objects import children
from loadertune.protocol.messages import Heartbeat
from loadertune.remedies.batched_indexing import BatchTraits
from loadertune.remedies.batched_indexing.printed import WholeBatch, teach_default_collate, unpack_batch
from loadertune.trial.inspecting.traits import Inspection
from loadertune.trial.reading import fields

_BATCHES_BETWEEN_HEARTBEATS = 64


def probe(inspection: Inspection) -> BatchTraits:
    """Returns the time that `dataset[indices]` takes for a batch, or 0 if that is not shown to be safe."""
    loader = inspection.built.loader
    if inspection.why_samples_change or inspection.why_unsearched or inspection.watched.draws:
        return BatchTraits()
    if loader.batch_sampler is None or loader.collate_fn is not default_collate:
        return BatchTraits()
    if not teach_default_collate():
        return BatchTraits()
    return BatchTraits(batch_seconds=_seconds_if_all_are_equal(inspection))


def _seconds_if_all_are_equal(inspection: Inspection) -> float:
    """Compares `dataset[keys]` with the usual batch for many batches, and returns its quickest time.

    It returns 0 if a batch differs, or if there is no time to compare them all.
    """
    dataset = inspection.built.loader.dataset
    batches = _batches_to_compare(inspection)
    full_size = len(batches[0])
    quickest = math.inf
    began = time.perf_counter()
    for done, keys in enumerate(batches, start=1):
        try:
            asked = time.perf_counter()
            at_once = unpack_batch([WholeBatch(dataset[list(keys)])])
            seconds = time.perf_counter() - asked
            one_by_one = default_collate([dataset[key] for key in keys])
            if not _is_same(at_once, one_by_one):
                return 0.0
        except Exception:
            return 0.0  # Most datasets cannot be indexed with a list.
        if len(keys) == full_size:
            quickest = min(quickest, seconds)

        if done % _BATCHES_BETWEEN_HEARTBEATS == 0:
            inspection.heartbeat(Heartbeat())
            seconds_for_all = (time.perf_counter() - began) * len(batches) / done
            if seconds_for_all > inspection.request.whole_seconds:
                return 0.0
    return quickest


def _batches_to_compare(inspection: Inspection) -> list[list[Any]]:
    """Returns the indices of the loader's own first batch, of a batch of one, and of random batches.

    In a thorough inspection, the random batches cover the whole dataset. Otherwise there are at most two.
    """
    built = inspection.built
    batch_size = built.workload.batch_samples
    length = built.workload.samples or 0
    count = length
    if not inspection.request.is_thorough:
        count = min(length, 2 * batch_size)

    first = list(next(built.indices.starting_at(0)))
    batches = [first, first[:1]]
    shuffled = random.sample(range(length), count)
    for start in range(0, count, batch_size):
        batches.append(shuffled[start : start + batch_size])
    return batches


def _is_same(one: Any, other: Any) -> bool:
    """Returns True if two batches have the same classes, structure, dtypes and values."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        if one.dtype != other.dtype or one.is_contiguous() != other.is_contiguous():
            return False
        # A tensor that holds NaN is not equal to itself, but has the same hash.
        return one.equal(other) or fields.hash_of(one) == fields.hash_of(other)
    if isinstance(one, dict | list | tuple):
        return _have_the_same_children(one, other)
    digest = fields.hash_of(one)
    return digest != fields.OPAQUE and digest == fields.hash_of(other)


def _have_the_same_children(one: Any, other: Any) -> bool:
    """Returns True if two dicts, lists or tuples have the same keys and values, in the same order."""
    if len(one) != len(other):
        return False
    for (key, value), (other_key, other_value) in zip(children(one), children(other), strict=True):
        if key != other_key or not _is_same(value, other_value):
            return False
    return True
