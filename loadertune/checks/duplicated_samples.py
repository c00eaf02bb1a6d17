"""Several workers each give the same samples of a stream."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.randomness import IMPROBABLE
from loadertune.checks.comparing.streams import Counts, StreamComparison, agree, column, fields_in, in_step
from loadertune.model.reading import Sample
from loadertune.results import Ban, Finding

SHARDING = """\
info = torch.utils.data.get_worker_info()  # in __iter__
first, stride = (info.id, info.num_workers) if info else (0, 1)
for item in items[first::stride]:  # shuffle alike in every worker"""


class DuplicatedSamples(Check):
    code = "duplicated-samples"

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        if comparison.workers < 2:
            return
        if comparison.is_counted:
            seen = comparison.counts and _in_a_whole_epoch(comparison, comparison.counts)
        else:
            seen = _in_the_beginning(comparison)
        if seen:
            cause = "`__iter__` does not give each worker a share of its own by `get_worker_info()`."
            if comparison.one_of_many and not comparison.one_of_many.samples:
                cause = "Each takes a share, but of an order of its own. Shuffle alike in every worker."
            yield self.problem(f"{seen} {cause}", SHARDING, Ban(min_workers=2))


def _in_a_whole_epoch(comparison: StreamComparison, counts: Counts) -> str | None:
    got, wanted = counts.got.total(), counts.wanted.total()
    repeats = comparison.stable and any(counts.got[sample] > times for sample, times in counts.wanted.items())
    if not repeats or counts.has_unknown_samples or (len(counts.wanted) < 2 and got <= wanted):
        return None
    if got == wanted or (not comparison.first.complete and got < wanted):
        return f"{comparison.workers} workers gave some samples more often than in-process loading does."
    return counts.sentence


def _in_the_beginning(comparison: StreamComparison) -> str | None:
    first, one_of_many = comparison.first, comparison.one_of_many
    fields = [field for field in fields_in(first) if field not in comparison.reading.opaque]
    one, other = first.of(0), first.of(1)
    unique = [field for field in fields if len(set(column(one, field))) == len(one)]
    if one_of_many and not one_of_many.samples:  # it shards, so one field may be just a place in the shard
        overlaps = unique and all(
            _overlap([one, other], field) and not agree(one, other, field) for field in unique
        )
        return f"{comparison.workers} workers gave many of the same samples." if overlaps else None
    noise = set(fields) - set(comparison.stable) if comparison.reference else set()
    telling = [field for field in fields if field not in noise] or fields
    if other and all(agree(one, other, f) for f in telling) and any(in_step(one, other, f) for f in telling):
        return f"{comparison.workers} workers each gave the same samples."
    # A field that the workers do not share makes their samples different ones, unless it is noise.
    shares = [*map(first.of, first.workers), *([one_of_many.samples] if one_of_many else [])]
    overlapping = [field for field in unique if _overlap(shares, field)]
    if overlapping and (noise.intersection(overlapping) or set(unique) - noise <= set(overlapping)):
        return f"{comparison.workers} workers gave many of the same samples."
    return None


def _overlap(shares: list[list[Sample]], field: str) -> bool:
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
