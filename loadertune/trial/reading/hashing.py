"""The probe that every reading has: it hashes samples beside the dataset, and reports only the hashes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from loadertune.protocol.probing import Probe, ProbedFetch
from loadertune.protocol.reading import COLLATED, Sample
from loadertune.results import BatchShape
from loadertune.trial import internals, seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.reading import fields
from loadertune.trial.reading.endless import is_endless

_LARGEST_TO_COLLATE = 4 << 20  # A check must fit in memory wherever one worker would.


@dataclass(frozen=True)
class FetchPlan:
    """What the hasher should do around one fetch."""

    group: int = 0  # Which of the fixed groups of indices this is.
    reseeded: bool = False  # Reset all random generators for the fetch, and put them back afterwards.
    weighs_batch: bool = False  # Collate the samples, to learn how large a batch is.
    reports_state: bool = False  # Report the dataset's attributes as they are after the fetch.
    locks: tuple[Path, ...] = ()  # One for each index, where other workers read the same indices.


@dataclass
class HashedBatch:
    """What a worker reports about one fetch: its samples' hashes, and what else its plan asked for."""

    worker: int
    samples: list[Sample]
    sample_seconds: float
    state: dict[str, str] | None = None
    generators: dict[str, str] = field(default_factory=dict)  # The library of each, by its path.
    collate_generators: list[str] = field(default_factory=list)  # The paths of those that collating advanced.
    shape: BatchShape = field(default_factory=BatchShape)
    endless: bool = False


def is_small_enough_to_collate(fetch: ProbedFetch) -> bool:
    """Returns True if a collated copy of this fetch's samples would take only a few megabytes."""
    return _uncollated_shape(fetch).bytes <= _LARGEST_TO_COLLATE


def _uncollated_shape(fetch: ProbedFetch) -> BatchShape:
    """Returns the size of a fetch's samples before they are collated."""
    return fields.size_of(fetch.data, whole_storages=not fetch.is_batched)


