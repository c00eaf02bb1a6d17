"""Tells whether the shares of a long, sharded stream overlap, though its epoch cannot be counted.

The usual fault is that each worker shuffles with a seed of its own, and then takes its share of that order.
Two signs show it from only the beginnings of the shares: two workers take the same file or rows, or the
workers' rows fit together only once they are all given one seed.
"""

import itertools
import math
from collections import Counter, defaultdict

from loadertune.checks.comparing.randomness import IMPROBABLE
from loadertune.checks.comparing.streams import agree, column, in_step
from loadertune.protocol.reading import ALONE, SECOND_OF_TWO, FakeWorker, Sample

Share = list[Sample]
Posed = dict[FakeWorker, Share]
_FEWEST_PAIRS = 6


def overlap(shares: list[Share], field: str) -> bool:
    """True if values repeat across workers but never within one. Naturally equal samples would do both."""
    counts = [Counter(column(share, field)) for share in shares]
    equal_within = sum(_equal_pairs(count) for count in counts)
    equal_across = _equal_pairs(sum(counts, Counter())) - equal_within
    pairs_within = sum(math.comb(len(share), 2) for share in shares)
    pairs_across = sum(len(one) * len(other) for one, other in itertools.combinations(shares, 2))
    if equal_within or not pairs_within or not pairs_across:
        return False
    # This is the chance that a naturally equal pair happens to lie across two workers.
    chance_across = pairs_across / (pairs_within + pairs_across)
    return -equal_across * math.log(chance_across) > 0.6 * IMPROBABLE


def _equal_pairs(count: Counter[int | None]) -> int:
    return sum(math.comb(times, 2) for times in count.values())


def unique_fields(shares: list[Share], fields: list[str]) -> list[str]:
    """Returns the fields that never repeat within a share, and so could tell one sample from another."""
    unique = []
    for field in fields:
        if all(len(set(column(share, field))) == len(share) for share in shares):
            unique.append(field)
    return unique


def have_own_orders(real: list[Share], posed: Posed, fields: list[str]) -> bool:
    """`real` has the beginnings of a loader's workers, and `posed` those of fake workers."""
    if _would_agree_on_one_seed(posed, fields):
        return True
    epochs = _small_shares(posed)
    shares_by_epoch = [list(epoch.values()) for epoch in epochs]
    unique = unique_fields([*real, *itertools.chain.from_iterable(shares_by_epoch)], fields)
    steady = [field for field in unique if _is_steady(epochs, field)]

    def collides(field: str) -> bool:
        # A field that is the same in every worker, in the same order, is only a place in the share.
        if len(real) > 1 and overlap(real[:2], field) and not agree(real[0], real[1], field):
            return True
        return _some_pairs_match([real], field) or _some_pairs_match(shares_by_epoch, field)

    # A field that no seed changes says which sample this is. Without one, any may, and the rest is noise.
    if steady:
        return all(collides(field) for field in steady)
    return any(collides(field) for field in unique)


def _small_shares(posed: Posed) -> list[dict[int, Share]]:
    """Returns, for each epoch's seed, the row or file that each of very many workers got."""
    epochs: dict[int, dict[int, Share]] = defaultdict(dict)
    for worker, share in posed.items():
        if share and worker.num_workers > 2 and not worker.has_first_seed:
            epochs[worker.epoch][worker.id] = share
    return list(epochs.values())


def _would_agree_on_one_seed(posed: Posed, fields: list[str]) -> bool:
    """True if workers take their rows from a lone worker's order when they have its seed, and only then."""
    alone = posed.get(ALONE, [])
    # The second of two workers should get every other row.
    with_its_seed = posed.get(SECOND_OF_TWO.on_first_seed(), [])
    with_own_seed = posed.get(SECOND_OF_TWO, [])
    if _follows_only_with_its_seed(alone[1::2], with_its_seed, with_own_seed, fields):
        return True

    # As one of very many, worker n should begin with row n.
    with_its_seed = []
    with_own_seed = []
    for worker in sorted(posed, key=lambda worker: worker.id):
        if worker.has_first_seed and worker.num_workers > 2:
            with_its_seed += posed[worker][:1]
            with_own_seed += posed.get(worker.on_own_seed(), [])[:1]
    return _follows_only_with_its_seed(alone[1:], with_its_seed, with_own_seed, fields)


def _follows_only_with_its_seed(
    expected: Share, with_its_seed: Share, with_own_seed: Share, fields: list[str]
) -> bool:
    comparable = expected[: len(with_own_seed)]
    varied = [field for field in fields if len(set(column(comparable, field))) > 1]
    follows = any(in_step(with_its_seed, expected, field) for field in varied)
    follows_anyway = any(agree(with_own_seed, expected, field) for field in varied)
    return follows and not follows_anyway


def _is_steady(epochs: list[dict[int, Share]], field: str) -> bool:
    """True if most workers get the same values under another epoch's seed."""
    if len(epochs) < 2:
        return False
    first, second, *_ = epochs
    in_both = first.keys() & second.keys()
    unchanged = 0
    for worker_id in in_both:
        if set(column(first[worker_id], field)) & set(column(second[worker_id], field)):
            unchanged += 1
    return 2 * unchanged > len(in_both)


def _some_pairs_match(epochs: list[list[Share]], field: str) -> bool:
    """True if two workers took one file. Values that repeat by nature would be spread over all pairs."""
    common_values = []
    for shares in epochs:
        values = [set(column(share, field)) for share in shares]
        common_values += [len(one & other) for one, other in itertools.combinations(values, 2)]
    pairs = len(common_values)
    if pairs < _FEWEST_PAIRS or all(common_values) or not any(common_values):
        return False
    # Natural repeats would follow a Poisson distribution, whose mean shows in the pairs that have none.
    mean = -math.log(common_values.count(0) / pairs)
    most = max(common_values)
    surprise = mean - most * math.log(mean) + math.lgamma(most + 1)
    return most > 4 * mean + 3 and surprise > IMPROBABLE + math.log(pairs)
