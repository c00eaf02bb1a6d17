"""A stream's epoch grows or shrinks with the number of workers."""

import math
from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.streams import FEW_ROWS, StreamComparison
from loadertune.checks.duplicated_samples import DuplicatedSamples
from loadertune.model.units import counted
from loadertune.results import Ban, Finding, Trial, Workload

_MOST_DROPPED = 0.02


class EpochLength(Check):
    code = "epoch-length-changes"
    symptom_of = DuplicatedSamples.code

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        workers, workload, counts = comparison.workers, comparison.workload, comparison.counts
        first, one_of_many, length = comparison.first, comparison.one_of_many, workload.samples
        if counts and counts.is_too_many:
            yield self._grows(counts.sentence, workload)
        elif counts and counts.is_too_few:
            cause = "`__iter__` does not split the stream exactly between that many workers."
            ban = Ban(workers, workers if workers > 2 else None)
            yield self.problem(f"{counts.sentence} {cause}", ban)
        elif comparison.is_counted or workers < 2:
            return
        elif length and first.complete and len(first.samples) > 1.5 * length + FEW_ROWS:
            seen = f"{workers} workers gave {len(first.samples):,} samples, and its length is {length:,}."
            yield self._grows(seen, workload)
        elif one_of_many and len(one_of_many.samples) > FEW_ROWS and (length or one_of_many.complete):
            seen = f"Even as one of a million workers, it gave {len(one_of_many.samples):,} samples."
            yield self._grows(seen, workload)

    def judge_trials(self, trials: list[Trial], workload: Workload, known: set[str]) -> Iterator[Finding]:
        """Each worker batches for itself, so it may add a short batch, or lose one to drop_last."""
        for trial in trials if workload.stream and workload.batches_from == "counted" else ():
            workers, first = trial.settings.num_workers, trial.epochs[0]
            if workers < 2 or len({rank.batches for rank in trial.paces}) > 1:
                continue  # the count is rank 0's, and these timings may be another's
            got = counted(first.batches, "batch")
            seen = f"{workers} workers gave {got}, where {workload.batches:,} were counted."
            is_short = first.complete and first.batches < math.floor(workload.batches * (1 - _MOST_DROPPED))
            if first.batches > 1.5 * workload.batches + workers:
                yield self._grows(seen, workload)
            elif is_short and workload.drop_last and trial.settings != workload.baseline:
                message = f"{seen} With `drop_last`, each worker drops its own last, short batch."
                yield Finding("dropped-tail", message, bans=(Ban(workers, workers),))

    def _grows(self, seen: str, workload: Workload) -> Finding:
        message = (
            f"{seen} Each worker gives a whole epoch's length. Share the rows out by `get_worker_info()`, and"
            " if `__iter__` stops at a length, divide that too."
        )
        sized_for = workload.baseline.num_workers
        if sized_for < 2:
            return self.problem(message, Ban(min_workers=2))
        message += f" Your epoch is sized for {sized_for} workers, so that count stays."
        return self.problem(message, Ban(min_workers=0, unless_workers=sized_for))
