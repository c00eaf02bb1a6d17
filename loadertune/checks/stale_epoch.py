"""`set_epoch` never reaches persistent workers."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison, fields_in, stable_fields
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.model.reading import Reading
from loadertune.results import Ban, Finding


class StaleEpoch(Check):
    code = "stale-epoch"

    def judge_indexed(self, comparison: IndexedComparison) -> Iterator[Finding]:
        reading, reference, difference = comparison.reading, comparison.reference, comparison.difference
        if reference and reading.settings.persistent_workers and reading.sets_epoch:
            first = reference.passes[0]
            noise_may_hide_it = len(stable_fields(first)) < len(fields_in(first.samples))
            if difference.is_in_later_epoch if difference else noise_may_hide_it and _missed_it(reading):
                yield self._stale(reading)

    def judge_stream(self, comparison: StreamComparison) -> Iterator[Finding]:
        reading = comparison.reading
        could_be = comparison.persistent and reading.sets_epoch
        if could_be and (comparison.frozen or (comparison.varying and _missed_it(reading))):
            yield self._stale(reading)

    def _stale(self, reading: Reading) -> Finding:
        method = f"{reading.sets_epoch[0]}.set_epoch".lstrip(".")
        cause = f"`{method}` changes only the training process's copy"
        message = f"Persistent workers stay in the first epoch: {cause}."
        return self.problem(f"{message} A tensor in shared memory would reach them.", Ban(persistent=True))


def _missed_it(reading: Reading) -> bool:
    """An attribute changed in the main process between epochs, and the workers still hold the old value."""
    first, last = reading.passes[0], reading.passes[-1]
    changed = [path for path, value in last.main_state.items() if first.main_state.get(path, value) != value]
    return any(seen.get(path) == first.main_state[path] for path in changed for seen in last.states.values())
