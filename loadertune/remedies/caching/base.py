"""The base class of the remedies that keep something in the store, and the option that allows them."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from loadertune.remedies.caching.printed_shared_file import CACHE_PLATFORMS
from loadertune.remedies.costs import FRESH_SECONDS_A_BYTE, BatchCost, Costs, Sharing
from loadertune.remedies.flags import Flag, Room
from loadertune.remedies.wrappers import ProbedWrapper, TraitsT
from loadertune.results import Estimate, Finding, FindingKind, Section, Settings, Workload
from loadertune.units import format_bytes, format_size_option

MEGABYTE = 1 << 20
_SUGGESTED_HEADROOM = 1.3  # Only a few samples were weighed, so a hint names a size this much larger.
_COLLATE_SECONDS_A_BYTE = 0.3e-9  # A cache cannot save the time to collate a batch.
_BYTES_FOR_DATA_CHECKS = 256 * MEGABYTE  # This holds all that a data check reads.

CACHED_SAMPLES = FindingKind(
    code="cached-samples",
    section=Section.NOTE,
    meaning="The answer caches samples. The message says what the cache holds, and how much data fits.",
)


class _CacheFlag(Flag):
    """`--cache SIZE` allows a cache of that size, and all that `--wrap` allows."""

    def is_given(self, workload: Workload) -> bool:
        return workload.cache_bytes > 0

    def objection(self, platform: str) -> str | None:
        """Returns a sentence that says that this platform has no cache, or None if it has one."""
        if platform in CACHE_PLATFORMS:
            return None
        return "No cache: it has been tested only on Linux, so here `--cache` allows only what `--wrap` does."

    def facts_if_given(self, room: Room) -> dict[str, Any]:
        return {"wraps": True, "cache_bytes": room.memory}

    def facts_within(self, workload: Workload, room: Room) -> dict[str, Any]:
        """Lowers the cache's size to what fits in memory, or on the disk if the user named a folder."""
        limit = room.memory
        if room.disk is not None:
            limit = room.disk
        return {"cache_bytes": min(workload.cache_bytes, limit)}

    def as_typed(self, workload: Workload, wanted_bytes: int) -> str:
        """Returns `--cache SIZE`, with a size that holds `wanted_bytes` if the workload allows that much."""
        size = min(suggested_size(wanted_bytes), workload.cache_bytes)
        size = max(size, MEGABYTE)
        return f"--cache {format_size_option(size)}"


CACHE: Flag = _CacheFlag()


def suggested_size(wanted_bytes: int) -> int:
    """Returns the size to suggest for `--cache`: these bytes with some headroom, in whole megabytes."""
    return MEGABYTE * math.ceil(_SUGGESTED_HEADROOM * wanted_bytes / MEGABYTE)


