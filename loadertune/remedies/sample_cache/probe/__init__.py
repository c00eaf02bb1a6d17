"""Finds the places at which samples may be kept: whole, or after some steps of their transform.

A cache is right only if a key always gives the same sample, which randomness.py judges, and if it can see
every later change, which unseen_changes.py judges. heads.py finds how much of a transform is fixed. Last, the
probe reads through the printed wrapper. That confirms the verdict, and measures the size and time of a hit.
"""

import functools
import os
import sys
import textwrap
import timeit
from dataclasses import replace

from loadertune.remedies.caching.printed_state import LongDigest, StateHasher
from loadertune.remedies.caching.probe import ProbeStore
from loadertune.remedies.sample_cache import CacheTraits, Place
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_heads import CachedHead, with_transform
from loadertune.remedies.sample_cache.probe.heads import (
    Cut,
    FoundTransform,
    InertResult,
    find_transform,
    transforms_of,
)
from loadertune.remedies.sample_cache.probe.randomness import why_samples_vary
from loadertune.remedies.sample_cache.probe.unseen_changes import why_changes_would_be_missed
from loadertune.trial.inspecting.timed_reads import TimedReads, timed_reads
from loadertune.trial.inspecting.traits import Inspection
from loadertune.trial.inspecting.watched_reads import WatchedReads
from loadertune.trial.tracebacks import headline

_MUCH_SMALLER = 0.7  # An earlier place is worth a look if a sample has at most this share of its size there.
_LEAST_SIZE_RATIO = 100  # A sample that is this many times smaller at some place has not been loaded yet.
_NOT_LAST = "samples are random, and the transform is not their last step"


class _RuledOut(Exception):
    """Raised when samples may not be cached at some point. Its text is the reason, for the user."""


def probe(inspection: Inspection) -> CacheTraits:
    """Returns how much of making a sample may be cached and what a hit costs, or why nothing may be."""
    # Windows lacks the calls that a cache needs. On macOS, the self-check needs this probe to try a cache.
    if os.name != "posix":
        return CacheTraits(against_cache=f"the dataset was inspected on {sys.platform}, which has none")
    reason = inspection.why_samples_change or inspection.why_unsearched
    if reason:
        return CacheTraits(against_cache=reason)
    try:
        return _Probe(inspection).traits()
    except _RuledOut as error:
        return CacheTraits(against_cache=str(error))
    except Exception as error:
        return CacheTraits(against_cache=f"keeping a sample raised {textwrap.shorten(headline(error), 100)}")


