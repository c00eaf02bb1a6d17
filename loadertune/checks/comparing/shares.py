"""Whether the shares of a long, sharded stream overlap, though its epoch cannot be counted."""

import itertools
import math
from collections import Counter, defaultdict

from loadertune.checks.comparing.randomness import IMPROBABLE
from loadertune.checks.comparing.streams import agree, column, in_step
from loadertune.model.reading import ALONE, SECOND_OF_TWO, FakeWorker, Sample

Share = list[Sample]
Posed = dict[FakeWorker, Share]
_FEWEST_PAIRS = 6


def overlap(shares: list[Share], field: str) -> bool:
    """Values repeat across workers but never within one. Naturally equal samples would do both."""
    counts = [Counter(column(share, field)) for share in shares]
    within = sum(n * (n - 1) // 2 for count in counts for n in count.values())
    across = sum(n * (n - 1) // 2 for n in sum(counts, Counter()).values()) - within
    pairs_within = sum(len(share) * (len(share) - 1) // 2 for share in shares)
    pairs_across = sum(len(a) * len(b) for a, b in itertools.combinations(shares, 2))
    if not pairs_within or not pairs_across:
        return False
    by_chance = math.log(pairs_across / (pairs_within + pairs_across))
    return within == 0 and -across * by_chance > 0.6 * IMPROBABLE


def unique_fields(shares: list[Share], fields: list[str]) -> list[str]:
    """Those that could tell one sample from another."""
    return [f for f in fields if all(len(set(column(share, f))) == len(share) for share in shares)]


def have_own_orders(real: list[Share], posed: Posed, fields: list[str]) -> bool:
    """`real` has the beginnings of a loader's workers."""
    if _would_agree_on_one_seed(posed, fields):
        return True
    epochs = _small_shares(posed)
    unique = unique_fields([*real, *(share for epoch in epochs for share in epoch.values())], fields)
    steady = [field for field in unique if _is_steady(epochs, field)]

    def collides(field: str) -> bool:
        # A field that is the same in every worker, in the same order, is only a place in the share.
        by_row = len(real) > 1 and overlap(real[:2], field) and not agree(real[0], real[1], field)
        return by_row or any(
            _some_pairs_match(groups, field) for groups in ([real], [list(e.values()) for e in epochs])
        )

    # A field that no seed changes says which sample this is. Without one, any may, and the rest is noise.
    return all(map(collides, steady)) if steady else any(map(collides, unique))


def _small_shares(posed: Posed) -> list[dict[int, Share]]:
    """For each epoch's seed, what each of very many workers got: a row or a file."""
    epochs: dict[int, dict[int, Share]] = defaultdict(dict)
    for worker, share in posed.items():
        if share and worker.num_workers > 2 and not worker.has_first_seed:
            epochs[worker.epoch][worker.id] = share
    return list(epochs.values())


def _would_agree_on_one_seed(posed: Posed, fields: list[str]) -> bool:
    """On the first worker's seeds, the others take their rows from its order. On their own they do not."""
    alone = posed.get(ALONE, [])
    of_many = sorted(
        (worker for worker in posed if worker.has_first_seed and worker.num_workers > 2), key=lambda p: p.id
    )
    for workers, expected, most in (
        ([SECOND_OF_TWO.on_first_seed()], alone[1::2], None),
        (of_many, alone[1:], 1),
    ):
        borrowed = [sample for worker in workers for sample in posed.get(worker, [])[:most]]
        own = [sample for worker in workers for sample in posed.get(worker.on_own_seed(), [])[:most]]
        varied = [field for field in fields if len(set(column(expected[: len(own)], field))) > 1]
        follows = any(in_step(borrowed, expected, field) for field in varied)
        if follows and not any(agree(own, expected, field) for field in varied):
            return True
    return False


def _is_steady(epochs: list[dict[int, Share]], field: str) -> bool:
    """Most workers get the same values under another seed."""
    first, second = [*epochs, {}, {}][:2]
    twins = [
        (set(column(first[n], field)), set(column(share, field))) for n, share in second.items() if n in first
    ]
    return 2 * sum(bool(one & other) for one, other in twins) > len(twins)


def _some_pairs_match(epochs: list[list[Share]], field: str) -> bool:
    """Two workers took one file. Values that repeat by nature would be spread over all pairs."""
    values = [[set(column(share, field)) for share in shares] for shares in epochs]
    common = [len(one & other) for sets in values for one, other in itertools.combinations(sets, 2)]
    if len(common) < _FEWEST_PAIRS or all(common) or not any(common):
        return False
    usual, most = -math.log(common.count(0) / len(common)), max(common)  # as if they were Poisson's
    surprise = usual - most * math.log(usual) + math.lgamma(most + 1)
    return most > 4 * usual + 3 and surprise > IMPROBABLE + math.log(len(common))
