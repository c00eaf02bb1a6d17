"""The parts of a data check that run beside the dataset, in a worker or in the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from loadertune.host import attributes, fields, internals, seeds
from loadertune.model.reading import COLLATED, Sample
from loadertune.model.workload import BatchShape

_LARGEST_TO_COLLATE = 4 << 20  # a check must fit wherever one worker would


@dataclass(frozen=True)
class Step:
    """What the next fetch is for."""

    group: int = 0
    pinned: bool = False
    first: bool = False  # of its worker in this pass
    carry: bool = False  # also send the real batch, to see that it arrives intact


class _Current:
    step = Step()
    began = 0.0
    generators: seeds.States | None = None


def begin(step: Step, index: Any) -> Any:
    _Current.step = step
    if step.pinned:
        _Current.generators = seeds.states()
        seeds.seed_everything(step.group)
    _Current.began = time.perf_counter()
    return index


@dataclass
class Testimony:
    worker: int
    samples: list[Sample]
    sample_seconds: float
    state: dict[str, str] | None = None
    shape: BatchShape = field(default_factory=BatchShape)
    carried: tuple[Any, dict[str, int]] | None = None


@dataclass
class Witness:
    """A collate_fn that sends hashes in place of data."""

    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int
    stream: bool
    dataset: Any = None  # in the host only

    def __call__(self, fetched: Any) -> Testimony:
        step, info = _Current.step, get_worker_info()
        worker = info.id if info else 0
        # __getitems__ may return a whole batch in any form.
        items = fetched if self.batched and isinstance(fetched, list) else [fetched]
        testimony = Testimony(worker, [], (time.perf_counter() - _Current.began) / max(1, len(items)))
        for place, item in enumerate(items):
            testimony.samples.append(
                fields.streamed_sample(item, worker, may_be_a_batch=not self.batched)
                if self.stream
                else fields.indexed_sample(item, worker, (step.group, place), step.pinned, "sample")
            )
        is_custom = self.collate_fn not in (default_collate, default_convert)
        if step.first or step.carry or (is_custom and not self.stream):
            self._collate(fetched, len(items), step, is_custom, testimony)
        if step.first:
            testimony.state = attributes.state_of(info.dataset if info else self.dataset, self.collate_fn)
        if _Current.generators:
            seeds.restore(_Current.generators)
            _Current.generators = None
        return testimony

    def _collate(self, fetched: Any, count: int, step: Step, is_custom: bool, testimony: Testimony) -> None:
        loose = fields.shape_of(fetched, whole_storages=not self.batched)
        scale = self.batch_size / max(1, count)
        size = int(loose.bytes * scale)
        testimony.shape = BatchShape(size, size, max(1, loose.tensors // max(1, count)))
        if loose.bytes > _LARGEST_TO_COLLATE:
            return
        try:
            batch = self.collate_fn(fetched)
        except Exception:
            return  # it may need a full batch; if it is broken, the first trial says so
        shape = fields.shape_of(batch)
        testimony.shape = BatchShape(size, int(shape.shared_bytes * scale), shape.tensors)
        if is_custom and not self.stream:
            key = (step.group, COLLATED)
            testimony.samples.append(
                fields.indexed_sample(batch, testimony.worker, key, step.pinned, "batch")
            )
        if step.carry and get_worker_info():
            testimony.carried = batch, fields.hashes_of(batch)


@dataclass
class Pose:
    """A worker_init_fn that first claims to be one of many workers."""

    among: int
    users_own: Callable[[int], None] | None

    def __call__(self, _worker_id: int) -> None:
        internals.pose_as_one_of(self.among)
        if self.users_own:
            self.users_own(self.among - 2)