class _Probe:
    """Tries the printed cache on a few samples of one dataset."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._dataset = inspection.watched.dataset
        self._keys = inspection.watched.keys

    def traits(self) -> CacheTraits:
        """Finds how much of making a sample may be cached, and measures the size and the time of a hit.

        That is the whole sample if nothing is random, and else the work before the transform's first random
        step. It raises _RuledOut if no cache is safe.
        """
        watched = self._inspection.watched
        reason = why_samples_vary(watched)
        found = find_transform(self._dataset, self._keys, ProbeStore())
        if reason is None:
            head = None
            cached = Cached(self._dataset, ProbeStore())
        elif found is None:
            if watched.draws and transforms_of(self._dataset):
                raise _RuledOut(_NOT_LAST)
            raise _RuledOut(reason)
        else:
            watched = self._watch_without_the_transform(found)
            last_cut = found.cuts[-1]
            head = last_cut.head
            cached = self._cached_at(found, last_cut)
        self._check_changes_are_seen(cached, watched)
        latest = self._measure(cached, head)

        traits = CacheTraits(
            key_seconds=_seconds_for_a_key(cached),
            worker_key_seconds=_seconds_for_a_key(cached, in_a_worker=True),
            miss_seconds=self._inspection.plain_reads.seconds,
            caches_reads=latest.head is not None,
            cached_head=latest.head or (),
            cached_bytes=latest.bytes,
            hit_seconds=latest.hit_seconds,
        )
        if found is None:
            return traits
        traits = replace(traits, cached_attribute=found.attribute)
        return self._with_a_smaller_place(traits, found)

    def _watch_without_the_transform(self, found: FoundTransform) -> WatchedReads:
        """Reads a copy of the dataset whose transform does nothing, and returns what those reads did.

        This shows whether all randomness is in the transform. It raises _RuledOut if the samples vary even
        so.
        """
        untransformed = with_transform(self._dataset, found.attribute, InertResult)
        try:
            watched = WatchedReads(untransformed, self._keys)
        except Exception:
            raise _RuledOut(_NOT_LAST) from None
        reason = why_samples_vary(watched, found.transform)
        if reason is not None:
            raise _RuledOut(reason)
        return watched

    def _with_a_smaller_place(self, traits: CacheTraits, found: FoundTransform) -> CacheTraits:
        """Returns `traits` with a second place to cache: an earlier step, if samples are much smaller there.

        More of them would then fit in the cache. That step of the transform needs no safety check of its own,
        since the work before it is a part of the work that was checked.
        """
        # A cut before a transform that loads the file would keep little more than its name.
        cuts = [cut for cut in found.cuts if cut.bytes * _LEAST_SIZE_RATIO > traits.cached_bytes]
        smallest = min(reversed(cuts), key=lambda cut: cut.bytes, default=None)
        if smallest is None:
            return traits
        if traits.caches_reads and smallest.head == traits.cached_head:
            return traits
        if smallest.bytes > _MUCH_SMALLER * traits.cached_bytes:
            return traits
        try:
            place = self._measure(self._cached_at(found, smallest), smallest.head)
        except _RuledOut:
            return traits
        return replace(
            traits,
            smaller_head=smallest.head,
            smaller_bytes=place.bytes,
            smaller_hit_seconds=place.hit_seconds,
        )

    def _cached_at(self, found: FoundTransform, cut: Cut) -> CachedHead:
        """Returns the dataset with an empty cache that keeps samples after the transform steps in `cut`."""
        return CachedHead(self._dataset, ProbeStore(), found.attribute, " ".join(cut.head))

    def _check_changes_are_seen(self, cached: Cached, watched: WatchedReads) -> None:
        """Raises _RuledOut if the cache could miss a change to the data, and so serve a stale sample."""
        reason = why_changes_would_be_missed(cached, watched, self._inspection.built.loader.collate_fn)
        if reason is not None:
            raise _RuledOut(reason)

    @functools.cached_property
    def _other_plain_reads(self) -> TimedReads:
        """The samples as the bare dataset gives them from a second seed, as in a later epoch."""
        return timed_reads(self._dataset, self._keys, seed=4)

    def _measure(self, cached: Cached, head: tuple[str, ...] | None) -> Place:
        """Reads three passes through the cache, and returns the size and the time of a hit.

        The first pass misses and the others hit. It raises _RuledOut unless each pass gives the samples that
        the bare dataset gives from the same seed. `head` names the transform steps whose result is cached,
        and is None for whole samples.
        """
        seconds = []
        for expected in (self._inspection.plain_reads, self._other_plain_reads, self._inspection.plain_reads):
            cached._keys.seconds = 0.0  # Otherwise it may find that the key is not worth its time.
            reads = timed_reads(cached, self._keys, expected.seed)
            if reads.samples != expected.samples:
                raise _RuledOut("a cached sample differed from the dataset's own")
            seconds.append(reads.seconds)

        header = cached._store.header()
        if header.entries == 0 or header.entries > len(self._keys):
            raise _RuledOut("reading changes the dataset or its files, so no sample stays valid")
        key_seconds_a_sample = _seconds_for_a_key(cached) / len(self._keys)
        hit_seconds = min(seconds[1:]) - key_seconds_a_sample
        return Place(head, bytes=header.used // header.entries, hit_seconds=max(hit_seconds, 0.0))


def _seconds_for_a_key(cached: Cached, in_a_worker: bool = False) -> float:
    """Returns the time that the cache takes, for each batch, to hash the dataset's state.

    The hash is part of each cache key, so that a changed dataset gets no stale sample. It is quicker in a
    worker, which checks long containers only once.
    """
    source = cached._source()
    long: dict[int, LongDigest] = cached._keys.long

    def make_key() -> None:
        for digest in long.values():
            digest.checked_in_worker = in_a_worker
        StateHasher(long).digest_of(source)

    return min(timeit.repeat(make_key, repeat=2, number=1))
