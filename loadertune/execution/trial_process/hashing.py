"""The parts of a data check that run beside the dataset, in a worker or in the trial process."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from loadertune.execution.trial_process import attributes, fields, internals, seeds
from loadertune.execution.trial_process.endless import is_endless
from loadertune.execution.trial_process.leaks import leak_of
from loadertune.model.reading import COLLATED, Sample
from loadertune.results import BatchShape
from loadertune.system import processes

_LARGEST_TO_COLLATE = 4 << 20  # a check must fit wherever one worker would


@dataclass(frozen=True)
class FetchPlan:
    """What the next fetch is for."""

    group: int = 0
    reseeded: bool = False
    first: bool = False  # of its worker in this pass
    carry: bool = False  # also send the real batch, to see that it arrives intact
    again: bool = False  # the same indices as its first
    measures_leak: bool = False  # afterwards
    locks: tuple[Path, ...] = ()  # one for each index, where other workers read the same ones


class _Current:
    plan = FetchPlan()
    index: Any = None
    began = 0.0
    generators: seeds.States | None = None


def begin(plan: FetchPlan, index: Any) -> Any:
    _Current.plan, _Current.index = plan, index
    if plan.locks:
        internals.around_map_fetches(_alone_with_its_indices)
    if plan.reseeded:
        _Current.generators = seeds.states()
        seeds.seed_everything(plan.group)
    _Current.began = time.perf_counter()
    return index


@contextlib.contextmanager
def _alone_with_its_indices() -> Iterator[None]:
    """No epoch has two workers read one index at once, so a dataset that caches on disk need not bear it."""
    asked = time.perf_counter()
    with contextlib.ExitStack() as held:
        for lock in _Current.plan.locks:
            while not _takes(lock):  # ever more rarely, or the watchdog would take a hang for work
                threading.Event().wait(0.001 + (time.perf_counter() - asked) / 4)
            held.callback(lock.rmdir)
        _Current.began = time.perf_counter()
        yield


def _takes(lock: Path) -> bool:
    with contextlib.suppress(FileExistsError, PermissionError):  # Windows gives the second during a removal
        lock.mkdir()
        return True
    return False


@dataclass
class HashedBatch:
    worker: int
    samples: list[Sample]
    sample_seconds: float
    state: dict[str, str] | None = None
    shape: BatchShape = field(default_factory=BatchShape)
    carried: tuple[Any, dict[str, int]] | None = None
    cores: tuple[int, ...] | None = None
    endless: bool = False
    leak: float = 0.0


@dataclass
class HashingCollate:
    """A collate_fn that sends hashes in place of data."""

    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int
    stream: bool
    dataset: Any = None  # in the trial process only

    @property
    def _hashes_batches(self) -> bool:
        return not self.stream and self.collate_fn not in (default_collate, default_convert)

    def __call__(self, fetched: Any) -> HashedBatch:
        plan, info = _Current.plan, get_worker_info()
        worker = info.id if info else 0
        # __getitems__ may return a whole batch in any form.
        items = fetched if self.batched and isinstance(fetched, list) else [fetched]
        hashed = HashedBatch(worker, [], (time.perf_counter() - _Current.began) / max(1, len(items)))
        for place, item in enumerate(items):
            hashed.samples.append(
                fields.streamed_sample(item, worker, may_be_a_batch=not self.batched)
                if self.stream
                else fields.indexed_sample(item, worker, (plan.group, place), plan.reseeded, "sample")
            )
        if plan.first or plan.carry or self._hashes_batches:
            self._collate(fetched, len(items), plan, hashed)
        if plan.first or plan.again:
            hashed.state = attributes.state_of(info.dataset if info else self.dataset, self.collate_fn)
        if info:
            self._look_at_the_worker(info.dataset, plan, hashed)
        if _Current.generators:
            seeds.restore(_Current.generators)
            _Current.generators = None
        return hashed

    def _look_at_the_worker(self, dataset: Any, plan: FetchPlan, hashed: HashedBatch) -> None:
        if plan.first:
            hashed.cores = tuple(processes.allowed_cores() or ())
        with contextlib.suppress(Exception):  # a stream may bear no second pass, or have no source to read
            if plan.first and plan.carry and self.stream:
                hashed.endless = is_endless(internals.stream_being_collated())
            if plan.measures_leak:
                hashed.leak = leak_of(dataset, self.batched, _Current.index)

    def _collate(self, fetched: Any, count: int, plan: FetchPlan, hashed: HashedBatch) -> None:
        loose = fields.shape_of(fetched, whole_storages=not self.batched)
        scale = self.batch_size / max(1, count)
        size = int(loose.bytes * scale)
        hashed.shape = BatchShape(size, size, max(1, loose.tensors // max(1, count)))
        if loose.bytes > _LARGEST_TO_COLLATE:
            return
        try:
            batch = self.collate_fn(fetched)
        except Exception:
            return  # it may need a full batch; if it is broken, the first trial says so
        shape = fields.shape_of(batch)
        hashed.shape = BatchShape(size, int(shape.shared_bytes * scale), shape.tensors)
        if self._hashes_batches:
            key = (plan.group, COLLATED)
            hashed.samples.append(fields.indexed_sample(batch, hashed.worker, key, plan.reseeded, "batch"))
        if plan.carry and get_worker_info():
            hashed.carried = batch, fields.hashes_of(batch)


@dataclass
class FakeWorkerCount:
    """A worker_init_fn that first claims to be one of many workers."""

    among: int
    users_own: Callable[[int], None] | None

    def __call__(self, _worker_id: int) -> None:
        internals.fake_worker_info(self.among)
        if self.users_own:
            self.users_own(self.among - 2)
