"""The readings of a map-style dataset, whose samples can be compared index by index."""

from dataclasses import replace

from loadertune.checks.comparing import indexed
from loadertune.protocol.messages import Read
from loadertune.protocol.reading import Reading
from loadertune.results import Settings
from loadertune.supervisor.data_checks.base import DataChecks


class MapStyleChecks(DataChecks):
    """Takes the readings that check a map-style dataset."""

    def _read_candidate(self, settings: Settings) -> None:
        """Reads, hashes and checks samples with these settings, but with at most two workers."""
        # An index gives the same sample however many workers there are, so two stand for many.
        checked = settings.but(num_workers=min(settings.num_workers, 2))
        request = self._request(checked, self._epochs(self._first_good_reading()))
        self._read(request, f"to verify {settings}")

    def _reference_request(self, known: Reading | None) -> Read:
        """Returns the request for a read without workers, to compare with `known`, a read with workers.

        One epoch is enough, unless the dataset has a `set_epoch`.
        """
        epochs: tuple[int, ...] = (0,)
        if known and known.sets_epoch:
            epochs = self._epochs(known)
        return replace(self._request(Settings(), epochs), is_reference=True)

    def _epochs(self, known: Reading | None) -> tuple[int, ...]:
        """Returns the epochs to read: the first two, and the last one too if the dataset has a `set_epoch`.

        A curriculum may change the data only late in training.
        """
        last = self._workload.epochs - 1
        if known and known.sets_epoch and last > 1:
            return (0, 1, last)
        return (0, 1)

    def _needs_a_worker_as_reference(self, reference: Reading, known: Reading) -> bool:
        """Returns True if samples must be compared with a single worker's, and not with `reference`.

        That is so if `reference`, the read without workers, failed, or lacks what the user's `worker_init_fn`
        sets up. The latter shows in fields that differ from `known`, a read with workers, and those are
        recorded.
        """
        if reference.failure:
            return super()._needs_a_worker_as_reference(reference, known)
        if not self._workload.has_worker_init or self._workload.baseline.num_workers == 0:
            return False
        changed = indexed.differing_fields(known.passes[0].of(0), reference.passes[0])
        self.evidence.changed_by_worker_init = changed
        return bool(changed)

    def _starts_in(self, request: Read) -> int:
        """Returns how many times the requested read starts its workers."""
        if request.settings.persistent_workers:
            return 1
        return len(request.epochs)
