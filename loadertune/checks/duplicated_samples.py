"""Several workers each give the same samples of a stream."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.randomness import copied_generators
from loadertune.checks.comparing.shares import have_own_orders, overlap, unique_fields
from loadertune.checks.comparing.streams import Counts, StreamComparison, agree, fields_in, in_step, rows_of
from loadertune.results import Ban, Finding

_ALIKE = "Shuffle alike in every worker, with a seed such as `info.seed - info.id`"
_NOT_SHARDED = (
    f"`__iter__` does not give each worker a share of its own. {_ALIKE} from `get_worker_info()`, then take"
    " every `info.num_workers`-th item from `info.id` on."
)
_OWN_ORDER = f"Each takes a share, but of an order of its own. {_ALIKE} from `get_worker_info()`."


class DuplicatedSamples(Check):
    code = "duplicated-samples"

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        if comparison.workers < 2:
            return
        many = f"{comparison.workers} workers give many of the same samples."
        if comparison.is_counted:
            seen = comparison.counts and _in_a_whole_epoch(comparison, comparison.counts)
        elif comparison.reading.endless:  # nothing is lost if workers draw from it independently
            seen = None if copied_generators(comparison.reading) else _in_step(comparison)
        elif comparison.is_sharded:
            shares = list(map(comparison.first.of, comparison.first.workers))
            seen = many if have_own_orders(shares, comparison.posed, _fields(comparison)) else None
        else:
            seen = _in_step(comparison) or (many if _beginnings_overlap(comparison) else None)
        if not seen and _rows_overlap(comparison):
            seen = f"{comparison.workers} workers give many of the same rows, in different batches."
        if seen:
            yield self.problem(f"{seen} {_OWN_ORDER if comparison.is_sharded else _NOT_SHARDED}", Ban(2))


def _fields(comparison: StreamComparison) -> list[str]:
    return [field for field in fields_in(comparison.first) if field not in comparison.reading.opaque]


def _noise(comparison: StreamComparison) -> set[str]:
    return set(_fields(comparison)) - set(comparison.stable) if comparison.reference else set()


def _in_a_whole_epoch(comparison: StreamComparison, counts: Counts) -> str | None:
    got, wanted = counts.got.total(), counts.wanted.total()
    repeats = comparison.stable and any(counts.got[sample] > times for sample, times in counts.wanted.items())
    if not repeats or counts.has_unknown_samples or (len(counts.wanted) < 2 and got <= wanted):
        return None
    if got == wanted or (not comparison.first.complete and got < wanted):
        return f"{comparison.workers} workers gave some samples more often than in-process loading does."
    return counts.sentence


def _in_step(comparison: StreamComparison) -> str | None:
    fields, noise = _fields(comparison), _noise(comparison)
    one, other = comparison.first.of(0), comparison.first.of(1)
    telling = [field for field in fields if field not in noise] or fields
    if other and all(agree(one, other, f) for f in telling) and any(in_step(one, other, f) for f in telling):
        return f"{comparison.workers} workers each gave the same samples."
    return None


def _beginnings_overlap(comparison: StreamComparison) -> bool:
    """A field that the workers do not share makes their samples different ones, unless it is noise."""
    first, one_of_many, noise = comparison.first, comparison.one_of_many, _noise(comparison)
    unique = unique_fields([first.of(0)], _fields(comparison))
    shares = [*map(first.of, first.workers), *([one_of_many.samples] if one_of_many else [])]
    overlapping = {field for field in unique if overlap(shares, field)}
    return bool(overlapping and (noise & overlapping or set(unique) - noise <= overlapping))


def _rows_overlap(comparison: StreamComparison) -> bool:
    """Of a stream that batches for itself. Neighbouring windows of one sequence overlap too, so this counts
    only where the stream shows no split.
    """
    counts, one_of_many = comparison.counts, comparison.one_of_many
    is_unsplit = counts.is_too_many if counts else one_of_many and len(one_of_many.samples) > 1
    if not is_unsplit or comparison.reading.endless:
        return False
    fields = comparison.first.samples[0].rows if comparison.first.samples else ()
    return any(overlap([rows_of(comparison.first.of(w), field) for w in (0, 1)], field) for field in fields)
