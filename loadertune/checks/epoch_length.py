"""A stream's epoch grows or shrinks with the number of workers."""

import math
from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.streams import FEW_ROWS, StreamComparison, growing_epoch
from loadertune.findings.data import DROPPED_TAIL, EPOCH_LENGTH_CHANGES
from loadertune.results import Ban, Finding, Trial, Workload
from loadertune.units import counted

_MOST_DROPPED = 0.02  # The fraction of an epoch's batches that `drop_last` may lose.
_GROWN = 1.5  # An epoch has grown if it is this many times as long as it should be.


class EpochLength(Check):
    """Detects an IterableDataset whose epoch has another length with workers than without."""

    kind = EPOCH_LENGTH_CHANGES

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding if the workers gave more or fewer samples than loading without workers does."""
        workers = comparison.workers
        counts = comparison.counts
        if counts and counts.is_too_many:
            yield self._grows(counts.sentence, comparison.workload)
        elif counts and counts.is_too_few:
            cause = "`__iter__` does not split the stream exactly between that many workers."
            # If even two workers lose samples, any count may. Otherwise only this one is known to.
            max_workers = workers if workers > 2 else None
            ban = Ban(min_workers=workers, max_workers=max_workers)
            yield self.problem(f"{counts.sentence} {cause}", ban)
        elif workers > 1 and not comparison.is_counted:
            yield from self._judge_uncounted(comparison)

    def _judge_uncounted(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding for a stream that is too long to read whole, if its length is clearly wrong.

        The workers' total is compared with the samples read without workers, and with the stream's `len()`.
        Failing that, a process that pretends to be one of a million workers should get almost nothing.
        """
        length = comparison.workload.samples
        samples = len(comparison.first.samples)
        one_of_many = comparison.one_of_many
        in_process = 0
        if comparison.reference:
            in_process = len(comparison.reference.passes[0].samples)
        if comparison.first.complete and _GROWN * samples + FEW_ROWS < in_process:
            seen = f"{comparison.workers} workers gave {samples:,} samples, and in-process loading far more."
            yield self.problem(seen, Ban(min_workers=comparison.workers))
        elif length and comparison.first.complete and samples > _GROWN * length + FEW_ROWS:
            seen = f"{comparison.workers} workers gave {samples:,} samples, and its length is {length:,}."
            yield self._grows(seen, comparison.workload)
        elif one_of_many and len(one_of_many.samples) > FEW_ROWS and (length or one_of_many.complete):
            seen = f"Even as one of a million workers, it gave {len(one_of_many.samples):,} samples."
            yield self._grows(seen, comparison.workload)

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        """Yields a finding if a timed epoch of a stream had far more batches than were counted, or too few.

        Each worker makes its own batches, so each may add a short batch, or lose one to `drop_last`.
        """
        if not workload.stream or workload.batches_from != "counted":
            return
        for trial in trials:
            workers = trial.settings.num_workers
            # The count is rank 0's, while the trial's epochs may be another rank's.
            ranks_differ = len({rank.batches for rank in trial.paces}) > 1
            if workers < 2 or ranks_differ:
                continue
            first = trial.epochs[0]
            got = counted(first.batches, "batch")
            seen = f"{workers} workers gave {got}, where {workload.batches:,} were counted."
            is_short = first.complete and first.batches < math.floor(workload.batches * (1 - _MOST_DROPPED))
            if first.batches > _GROWN * workload.batches + workers:
                yield self._grows(seen, workload)
            elif is_short and workload.drop_last and trial.settings != workload.baseline:
                message = f"{seen} With `drop_last`, each worker drops its own last, short batch."
                yield DROPPED_TAIL.finding(message, bans=[Ban(min_workers=workers, max_workers=workers)])

    def _grows(self, seen: str, workload: Workload) -> Finding:
        """Returns the finding for an epoch that grows with the workers. `seen` states the evidence."""
        message = (
            f"{seen} Each worker gives a whole epoch's length. Share the rows out by `get_worker_info()`, and"
            " if `__iter__` stops at a length, divide that too."
        )
        return growing_epoch(message, workload)
