"""Caches whole samples, or each sample as it is after the head of its transform.

The *head* of a transform is its first steps, as far as they are deterministic: Resize, say, but not the
RandomCrop that follows. The remaining steps run again in every epoch.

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
_HEAD_WIDTH = 60  # The printed `head=` argument is wrapped at this many characters.


@dataclass(frozen=True)
class CacheTraits:
    """What the probe found out about caching the dataset's samples."""

    against_cache: str = ""  # The reason that a cache would change the data, if it would.
    key_seconds: float = 0.0  # The time that each batch takes to see that the dataset has not changed.
    worker_key_seconds: float = 0.0  # That time in a worker, whose long containers cannot change.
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
    """A point in the making of a sample at which it may be cached."""

    head: tuple[str, ...] | None  # The transform's steps before this point, or None for a whole sample.
    bytes: int  # The room that one sample takes at this point.
    hit_seconds: float  # The time to get one sample from the cache, and to finish it.


class SampleCache(Cache[CacheTraits]):
    """Caches each sample as far as it is the same in every epoch, and reruns any random transforms."""

    name = "sample-cache"
    does = "keeps each sample, as far as it is the same in every epoch"
    traits_class = CacheTraits

    def objection(self, workload: Workload) -> str | None:
        """Returns a sentence on why a cache would change the data, if inspecting the dataset found one."""
        return self.ruled_out(self.traits(workload).against_cache)

    def place(self, workload: Workload) -> Place:
        """Returns after which step of their transform to cache samples, so that the whole run is quickest.

        Caching later, up to the whole sample, saves more work for each hit. But samples may be smaller after
        an earlier step, so that more of them fit in the allowed size.
        """
        traits = self.traits(workload)
        head = None
        if traits.caches_reads:
            head = traits.cached_head
        latest = Place(head, traits.cached_bytes, traits.hit_seconds)
        if not traits.smaller_bytes:
            return latest
        smaller = Place(traits.smaller_head, traits.smaller_bytes, traits.smaller_hit_seconds)

        def seconds_in_all_epochs(place: Place) -> float:
            """Returns the time that an average sample takes over the run, if it is cached at this point."""
            dataset_bytes = max(1, place.bytes * (workload.samples or 1))
            hit_rate = min(1.0, workload.cache_bytes / dataset_bytes)
            first_epoch = traits.miss_seconds + hit_rate * place.bytes * FRESH_SECONDS_A_BYTE
            later_epoch = hit_rate * place.hit_seconds + (1 - hit_rate) * traits.miss_seconds
            return first_epoch + (workload.epochs - 1) * later_epoch

        if seconds_in_all_epochs(latest) * _WORTH_MORE_ROOM < seconds_in_all_epochs(smaller):
            return latest
        return smaller

    def bytes_a_sample(self, workload: Workload) -> int:
        return self.place(workload).bytes

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Predicts a batch's costs from the measured times of a cache hit and of computing a cache key."""
        traits = self.traits(workload)
        key_seconds = traits.key_seconds
        if settings.num_workers > 0:
            key_seconds = traits.worker_key_seconds
        hit_seconds = self.place(workload).hit_seconds
        return self.costs_given(costs, settings, workload, hit_seconds, key_seconds)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the pasteable code that wraps the dataset in a cache.

        `Cached` keeps whole samples. `CachedHead` keeps each one as it is after the first, deterministic
        steps of its transform, and runs the other steps every time.
        """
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
            code = printed_code(__name__)
            call = call_on_lines("Cached", arguments)
        else:
            code = printed_code(__name__, "printed_heads")
            call = call_on_lines("CachedHead", arguments)
        return [code.wrapped_by(call)]

    def for_data_checks(self, workload: Workload) -> Workload:
        """Returns the workload for the data checks: a small cache, which keeps samples after the same step.

        The step is pinned because it depends on the cache's size. The checks could otherwise test another
        step than the one after which the user's code will cache.
        """
        place = self.place(workload)
        traits = {
            **(workload.traits or {}),
            "caches_reads": place.head is not None,
            "cached_head": place.head or (),
            "smaller_bytes": 0,
        }
        return super().for_data_checks(workload.but(traits=traits))

    def content(self, workload: Workload) -> str:
        """Returns the words that complete the user's note "The cache holds ..."."""
        head = self.place(workload).head
        attribute = self.traits(workload).cached_attribute
        if head is None:
            return "whole samples"
        if not head:
            return f"what is read before `{attribute}`"
        return f"each sample after {listed(head)}"
