"""Finds the places at which samples may be kept: whole, or after some steps of their transform.

A cache is right only if a key always gives the same sample, which randomness.py judges, and if it can see
every later change, which unseen_changes.py judges. heads.py finds how much of a transform is fixed. Last, the
probe reads through the printed wrapper. That confirms the verdict, and measures the size and time of a hit.
"""

import functools
import sys
import textwrap
import timeit
from dataclasses import replace

from loadertune.remedies.caching.printed_shared_file import has_a_cache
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
_NOT_LAST = "samples are random, and the transform is not their last step"


class _RuledOut(Exception):
    """Its text is the reason that samples may not be kept at some place."""


def probe(inspection: Inspection) -> CacheTraits:
    if not has_a_cache(sys.platform):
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
    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._dataset = inspection.watched.dataset
        self._keys = inspection.watched.keys

    def traits(self) -> CacheTraits:
        watched = self._inspection.watched
        reason = why_samples_vary(watched)
        found = find_transform(self._dataset, self._keys, ProbeStore())
        if reason is None:
            cached = Cached(self._dataset, ProbeStore())
            self._check_changes_are_seen(cached, watched)
            latest = self._measure(cached, head=None)
        elif found is None:
            raise _RuledOut(_NOT_LAST if watched.draws and transforms_of(self._dataset) else reason)
        else:
            # The randomness may all be in the transform, so look again at a copy that has none.
            untransformed = with_transform(self._dataset, found.attribute, InertResult)
            try:
                watched = WatchedReads(untransformed, self._keys)
            except Exception:
                raise _RuledOut(_NOT_LAST) from None
            reason = why_samples_vary(watched, found.transform)
            if reason is not None:
                raise _RuledOut(reason)
            cached = self._cached_at(found, found.cuts[-1])
            self._check_changes_are_seen(cached, watched)
            latest = self._measure(cached, found.cuts[-1].head)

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
        return self._with_a_smaller_place(replace(traits, cached_attribute=found.attribute), found)

    def _with_a_smaller_place(self, traits: CacheTraits, found: FoundTransform) -> CacheTraits:
        """The work before an earlier place is a part of that before the latest, so it has been judged."""
        # A cut before a transform that loads the file would keep little more than its name.
        cuts = [cut for cut in found.cuts if cut.bytes * 100 > traits.cached_bytes]
        smallest = min(reversed(cuts), key=lambda cut: cut.bytes, default=None)
        if smallest is None or (traits.caches_reads and smallest.head == traits.cached_head):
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
        return CachedHead(self._dataset, ProbeStore(), found.attribute, " ".join(cut.head))

    def _check_changes_are_seen(self, cached: Cached, watched: WatchedReads) -> None:
        reason = why_changes_would_be_missed(cached, watched, self._inspection.built.loader.collate_fn)
        if reason is not None:
            raise _RuledOut(reason)

    @functools.cached_property
    def _other_plain_reads(self) -> TimedReads:
        return timed_reads(self._dataset, self._keys, seed=4)

    def _measure(self, cached: Cached, head: tuple[str, ...] | None) -> Place:
        """The first pass misses and the others hit. Each must give what the dataset does from that seed."""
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
        key_share = _seconds_for_a_key(cached) / len(self._keys)
        return Place(head, header.used // header.entries, max(min(seconds[1:]) - key_share, 0.0))


def _seconds_for_a_key(cached: Cached, in_a_worker: bool = False) -> float:
    source = cached._source()
    long: dict[int, LongDigest] = cached._keys.long

    def make_key() -> None:
        for digest in long.values():
            digest.checked_in_worker = in_a_worker
        StateHasher(long).digest_of(source)

    return min(timeit.repeat(make_key, repeat=2, number=1))
