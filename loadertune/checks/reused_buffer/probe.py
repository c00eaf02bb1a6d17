"""Sends a few real batches with their hashes, and hashes them again at the end of the pass."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from loadertune.protocol.probing import Probe, ProbedFetch, ProbedLoader
from loadertune.trial.reading import fields
from loadertune.trial.reading.hashing import is_small_enough_to_collate

# These are the numbers of worker 0's fetches whose batches are sent. The two fetches hold different samples,
# so at least one differs from whatever a reused buffer holds in the end.
_SENT_OF_A_STREAM = (0, 1)
_SENT_OF_A_MAP = (0, 5)


@dataclass
class SentBatch:
    """A batch that a worker sends to the main process, with its hashes at the time of sending."""

    batch: Any
    hashes: dict[str, int]  # Each field's hash, as it left the worker.


class HandOverProbe(Probe):
    """Finds the fields of a batch that change after a worker has sent the batch."""

    def after_fetch(self, fetch: ProbedFetch) -> SentBatch | None:
        """Returns the collated batch with its hashes for two of worker 0's fetches, and None for the rest.

        The main process hashes the batch again later, to see whether the worker has overwritten it since.
        """
        numbers = _SENT_OF_A_STREAM if isinstance(fetch.dataset, IterableDataset) else _SENT_OF_A_MAP
        if fetch.worker != 0 or fetch.number not in numbers or not is_small_enough_to_collate(fetch):
            return None
        batch = fetch.collated()
        if batch is None:
            return None
        return SentBatch(batch, fields.hashes_of(batch))

    def after_pass(self, reports: list[SentBatch]) -> list[str]:
        """Returns the fields of the batches that changed after a worker had sent them to the main process."""
        changed = []
        for sent in reports:
            received = fields.hashes_of(sent.batch)
            for path, sent_hash in sent.hashes.items():
                if received.get(path, sent_hash) != sent_hash:
                    changed.append(f"batch{path}")
        return changed

    def after_reading(self, probed: ProbedLoader, reports: list[str]) -> list[str]:
        """Returns the names of the batch's fields that changed in any pass, each once."""
        return sorted(set(reports))
