"""Workers give other values than in-process loading does."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, differing_fields, stable_fields
from loadertune.checks.comparing.streams import StreamComparison, agree, fields_with_new_values, in_step
from loadertune.findings.data import SAMPLES_DIFFER
from loadertune.protocol.reading import Evidence
from loadertune.results import PICKLING, Ban, Context, Finding, Settings, Workload
from loadertune.results.finding import NO_WORKERS
from loadertune.units import quoted


class SamplesDiffer(Check):
    """Detects samples whose values differ between workers and loading without workers."""

    kind = SAMPLES_DIFFER
    effect = "give wrong values"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        """Yields a finding if workers gave other values for an index than loading without workers does."""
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
        """Yields a finding if workers gave values that the stream does not give without workers."""
        if comparison.reference is None:
            return
        settings = comparison.reading.settings
        counts = comparison.counts
        stable = comparison.stable
        ours = comparison.first.samples
        theirs = comparison.reference.passes[0].samples
        # Only a whole epoch can show that other blocks or batches were cut from the same rows.
        may_be_cut_otherwise = False
        if ours and not comparison.first.complete:
            may_be_cut_otherwise = bool(ours[0].tallies or ours[0].rows)
        if may_be_cut_otherwise and comparison.workers > 1:
            return
        if counts and counts.has_unknown_samples and not (counts.is_too_many or counts.is_too_few):
            blamed = fields_with_new_values(comparison.first, comparison.reference.passes[0], stable)
            yield self._differ(settings, blamed or stable, needs_several=comparison.workers > 1)
        elif not comparison.is_counted and comparison.workers < 2:
            # Where one field shows that a lone worker keeps the in-process order, the others must match too.
            differing = [field for field in stable if not agree(ours, theirs, field)]
            if differing and any(in_step(ours, theirs, field) for field in stable):
                yield self._differ(settings, differing, needs_several=False)

    def judge_evidence(self, evidence: Evidence, workload: Workload) -> Iterator[Finding]:
        """Yields a finding that rules out `num_workers=0`, if the user's `worker_init_fn` changes samples."""
        fields = evidence.changed_by_worker_init
        if fields:
            message = f"Your `worker_init_fn` changes {quoted(fields)}, and it does not run without workers."
            yield self.problem(message, NO_WORKERS)

    def _differ(
        self, settings: Settings, fields: list[str], needs_several: bool, is_in_later_epoch: bool = False
    ) -> Finding:
        """Returns the finding for sample fields that differ with workers and without, with the likely cause.

        `needs_several` is True if the difference may occur only with more than one worker.
        """
        is_forked = settings.multiprocessing_context == "fork"
        min_workers = 2 if needs_several else 1
        # Spawn and forkserver workers get the same dataset, so what holds for one holds for the other.
        contexts: tuple[Context, ...] = ("fork",) if is_forked else PICKLING
        ban = Ban(min_workers=min_workers, contexts=contexts)
        if is_in_later_epoch:
            ban = replace(ban, persistent=True)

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
