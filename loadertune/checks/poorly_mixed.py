"""Every batch of a stream comes from one worker, so it is only as well mixed as that worker's share.

The usual cause is a stream that is stored by class, of which each worker takes a range and shuffles only
that. Every sample still comes once, but a batch holds one class where it used to hold all.
"""

import math
import statistics
from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.streams import StreamComparison, column, fields_in, rows_of
from loadertune.protocol.reading import EpochRead
from loadertune.results import Ban, Finding, FindingKind, Section

Values = list[int | None]
_LEAST_KEPT = 0.78  # A batch must hold at least this fraction of the distinct values that it holds now.
_LEAST_LOSS = 0.75  # A loss of fewer distinct values than this does not count.
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 64  # At most this many samples of a batch are compared.
_MOST_LISTED_WORKERS = 256  # Worker counts are ruled out one by one up to this number.


class PoorlyMixed(Check):
    """Detects an IterableDataset whose batches hold far fewer classes with workers than without."""

    kind = FindingKind(
        code="poorly-mixed",
        section=Section.DATA,
        meaning=(
            "Each batch of an IterableDataset comes from one worker's share, and so holds far fewer classes"
            " than a batch does without workers."
        ),
        rules_out=(
            "that worker count and higher ones. If the classes come in a fixed cycle, only counts that share"
            " a factor with the cycle's length are ruled out"
        ),
        fix="Shuffle with the same seed in every worker, before splitting the samples between workers.",
        level="problem",
        may_be_allowed=True,
        is_about_data=True,
    )

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding for the first field that has far fewer distinct values in the workers' batches."""
        if comparison.reference is None or comparison.workers < 2:
            return
        expected = comparison.reference.passes[0]
        batch_size = comparison.workload.batch_size
        for field in fields_in(expected):
            # A library's own fields, such as webdataset's `__url__`, say where a sample is stored.
            if "['__" in field:
                continue
            size = min(batch_size or _rows_in_a_sample(expected, field), _LARGEST_BATCH)
            (in_process,) = _values_of(expected, field, by_rows=not batch_size, each_worker=False)
            by_worker = _values_of(comparison.first, field, by_rows=not batch_size, each_worker=True)
            finding = self._judge_field(field, in_process, by_worker, size, comparison)
            if finding is not None:
                yield finding
                return

    def _judge_field(
        self, field: str, in_process: Values, by_worker: list[Values], size: int, comparison: StreamComparison
    ) -> Finding | None:
        """Returns a finding if batches of `size` samples have far fewer distinct values with workers.

        `in_process` has the field's values without workers, and `by_worker` has each worker's values.
        """
        longest_share = max(map(len, by_worker), default=0)
        size = min(size, len(in_process), longest_share)
        if size < _SMALLEST_BATCH:
            return None
        before = _distinct_in_a_batch([in_process], size)
        after = _distinct_in_a_batch(by_worker, size)
        if not _is_much_less(after, before):
            return None

        period = _period_of(in_process)
        if period is not None:
            return self._judge_a_cycle(period, field, size, comparison)
        message = (
            f"With {comparison.workers} workers, a batch holds {after:.1f} distinct values of `{field}`, and"
            f" without workers {before:.1f}. Each batch comes from one worker's share. Shuffle before"
            " splitting, with a seed such as `info.seed - info.id` that is the same in every worker."
        )
        return self.problem(message, Ban(min_workers=comparison.workers))

    def _judge_a_cycle(
        self, period: int, field: str, size: int, comparison: StreamComparison
    ) -> Finding | None:
        """Returns a finding for a field whose values repeat every `period` rows, or None if that is harmless.

        Workers that take rows in turn each get only some of those values, if their number shares a factor
        with `period`. The finding rules out those worker counts.
        """
        own_workers = comparison.workload.baseline.num_workers
        bans = []
        for workers in range(2, _MOST_LISTED_WORKERS):
            distinct = period // math.gcd(period, workers)
            # The order is fixed, so the user's own count is overruled only if a batch has a single value.
            is_spared = workers == own_workers and distinct > 1
            if _is_much_less(min(distinct, size), min(period, size)) and not is_spared:
                bans.append(Ban(min_workers=workers, max_workers=workers))
        message = (
            f"The values of `{field}` repeat every {period} rows, so under a worker count that shares a"
            " factor with that, each batch would hold only some of them. Shuffle before splitting."
        )
        if not bans:
            return None
        return self.problem(message, *bans)


def _values_of(seen: EpochRead, field: str, by_rows: bool, each_worker: bool) -> list[Values]:
    """Returns this field's hashes in an epoch: one list for each worker if `each_worker`, or else one list.

    `by_rows` is for a stream that yields whole batches, and gives one hash for each row of a batch.
    """
    shares = [seen.samples]
    if each_worker:
        shares = [seen.of(worker) for worker in seen.workers]
    if by_rows:
        shares = [rows_of(share, field) for share in shares]
    return [column(share, field) for share in shares]


def _rows_in_a_sample(seen: EpochRead, field: str) -> int:
    """Returns the size of a batch, for a stream that makes its batches itself."""
    return len(seen.samples[0].rows.get(field, ()))


def _distinct_in_a_batch(shares: list[Values], size: int) -> float:
    """Returns the mean number of distinct values in a batch, if each list is cut into batches of `size`."""
    counts = []
    for values in shares:
        for start in range(0, len(values) - size + 1, size):
            batch = values[start : start + size]
            counts.append(len(set(batch)))
    return statistics.fmean(counts)


def _is_much_less(after: float, before: float) -> bool:
    """Returns True if a batch's number of distinct values has dropped by enough to matter."""
    return after < _LEAST_KEPT * before and before - after >= _LEAST_LOSS


def _period_of(values: Values) -> int | None:
    """Returns the length of the cycle, if distinct values come in one fixed order again and again."""
    period = len(set(values))
    is_repeated = len(values) >= 2 * period and values[period:] == values[:-period]
    return period if is_repeated else None
