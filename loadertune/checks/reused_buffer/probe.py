"""Sends a few real batches with their hashes, and hashes them again at the end of the pass."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from loadertune.protocol.probing import Probe, ProbedFetch, ProbedLoader
from loadertune.trial.reading import fields
from loadertune.trial.reading.hashing import is_small_enough_to_collate

# The fetches of worker 0 whose batches are sent. Each pair holds different samples, so at least one of the
# two differs from whatever a shared buffer holds in the end.
_SENT_OF_A_STREAM = (0, 1)
_SENT_OF_A_MAP = (0, 5)


@dataclass
class SentBatch:
    batch: Any
    hashes: dict[str, int]  # Each field's hash, as it left the worker.


class HandOverProbe(Probe):
    def after_fetch(self, fetch: ProbedFetch) -> SentBatch | None:
        numbers = _SENT_OF_A_STREAM if isinstance(fetch.dataset, IterableDataset) else _SENT_OF_A_MAP
        if fetch.worker != 0 or fetch.number not in numbers or not is_small_enough_to_collate(fetch):
            return None
        batch = fetch.collated()
        if batch is None:
            return None
        return SentBatch(batch, fields.hashes_of(batch))

    def after_pass(self, reports: list[SentBatch]) -> list[str]:
        """Returns the fields that have changed since they were sent."""
        changed = []
        for sent in reports:
            received = fields.hashes_of(sent.batch)
            for path, sent_hash in sent.hashes.items():
                if received.get(path, sent_hash) != sent_hash:
                    changed.append(f"batch{path}")
        return changed

    def after_reading(self, probed: ProbedLoader, reports: list[str]) -> list[str]:
        return sorted(set(reports))
