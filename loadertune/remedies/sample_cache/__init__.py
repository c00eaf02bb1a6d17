"""Keeps samples in shared memory from the first epoch on.

printed.py keeps whole samples. Where the dataset's `transform` is random, printed_reads.py keeps what is read
before it. probe.py finds out which of the two keeps the data, if either does.

A kept sample must never outlive a change to what it was made from. Three pieces see to that, and the store
and the files know nothing of datasets:

    printed_store.py   holds bytes in shared memory.
    printed_state.py   makes the key: a digest of the dataset's objects, its code and that code's globals.
    printed_files.py   notes the files that a call uses, and says later whether they are still the same.

The probe refuses a dataset if the key cannot cover it, or if it reads files that would not be noted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import BatchCost, Costs, Sharing
from loadertune.remedies.flags import Flag
from loadertune.remedies.guard import checked_names
from loadertune.remedies.wrappers import ProbedWrapper
from loadertune.results import Finding, FindingKind, Section, Settings, Workload
from loadertune.units import format_bytes, format_size_option

_MEGABYTE = 1 << 20
_HEADROOM = 1.25  # Only a few samples were weighed, so the cache is this much larger than they suggest.
_SUGGESTED_HEADROOM = 1.3  # The size that a hint names is larger again, so that it is not the limit.
_COLLATE_SECONDS_A_BYTE = 0.3e-9  # A cache cannot save the time to collate a batch.
_BYTES_FOR_DATA_CHECKS = 256 * _MEGABYTE  # This holds all that a data check reads, and is quick to set up.

CACHED_SAMPLES = FindingKind(
    code="cached-samples",
    section=Section.NOTE,
    meaning="what the answer's cache holds, and how much of it fits",
)


@dataclass(frozen=True)
class CacheTraits:
    against_cache: str = ""  # The reason that a cache would change the data, if it would.
    caches_reads: bool = False  # True if only what is read before a random `transform` may be kept.
    cached_bytes: int = 0  # The room that one sample takes in the cache.
    hit_seconds: float = 0.0  # The time to get one sample from the cache.
    key_seconds: float = 0.0  # The time that each batch takes to see that the dataset has not changed.
    worker_key_seconds: float = 0.0  # The same in a worker, whose long containers cannot change.


class SampleCache(ProbedWrapper[CacheTraits]):
    name = "sample-cache"
    does = "keeps samples in shared memory after their first read"
    noun = "cache"
    traits_class = CacheTraits
    kinds = (CACHED_SAMPLES,)

    def __init__(self) -> None:
        self.flag = _CacheFlag(self)

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if workload.epochs == 1:
            return "a run of one epoch reads no sample twice"
        # One more batch makes up for the samples that drop_last leaves out.
        samples_in_an_epoch = (workload.batches + 1) * workload.batch_samples
        if samples_in_an_epoch < (workload.samples or 0):
            return "an epoch reads only a part of the dataset"
        return super().why_useless(settings, workload)

    def objection(self, workload: Workload) -> str | None:
        return self.ruled_out(self.traits(workload).against_cache)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        traits = self.traits(workload)
        key_seconds = traits.worker_key_seconds if settings.num_workers else traits.key_seconds
        hit_seconds = traits.hit_seconds * workload.batch_samples
        collate_seconds = workload.batch.bytes * _COLLATE_SECONDS_A_BYTE
        seconds = key_seconds + hit_seconds + collate_seconds
        # A batch that misses makes its key twice, before it reads and after.
        cold = replace(
            costs.cold, seconds=costs.cold.seconds + 2 * key_seconds, cpu=costs.cold.cpu + 2 * key_seconds
        )
        return replace(costs, cold=cold, warm=BatchCost(seconds=seconds, cpu=seconds))

    def warm_share(self, workload: Workload) -> float:
        size = self._megabytes(workload) * _MEGABYTE
        return min(1.0, size / self.bytes_for_all_samples(workload))

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        size = self._megabytes(workload) * _MEGABYTE
        return replace(sharing, reserved_bytes=sharing.reserved_bytes + size)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        module = "printed_reads" if self.traits(workload).caches_reads else "printed"
        code = printed_code(__name__, module)
        if checked_names(workload):
            # The cache repeats the guard whenever the dataset changes, since a new part may be random.
            code = replace(code, wrapping=code.wrapping.removesuffix(")") + ", checked=checked)")
        return [code.with_arguments(megabytes=self._megabytes(workload))]

    def for_data_checks(self, workload: Workload) -> Workload:
        return workload.but(cache_bytes=_BYTES_FOR_DATA_CHECKS)

    def notes(self, workload: Workload) -> Iterator[Finding]:
        content = "whole samples"
        if self.traits(workload).caches_reads:
            content = "what is read before `transform`"
        total = format_bytes(self.bytes_for_all_samples(workload))
        message = (
            f"The cache holds {content}: {self.warm_share(workload):.0%} of about {total}, with"
            f" `megabytes={self._megabytes(workload)}`. After a change to the dataset or its files,"
            " samples are read again."
        )
        yield CACHED_SAMPLES.finding(message)

    def bytes_for_all_samples(self, workload: Workload) -> int:
        """Returns the room that the whole dataset would take in the cache, which is at least 1."""
        samples = workload.samples or 0
        return max(1, self.traits(workload).cached_bytes * samples)

    def _megabytes(self, workload: Workload) -> int:
        """Returns the size of the cache: enough for every sample, but no more than the user allows."""
        wanted = math.ceil(_HEADROOM * self.bytes_for_all_samples(workload) / _MEGABYTE)
        allowed = workload.cache_bytes // _MEGABYTE
        return max(1, min(wanted, allowed))


class _CacheFlag(Flag):
    """`--cache SIZE` allows a cache of that size, and all that `--wrap` allows."""

    def __init__(self, cache: SampleCache) -> None:
        self._cache = cache

    def is_given(self, workload: Workload) -> bool:
        return workload.cache_bytes > 0

    def facts_if_given(self, spare_bytes: int) -> dict[str, Any]:
        return {"wraps": True, "cache_bytes": spare_bytes}

    def facts_within(self, workload: Workload, spare_bytes: int) -> dict[str, Any]:
        return {"cache_bytes": min(workload.cache_bytes, spare_bytes)}

    def as_typed(self, workload: Workload) -> str:
        # The cache uses only whole megabytes of what it is allowed.
        megabytes = math.ceil(_SUGGESTED_HEADROOM * self._cache.bytes_for_all_samples(workload) / _MEGABYTE)
        size = min(megabytes * _MEGABYTE, workload.cache_bytes)
        return f"--cache {format_size_option(max(size, _MEGABYTE))}"
