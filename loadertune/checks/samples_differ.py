"""Workers give other values than in-process loading does."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, differing_fields, stable_fields
from loadertune.checks.comparing.streams import StreamComparison, agree, column, in_step
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.reading import Evidence
from loadertune.results import PICKLING, Ban, Finding, Settings, Workload
from loadertune.results.finding import NO_WORKERS
from loadertune.units import quoted


class SamplesDiffer(Check):
    kind = SAMPLES_DIFFER
    effect = "give wrong values"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        difference = comparison.difference
        if difference is None:
            return
        if difference.is_in_later_epoch and comparison.reading.sets_epoch:
            # `StaleEpoch` reports this case.
            return
        settings = comparison.reading.settings
        seen = difference.seen
        # If every worker is wrong in the same way, a single worker would be wrong too.
        all_are_wrong = all(differing_fields(seen.of(worker), difference.expected) for worker in seen.workers)
        are_wrong_alike = set(difference.fields) <= set(stable_fields(seen))
        needs_several = settings.num_workers > 1 and not (all_are_wrong and are_wrong_alike)
        yield self._differ(settings, difference.fields, needs_several, difference.is_in_later_epoch)

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        if comparison.reference is None:
            return
        settings = comparison.reading.settings
        counts = comparison.counts
        stable = comparison.stable
        ours = comparison.first.samples
        theirs = comparison.reference.passes[0].samples
        # Only a whole epoch can show that other blocks or batches were cut from the same rows.
        may_be_cut_otherwise = not comparison.first.complete and any(
            one.tallies or one.rows for one in ours[:1]
        )
        if may_be_cut_otherwise and comparison.workers > 1:
            return
        if counts and counts.has_unknown_samples and not (counts.is_too_many or counts.is_too_few):
            blamed = [field for field in stable if set(column(ours, field)) - set(column(theirs, field))]
            yield self._differ(settings, blamed or stable, needs_several=comparison.workers > 1)
        elif not comparison.is_counted and comparison.workers < 2:
            # Where one field shows that a lone worker keeps the in-process order, the others must match too.
            differing = [field for field in stable if not agree(ours, theirs, field)]
            if differing and any(in_step(ours, theirs, field) for field in stable):
                yield self._differ(settings, differing, needs_several=False)

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        fields = evidence.changed_by_worker_init
        if fields:
            message = f"Your `worker_init_fn` changes {quoted(fields)}, and it does not run without workers."
            yield self.problem(message, NO_WORKERS)

    def _differ(
        self, settings: Settings, fields: list[str], needs_several: bool, is_in_later_epoch: bool = False
    ) -> Finding:
        """`needs_several` is True if the difference may take more than one worker."""
        is_forked = settings.multiprocessing_context == "fork"
        ban = Ban(
            min_workers=2 if needs_several else 1,
            # Spawn and forkserver workers get the same dataset, so what holds for one holds for the other.
            contexts=("fork",) if is_forked else PICKLING,
            persistent=True if is_in_later_epoch else None,
        )
        seen = f"{quoted(fields)} differed from in-process loading"
        if needs_several:
            cause = "They may share a connection, or depend on `get_worker_info()`."
            message = f"With several workers, {seen}. {cause}"
        elif is_in_later_epoch:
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
