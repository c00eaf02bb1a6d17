"""Separates or pools the readings of several ranks, and finds samples that ranks have in common."""

import itertools
from collections import Counter
from dataclasses import replace

from loadertune.checks.comparing import streams
from loadertune.checks.comparing.randomness import IMPROBABLE, surprise
from loadertune.protocol.reading import EpochRead, Evidence, Reading

_BEYOND_PADDING = 16  # A sampler may repeat up to this many samples to give all ranks the same count.
_EQUAL_BY_CHANCE = 3  # Two ranks with this few distinct samples may have the same ones by chance.
_MARGIN_OVER_REPEATS = 4  # Shared samples must outnumber the repeats within one rank by this factor.


def of_rank(reading: Reading, rank: int) -> Reading:
    """Returns the samples and measurements of one rank alone, from a reading that holds all ranks'."""
    own = reading
    if rank > 0 and reading.peers:
        own = reading.peers[rank - 1]
    return replace(own, process=reading.process, peers=[])


def pooled(reading: Reading) -> Reading:
    """Returns a reading in which all ranks' samples are joined, as if one rank had read them.

    A stream may deal its shards to ranks and workers together, so only the ranks' total must stay the same.
    """
    everyone = [reading, *reading.peers]
    passes_by_rank = [of_one_rank.passes for of_one_rank in everyone]
    joined = [_interleaved(of_one_epoch) for of_one_epoch in zip(*passes_by_rank, strict=True)]
    return replace(reading, passes=joined, peers=[])


def was_counted(reading: Reading, evidence: Evidence) -> bool:
    """Returns True if a stream's whole epoch, on all ranks together, was compared sample by sample."""
    if reading.peers:
        return streams.was_counted(pooled(reading), evidence.seen_as(pooled))
    return streams.was_counted(reading, evidence)


def _interleaved(passes: tuple[EpochRead, ...]) -> EpochRead:
    """Joins what each rank read in one epoch, taking a sample from each rank in turn for each worker id."""
    workers: set[int] = set()
    for seen in passes:
        workers.update(seen.workers)
    samples = []
    for worker in sorted(workers):
        shares = [seen.of(worker) for seen in passes]
        # All shares are cut to the length of the shortest unfinished one, so that the beginnings of two
        # epochs still line up.
        unfinished = [len(share) for share, seen in zip(shares, passes, strict=True) if not seen.complete]
        turns = itertools.islice(itertools.zip_longest(*shares), min(unfinished, default=None))
        for turn in turns:
            samples += [sample for sample in turn if sample is not None]
    return replace(passes[0], samples=samples, complete=all(seen.complete for seen in passes))


def overlapping_fields(reading: Reading, reference: Reading) -> list[str]:
    """Returns the fields in which rank 0's samples equal another rank's samples.

    The result is all the fields, or all the fields that are not random, or [] if the ranks do not overlap.
    `reference` was read without workers, and shows which fields are random.
    """
    own = reading.passes[0].samples if reading.passes else []
    all_fields = []
    if own:
        all_fields = [field for field in own[0].values if field not in reading.opaque]
    for fields in (all_fields, streams.stable_fields(reference)):
        ours = streams.identities(own, fields)
        for peer in reading.peers:
            theirs = streams.identities(peer.passes[0].samples, fields)
            if _share_many(ours, theirs):
                return fields
            if reading.settings.num_workers < 2 and _are_in_step(ours, theirs):
                return fields
    return []


def _share_many(ours: list[streams.Identity], theirs: list[streams.Identity]) -> bool:
    """Returns True if two ranks have more samples in common than chance or padding would explain.

    Samples that are naturally equal repeat within a rank too, so the overlap must exceed those repeats.
    """
    distinct = set(ours)
    shared = len(distinct & set(theirs))
    repeats = len(ours) - len(distinct)
    are_the_same = Counter(ours) == Counter(theirs) and shared > _EQUAL_BY_CHANCE + repeats
    return are_the_same or shared > _MARGIN_OVER_REPEATS * repeats + _BEYOND_PADDING


def _are_in_step(ours: list[streams.Identity], theirs: list[streams.Identity]) -> bool:
    """Returns True if two ranks begin with the same sequence of samples, too varied to be chance."""
    length = min(len(ours), len(theirs))
    return ours[:length] == theirs[:length] and surprise(ours[:length]) > IMPROBABLE


def workers_overlap(reading: Reading, reference: Reading) -> bool:
    """Returns True if ranks read the same samples with workers, but not without them."""
    return bool(overlapping_fields(reading, reference)) and not overlapping_fields(reference, reference)