def megabytes_of(cache_bytes: int) -> int:
    return max(1, cache_bytes // MEGABYTE)


def store_call(cache_bytes: int, folder: str | None) -> str:
    """Returns the expression with which printed code opens the store."""
    arguments = f"megabytes={megabytes_of(cache_bytes)}"
    if folder is not None:
        arguments += f", folder={folder!a}"
    return f"open_store({arguments})"


def call_on_lines(function: str, arguments: list[str]) -> str:
    """Returns a call for the body of `wrap_dataset`, with one argument on each line."""
    lines = [f"{function}("]
    for argument in arguments:
        with_comma = f"{argument},"
        for line in with_comma.splitlines():
            lines.append(f"    {line}")
    lines.append(")")
    return "\n".join(lines)


class Cache(ProbedWrapper[TraitsT]):
    """A remedy that keeps data from the first epoch, so that later epochs load faster.

    A subclass says what it keeps for a sample, and what a sample then costs. An answer has at most one cache.
    """

    noun = "cache"
    flag = CACHE
    tested_platforms = CACHE_PLATFORMS
    kinds: tuple[FindingKind, ...] = (CACHED_SAMPLES,)

    def bytes_a_sample(self, workload: Workload) -> int:
        """Returns the room in the store that each sample of the dataset takes."""
        raise NotImplementedError

    def content(self, workload: Workload) -> str:
        """Returns the words that complete the user's note "The cache holds ..."."""
        raise NotImplementedError

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        """Returns a reason if the run would seldom read a sample twice, or else None."""
        if workload.epochs == 1:
            return "a run of one epoch reads no sample twice"
        # One more batch makes up for the samples that drop_last leaves out.
        samples_in_an_epoch = (workload.batches + 1) * workload.batch_samples * workload.ranks
        if samples_in_an_epoch < (workload.samples or 0):
            return "an epoch reads only a part of the dataset"
        return super().why_useless(settings, workload)

    def costs_given(
        self, costs: Costs, settings: Settings, workload: Workload, hit_seconds: float, key_seconds: float
    ) -> Costs:
        """Returns a batch's costs with the cache: dearer in the first epoch, and cheaper afterwards.

        `hit_seconds` is the time to get one sample from the cache. `key_seconds` is the time to compute a
        batch's cache key.
        """
        collate_seconds = workload.batch.bytes * _COLLATE_SECONDS_A_BYTE
        if settings.num_workers > 0:  # A worker collates into new pages of shared memory.
            collate_seconds += workload.batch.shared_bytes * FRESH_SECONDS_A_BYTE
        warm_seconds = key_seconds + hit_seconds * workload.batch_samples + collate_seconds
        warm = BatchCost(seconds=warm_seconds, cpu=warm_seconds)

        stored_bytes = self.bytes_a_sample(workload) * workload.batch_samples * self._fitting_share(workload)
        # A batch that misses computes its key twice, before it reads and after.
        overhead = 2 * key_seconds + stored_bytes * FRESH_SECONDS_A_BYTE
        cold = replace(costs.cold, seconds=costs.cold.seconds + overhead, cpu=costs.cold.cpu + overhead)
        return replace(costs, cold=cold, warm=warm)

    def wanted_bytes(self, workload: Workload) -> int:
        """Returns the size that the cache would need to hold the whole dataset."""
        samples = workload.samples or 0
        return max(1, self.bytes_a_sample(workload) * samples)

    def _fitting_share(self, workload: Workload) -> float:
        """Returns the fraction of the dataset that fits in a cache of the size that the user allowed."""
        size = megabytes_of(workload.cache_bytes) * MEGABYTE
        return min(1.0, size / self.wanted_bytes(workload))

    def warm_share(self, workload: Workload) -> float:
        """Returns the fraction of samples that the cache serves, on average over the later epochs."""
        fitting_share = self._fitting_share(workload)
        if workload.machines == 1 or workload.epochs == 1:
            return fitting_share
        # Each machine has a store of its own, and every shuffle deals it some samples that it has not seen.
        shares = []
        for epoch in range(1, workload.epochs):
            seen_share = 1 - (1 - 1 / workload.machines) ** epoch
            shares.append(min(fitting_share, seen_share))
        return statistics.fmean(shares)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Adds this rank's share of the cache's memory. A cache on a disk adds nothing."""
        if workload.cache_dir is not None:
            return sharing  # The system gives up a file's pages when memory runs short.
        size = min(self.wanted_bytes(workload), workload.cache_bytes)
        ranks_on_a_machine = max(1, workload.ranks // workload.machines)
        return replace(sharing, reserved_bytes=sharing.reserved_bytes + size // ranks_on_a_machine)

    def for_data_checks(self, workload: Workload) -> Workload:
        """Returns the workload with a small cache, which is enough for what the data checks read."""
        return workload.but(cache_bytes=_BYTES_FOR_DATA_CHECKS)

    def notes(self, workload: Workload) -> Iterator[Finding]:
        """Yields a note on what the cache holds, how much of the dataset fits, and how to fit the rest."""
        wanted = self.wanted_bytes(workload)
        share = self._fitting_share(workload)
        place = "in memory"
        if workload.cache_dir is not None:
            place = f"in {workload.cache_dir}"
        content = self.content(workload)
        message = f"The cache holds {content}: {share:.0%} of about {format_bytes(wanted)}, {place}."
        if share < 1:
            size = format_size_option(suggested_size(wanted))
            message += f" `--cache {size}` would hold it all"
            if workload.cache_dir is None:
                message += ", and `--cache-dir` can put that on a local disk"
            message += "."
        if workload.cache_dir is not None:
            message += " The figures hold while the system keeps that file in memory. The disk was not timed."
        yield CACHED_SAMPLES.finding(message)

    def advice(self, workload: Workload, answer: Estimate, is_used: bool) -> Iterable[Finding]:
        """Returns notes on what the user could cache by hand. `is_used` says if the answer has this cache."""
        return ()
