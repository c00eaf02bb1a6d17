"""Whether indexing the dataset with a list gives the very batch that collating its samples does."""

import random
import time
from typing import Any

import torch
from torch.utils.data import default_collate

from loadertune.execution.trial_process import fields
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.model.messages import Heartbeat, Inspect, SendHeartbeat
from loadertune.remedies.batched_indexing.printed import IndexedInBatches


def seconds_if_same(built: BuiltLoader, request: Inspect, heartbeat: SendHeartbeat) -> float:
    """For one batch. 0 if any differs, or if there is no time to compare the whole dataset."""
    loader, size, length = built.loader, built.workload.batch_samples, built.workload.samples or 0
    if loader.batch_sampler is None or loader.collate_fn is not default_collate:
        return 0.0
    first = list(next(built.indices.starting_at(0)))
    order = random.sample(range(length), length if request.is_thorough else min(length, 2 * size))
    batches = [first, first[:1], *(order[start : start + size] for start in range(0, len(order), size))]
    wrapped, began, quickest = IndexedInBatches(loader.dataset), time.perf_counter(), float("inf")
    for done, keys in enumerate(batches):
        try:
            asked = time.perf_counter()
            got = default_collate(wrapped.__getitems__(keys))
            quickest = min(quickest, time.perf_counter() - asked) if len(keys) == len(first) else quickest
            if not _same(got, default_collate([loader.dataset[key] for key in keys])):
                return 0.0
        except Exception:
            return 0.0
        if done % 64 == 63:
            heartbeat(Heartbeat())
            if (time.perf_counter() - began) * len(batches) / done > request.whole_seconds:
                return 0.0
    return quickest


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        is_laid_out_alike = one.dtype == other.dtype and one.is_contiguous() == other.is_contiguous()
        return is_laid_out_alike and (
            one.equal(other) or fields.hash_of(one) == fields.hash_of(other)
        )  # NaNs
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_same, one.values(), other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return fields.hash_of(one) == fields.hash_of(other) != fields.OPAQUE
