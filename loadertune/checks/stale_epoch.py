"""`set_epoch` never reaches persistent workers."""

from collections.abc import Iterator

from loadertune.analysis.objects import paths_above
from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, fields_in, stable_fields
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import Ban, Finding, FindingKind, Section, Settings, Workload


class StaleEpoch(Check):
    """Detects a dataset whose `set_epoch` has no effect on persistent workers."""

    kind = FindingKind(
        code="stale-epoch",
        section=Section.DATA,
        meaning=(
            "`set_epoch` changes only the training process's copy of the dataset, so persistent workers stay"
            " in the first epoch."
        ),
        rules_out="persistent workers",
        fix="Keep the epoch in a tensor in shared memory.",
        level="problem",
        may_be_allowed=True,
        is_about_data=True,
    )

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        """Yields a finding if persistent workers of a map-style dataset miss the effect of `set_epoch`."""
        reading = comparison.reading
        if comparison.reference is None or not reading.settings.persistent_workers or not reading.sets_epoch:
            return
        if comparison.difference is not None:
            is_stale = comparison.difference.is_in_later_epoch
        else:
            # Random fields cannot be compared, so the epoch's effect may be hidden in one.
            expected = comparison.reference.passes[0]
            has_random_fields = len(stable_fields(expected)) < len(fields_in(expected.samples))
            is_stale = has_random_fields and bool(_changes_missed_by_workers(reading))
        part = _stale_part(reading)
        if is_stale or part:
            yield self._stale(part or reading.sets_epoch[0])
        else:
            yield from self._judge_unseen(reading, comparison.workload)

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        """Yields a finding if persistent workers of a stream miss the effect of `set_epoch`."""
        reading = comparison.reading
        if not comparison.persistent or not reading.sets_epoch:
            return
        is_stale = bool(comparison.frozen)
        if not is_stale and comparison.varying:
            # Random fields cannot be compared, so the epoch's effect may be hidden in one.
            is_stale = bool(_changes_missed_by_workers(reading))
        was_read_whole = all(epoch.complete for epoch in reading.passes)
        part = None
        if not was_read_whole:
            part = _stale_part(reading)
        if is_stale or part:
            yield self._stale(part or reading.sets_epoch[0])
        else:
            yield from self._judge_unseen(reading, comparison.workload)

    def doubt(self, settings: Settings, evidence: Evidence, workload: Workload) -> str | None:
        """Returns a clause if `set_epoch` changes something that persistent workers read, or else None."""
        reading = evidence.reading_of(settings, workload)
        if reading is None or not reading.set_by_set_epoch:
            return None
        return f"{_unseen_change(reading)}, though no sample showed it. Keep that in a shared tensor"

    def _judge_unseen(self, reading: Reading, workload: Workload) -> Iterator[Finding]:
        """Yields a finding if `set_epoch` changes an attribute that loading reads, though no sample differed.

        The change may matter to rare samples only. That is too little evidence to overrule a user who has
        persistent workers already.
        """
        if reading.set_by_set_epoch and not workload.baseline.persistent_workers:
            message = f"In later epochs, {_unseen_change(reading)}. A shared tensor would reach them."
            yield self.problem(message, Ban(persistent=True))

    def _stale(self, owner: str) -> Finding:
        """Returns the finding that persistent workers miss a `set_epoch`. `owner` is its object's path."""
        method = f"{owner}.set_epoch".lstrip(".")
        message = (
            f"Persistent workers stay in the first epoch: `{method}` changes only the training process's"
            " copy. A tensor in shared memory would reach them."
        )
        return self.problem(message, Ban(persistent=True))


def _unseen_change(reading: Reading) -> str:
    """Returns a clause that names the attribute which `set_epoch` changes and persistent workers miss."""
    path = max(reading.set_by_set_epoch, key=len)  # The others are the containers around it.
    return f"persistent workers miss what `set_epoch` does to `{path}`, which the sample code reads"


def _changes_missed_by_workers(reading: Reading) -> list[str]:
    """Returns the attributes that changed in the main process between epochs, but not in a worker."""
    first = reading.passes[0]
    last = reading.passes[-1]
    missed = []
    for path, old_value in first.main_state.items():
        has_changed = last.main_state.get(path, old_value) != old_value
        if has_changed and any(state.get(path) == old_value for state in last.states.values()):
            missed.append(path)
    return missed


def _stale_part(reading: Reading) -> str | None:
    """Returns the path of a sub-dataset, as in a ConcatDataset, whose `set_epoch` workers miss, or None.

    The few samples that were read may all come from other parts, so that they show no difference.
    """
    parts = {owner for owner in reading.sets_epoch if "[" in owner}
    for path in _changes_missed_by_workers(reading):
        for owner in paths_above(path):
            if owner in parts:
                return owner
    return None
