"""Workers give other values than in-process loading does."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, differing_fields, stable_fields
from loadertune.checks.comparing.streams import StreamComparison, agree, column, in_step
from loadertune.model.reading import Evidence
from loadertune.model.units import quoted
from loadertune.results import PICKLING, Ban, Finding, Settings, Workload
from loadertune.results.finding import NO_WORKERS


class SamplesDiffer(Check):
    code = "samples-differ"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        difference, settings = comparison.difference, comparison.reading.settings
        if difference and not (difference.is_in_later_epoch and comparison.reading.sets_epoch):
            seen, fields = difference.seen, difference.fields
            all_wrong = all(differing_fields(seen.of(worker), difference.expected) for worker in seen.workers)
            is_alike = set(fields) <= set(stable_fields(seen))
            several = settings.num_workers > 1 and not (all_wrong and is_alike)
            yield self._differ(settings, fields, several, difference.is_in_later_epoch)

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        if comparison.reference is None:
            return
        settings, counts, stable = comparison.reading.settings, comparison.counts, comparison.stable
        ours, theirs = comparison.first.samples, comparison.reference.passes[0].samples
        if counts and counts.has_unknown_samples and not (counts.is_too_many or counts.is_too_few):
            blamed = [field for field in stable if set(column(ours, field)) - set(column(theirs, field))]
            yield self._differ(settings, blamed or stable, comparison.workers > 1)
        elif not comparison.is_counted and comparison.workers < 2:
            # Where one field shows that a lone worker keeps the in-process order, the others must match too.
            differing = [field for field in stable if not agree(ours, theirs, field)]
            if differing and any(in_step(ours, theirs, field) for field in stable):
                yield self._differ(settings, differing, several=False)

    def judge_references(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        if fields := evidence.changed_by_worker_init:
            message = f"Your `worker_init_fn` changes {quoted(fields)}, and it does not run without workers."
            yield self.problem(message, NO_WORKERS)

    def _differ(self, settings: Settings, fields: list[str], several: bool, later: bool = False) -> Finding:
        is_forked = settings.multiprocessing_context == "fork"  # spawn and forkserver see the same dataset
        ban = Ban(1 + several, contexts=("fork",) if is_forked else PICKLING, persistent=later or None)
        seen = f"{quoted(fields)} differed from in-process loading"
        if several:
            cause = "They may share a connection, or depend on `get_worker_info()`."
            message = f"With several workers, {seen}. {cause}"
        elif later:
            message = f"In persistent workers' second epoch, {seen}. They keep state from the first."
        elif is_forked:
            message = (
                f"In forked workers, {seen}. Look at `worker_init_fn` and at uses of `get_worker_info()`."
            )
        else:
            message = (
                f"Under spawn and forkserver, {seen}. Those workers import your modules afresh and unpickle"
                " the dataset, so a global set at run time is lost. Keep the value on the dataset."
            )
        return self.problem(message, ban)
