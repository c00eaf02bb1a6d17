"""Keeps whole samples from the first epoch on, or each sample as it is after the fixed head of its transform.

printed.py keeps whole samples. printed_heads.py keeps heads, with two helpers: printed_lists.py splits the
transform lists of torchvision, albumentations and MONAI, and printed_pending.py runs the dataset's own
`__getitem__` with a stand-in for the transform. The probe finds the places at which a sample may be kept.

A kept sample must never outlive a change to what it was made from. Its key is a digest of the dataset's
objects, its code and that code's globals, and it is stored with the versions of the files that it read. The
probe refuses a dataset if the key cannot cover it, or if it reads files that would not be noted.
"""

import textwrap
from dataclasses import dataclass

from loadertune.remedies.caching.base import Cache, call_on_lines, store_call
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import FRESH_SECONDS_A_BYTE, Costs
from loadertune.remedies.guard import checked_names
from loadertune.results import Settings, Workload
from loadertune.units import listed

_WORTH_MORE_ROOM = 1.15  # The larger of two places must be this many times faster, or the smaller is taken.
_HEAD_WIDTH = 60


@dataclass(frozen=True)
class CacheTraits:
    against_cache: str = ""  # The reason that a cache would change the data, if it would.
    key_seconds: float = 0.0  # The time that each batch takes to see that the dataset has not changed.
    worker_key_seconds: float = 0.0  # The same in a worker, whose long containers cannot change.
    miss_seconds: float = 0.0  # The time to read one sample without the cache.
    cached_attribute: str = "transform"  # The dataset holds its transform under this name.

    # These describe the latest place at which a sample may be kept.
    caches_reads: bool = False  # True if a part of the transform is random, so whole samples may not be kept.
    cached_head: tuple[str, ...] = ()  # The classes of the transform's steps that come before that place.
    cached_bytes: int = 0  # The room that one sample takes in the cache.
    hit_seconds: float = 0.0  # The time to get one sample from the cache, and to finish it.

    # These describe an earlier place in the transform, if there is one at which a sample is much smaller.
    smaller_head: tuple[str, ...] = ()
    smaller_bytes: int = 0
    smaller_hit_seconds: float = 0.0


@dataclass(frozen=True)
class Place:
    """A point in the making of a sample at which it may be kept."""

    head: tuple[str, ...] | None  # This is None for a whole sample.
    bytes: int
    hit_seconds: float


class SampleCache(Cache[CacheTraits]):
    name = "sample-cache"
    does = "keeps each sample, as far as it is the same in every epoch"
    traits_class = CacheTraits

    def objection(self, workload: Workload) -> str | None:
        return self.ruled_out(self.traits(workload).against_cache)

    def place(self, workload: Workload) -> Place:
        """Returns the place that makes the run quickest in a store of the allowed size."""
        traits = self.traits(workload)
        head = traits.cached_head if traits.caches_reads else None
        latest = Place(head, traits.cached_bytes, traits.hit_seconds)
        if not traits.smaller_bytes:
            return latest
        smaller = Place(traits.smaller_head, traits.smaller_bytes, traits.smaller_hit_seconds)

        def seconds_in_all_epochs(place: Place) -> float:
            share = min(1.0, workload.cache_bytes / max(1, place.bytes * (workload.samples or 1)))
            first = traits.miss_seconds + share * place.bytes * FRESH_SECONDS_A_BYTE
            later = share * place.hit_seconds + (1 - share) * traits.miss_seconds
            return first + (workload.epochs - 1) * later

        if seconds_in_all_epochs(latest) * _WORTH_MORE_ROOM < seconds_in_all_epochs(smaller):
            return latest
        return smaller

    def bytes_a_sample(self, workload: Workload) -> int:
        return self.place(workload).bytes

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        traits = self.traits(workload)
        key_seconds = traits.worker_key_seconds if settings.num_workers else traits.key_seconds
        return self.costs_given(costs, settings, workload, self.place(workload).hit_seconds, key_seconds)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        head = self.place(workload).head
        arguments = ["dataset", store_call(workload.cache_bytes, workload.cache_dir)]
        if head is not None:
            # The names may come from a stranger's result file, so they are printed as literals.
            arguments.append(f"attribute={self.traits(workload).cached_attribute!a}")
            lines = textwrap.wrap(" ".join(head), _HEAD_WIDTH, break_long_words=False, drop_whitespace=False)
            if lines:
                arguments.append("head=" + "\n".join(map(ascii, lines)))
        if checked_names(workload):
            # The cache repeats the guard whenever the dataset changes, since a new part may be random.
            arguments.append("checked=checked")
        if head is None:
            return [printed_code(__name__).wrapped_by(call_on_lines("Cached", arguments))]
        return [printed_code(__name__, "printed_heads").wrapped_by(call_on_lines("CachedHead", arguments))]

    def for_data_checks(self, workload: Workload) -> Workload:
        """The checks use a smaller store, which must not make the cache choose another place."""
        place = self.place(workload)
        traits = {
            **(workload.traits or {}),
            "caches_reads": place.head is not None,
            "cached_head": place.head or (),
            "smaller_bytes": 0,
        }
        return super().for_data_checks(workload.but(traits=traits))

    def content(self, workload: Workload) -> str:
        head = self.place(workload).head
        attribute = self.traits(workload).cached_attribute
        if head is None:
            return "whole samples"
        if not head:
            return f"what is read before `{attribute}`"
        return f"each sample after {listed(head)}"
