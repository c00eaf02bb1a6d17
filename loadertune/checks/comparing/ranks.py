"""Takes the readings of several ranks apart, or together."""

import itertools
from collections import Counter
from dataclasses import replace

from loadertune.checks.comparing import streams
from loadertune.checks.comparing.randomness import IMPROBABLE, surprise
from loadertune.model.reading import EpochRead, Reading

_BEYOND_PADDING = 16  # samples; a sampler repeats a few to give all ranks the same count


def of_rank(reading: Reading, rank: int) -> Reading:
    own = reading.peers[rank - 1] if rank and reading.peers else reading
    return replace(own, process=reading.process, peers=[])


def pooled(reading: Reading) -> Reading:
    """A stream may deal its shards to ranks and workers together, so only their sum must stay the same."""
    everyone = [reading, *reading.peers]
    by_epoch = zip(*(of_rank.passes for of_rank in everyone), strict=True)
    return replace(reading, passes=[_interleaved(passes) for passes in by_epoch], peers=[])


def _interleaved(passes: tuple[EpochRead, ...]) -> EpochRead:
    """Cut to the shortest that did not end, so that the beginnings of two passes still line up."""
    samples = []
    for worker in sorted({worker for seen in passes for worker in seen.workers}):
        shares = [seen.of(worker) for seen in passes]
        cut = min((len(seen.of(worker)) for seen in passes if not seen.complete), default=None)
        samples += [s for row in itertools.islice(itertools.zip_longest(*shares), cut) for s in row if s]
    return replace(passes[0], samples=samples, complete=all(seen.complete for seen in passes))


def overlapping_fields(reading: Reading, reference: Reading) -> list[str]:
    """Those in which rank 0's samples are another rank's too: all of them, or all that are not random."""
    own = reading.passes[0].samples if reading.passes else []
    everything = [field for field in own[0].values if field not in reading.opaque] if own else []
    for fields, peer in itertools.product((everything, streams.stable_fields(reference)), reading.peers):
        ours, theirs = (streams.identities(samples, fields) for samples in (own, peer.passes[0].samples))
        # Samples that are naturally equal repeat within a rank too.
        distinct = set(ours)
        shared, repeats = len(distinct & set(theirs)), len(ours) - len(distinct)
        are_the_same = Counter(ours) == Counter(theirs) and shared > 3 + repeats
        if are_the_same or shared > 4 * repeats + _BEYOND_PADDING:
            return fields
        pairs = list(zip(ours, theirs, strict=False))
        in_step = reading.settings.num_workers < 2 and all(one == other for one, other in pairs)
        if in_step and surprise([hash(one) for one, _ in pairs]) > IMPROBABLE:
            return fields
    return []


def workers_overlap(reading: Reading, reference: Reading) -> bool:
    """Though the ranks do not without workers."""
    return bool(overlapping_fields(reading, reference)) and not overlapping_fields(reference, reference)