class SampleHasher(Probe):
    """A probe that hashes each fetch's samples in the worker, and reports them as a `HashedBatch`.

    Each fetch's plan must be a `FetchPlan`.
    """

    def __init__(self, batch_size: int, is_stream: bool) -> None:
        self._batch_size = batch_size
        self._is_stream = is_stream
        self._locks: tuple[Path, ...] = ()
        self._began = 0.0
        self._own_generators: list[Any] | None = None
        self._saved_generators: seeds.States | None = None
        self._saved_own_states: list[tuple[Any, Any]] = []

    def before_fetch(self, fetch: ProbedFetch) -> None:
        """Prepares a fetch as its `FetchPlan` says, and notes the time, to measure how long a sample takes.

        Locks keep two workers from reading one index at once. Reseeding the random generators makes the
        samples comparable with those of other settings.
        """
        plan: FetchPlan = fetch.plan
        self._locks = plan.locks
        if plan.locks:
            internals.around_map_fetches(self._holding_locks)
        if plan.reseeded:
            self._reseed(fetch, plan.group)
        self._began = time.perf_counter()

    def after_fetch(self, fetch: ProbedFetch) -> HashedBatch:
        """Returns the hashes of the fetched samples, and undoes any reseeding that was done for the fetch.

        If the `FetchPlan` asks, it adds a full batch's size, or the dataset's counters and random generators.
        """
        seconds = time.perf_counter() - self._began
        plan: FetchPlan = fetch.plan
        samples = self._hash_samples(fetch)
        count = max(1, len(samples))
        hashed = HashedBatch(fetch.worker, samples, seconds / count)

        # A collate function of the user's own may augment, so its output is compared too.
        has_own_collate = fetch.collate_fn not in (default_collate, default_convert)
        hashes_batch = has_own_collate and not self._is_stream
        before_collating = None
        if has_own_collate and plan.reports_state:
            before_collating = attributes.state_in(SampleState(fetch.dataset, fetch.collate_fn).walk())
        if plan.weighs_batch or hashes_batch or before_collating is not None:
            batch = None
            if is_small_enough_to_collate(fetch):
                batch = fetch.collated()
            hashed.shape = self._full_batch_shape(fetch, batch, count)
            if hashes_batch and batch is not None:
                key = (plan.group, COLLATED)
                samples.append(fields.indexed_sample(batch, fetch.worker, key, plan.reseeded, "batch"))

        if plan.reports_state:
            self._report_state(fetch, hashed, before_collating)
        is_very_first_fetch = fetch.worker == 0 and fetch.number == 0
        if self._is_stream and is_very_first_fetch and get_worker_info() is not None:
            # The stream may have no source code to read.
            with contextlib.suppress(Exception):
                hashed.endless = is_endless(internals.stream_being_collated())
        self._undo_reseeding()
        self._locks = ()
        return hashed

    def _undo_reseeding(self) -> None:
        """Puts all random generators back as they were before `_reseed`, if it ran for this fetch."""
        if self._saved_generators is None:
            return
        seeds.restore(self._saved_generators)
        self._saved_generators = None
        for generator, state in self._saved_own_states:
            seeds.restore_generator(generator, state)

    def _reseed(self, fetch: ProbedFetch, seed: int) -> None:
        """Saves and seeds the global random generators and the dataset's own, to make a fetch repeatable."""
        if self._own_generators is None:
            walk = SampleState(fetch.dataset, fetch.collate_fn).walk()
            self._own_generators = list(attributes.generators_in(walk).values())
        self._saved_generators = seeds.states()
        self._saved_own_states = []
        seeds.seed_everything(seed)
        for generator in self._own_generators:
            self._saved_own_states.append((generator, seeds.state_of_generator(generator)))
            seeds.seed_generator(generator, seed)

    def _report_state(
        self, fetch: ProbedFetch, hashed: HashedBatch, before_collating: dict[str, str] | None
    ) -> None:
        """Adds the dataset's counters and random generators to `hashed`, and those that collating drew from.

        The dataset is searched anew each time, since a generator or a transform may be made on first use.
        """
        things = list(SampleState(fetch.dataset, fetch.collate_fn).walk())
        generators = attributes.generators_in(things)
        self._own_generators = list(generators.values())
        hashed.state = attributes.state_in(things)
        for path, generator in generators.items():
            hashed.generators[path] = str(attributes.generator_kind(generator))
            if before_collating is not None and before_collating.get(path) != hashed.state[path]:
                hashed.collate_generators.append(path)

    def _hash_samples(self, fetch: ProbedFetch) -> list[Sample]:
        """Returns the hashes of each sample in the fetch."""
        plan: FetchPlan = fetch.plan
        # `__getitems__` may return a whole batch in any form, which then counts as one sample.
        items = [fetch.data]
        if fetch.is_batched and isinstance(fetch.data, list):
            items = fetch.data
        samples = []
        for place, item in enumerate(items):
            if self._is_stream:
                sample = fields.streamed_sample(item, fetch.worker, may_be_a_batch=not fetch.is_batched)
            else:
                key = (plan.group, place)
                sample = fields.indexed_sample(item, fetch.worker, key, plan.reseeded, "sample")
            samples.append(sample)
        return samples

    def _full_batch_shape(self, fetch: ProbedFetch, batch: object, count: int) -> BatchShape:
        """Estimates the size of a full batch from these `count` samples.

        `batch` is their collated form, or None if they were not collated.
        """
        uncollated = _uncollated_shape(fetch)
        scale = self._batch_size / count
        size = int(uncollated.bytes * scale)
        if batch is None:
            return BatchShape(size, size, max(1, uncollated.tensors // count))
        collated = fields.size_of(batch)
        return BatchShape(size, int(collated.shared_bytes * scale), collated.tensors)

    @contextlib.contextmanager
    def _holding_locks(self) -> Iterator[None]:
        """Keeps other workers away from this fetch's indices.

        No real epoch has two workers read one index at once, so a dataset that caches on disk need not be
        safe against that.
        """
        asked = time.perf_counter()
        # The dataset may have a loader of its own inside, whose fetches must not wait for this one's locks.
        locks = self._locks
        self._locks = ()
        with contextlib.ExitStack() as held:
            for lock in locks:
                while not _try_to_lock(lock):
                    # The attempts grow ever rarer, or the watchdog would take a hang for work.
                    waited = time.perf_counter() - asked
                    threading.Event().wait(0.001 + waited / 4)
                held.callback(lock.rmdir)
            self._began = time.perf_counter()
            yield


def _try_to_lock(lock: Path) -> bool:
    """Takes a lock by creating its folder. Returns False if another worker holds it."""
    try:
        lock.mkdir()
    except (FileExistsError, PermissionError):  # Windows raises the second while the folder is being removed.
        return False
    return True
