"""Reads a little data under one setting and hashes it. `diagnose.data` judges what was read."""

import functools
import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loadertune.execution.trial_process import attributes, fields, hashing, internals, seeds
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.hashing import FetchPlan, HashedBatch, HashingCollate
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.execution.trial_process.starts import StartTimer
from loadertune.model.messages import Heartbeat, Read, SendHeartbeat
from loadertune.model.reading import EpochRead, Reading
from loadertune.remedies import imported_libraries
from loadertune.results import BatchShape, Settings
from loadertune.system import processes

_GROUP_SIZES = (1, 4, 4, 4, 4, 4, 4)  # the first is small, for datasets that take seconds a sample
_STREAM_GROUP = 4
_REPEAT_PASS_SECONDS = 0.25
_THREADED = 1.3
_SLOWEST_FOR_LEAKS = 0.5  # seconds a sample; measuring one takes up to eight

# Each fetch's group of indices, and whether the global generators are reseeded for it. Reseeded fetches are
# compared with the reference. The others repeat a group, to show whether its random fields repeat too. The
# most useful come first, since a slow dataset gets only those. The very first is not reseeded, in case the
# dataset seeds a generator of its own on first use.
_PLAN = (
    *[(0, False), (0, True), (0, True), (0, False), (0, False), (1, True), (1, False), (1, False), (2, True)],
    *[(1, True), (1, False), (1, False), (3, True), (2, True), (4, True), (5, True), (6, True)],
    *[(1, False)] * 5,
    *[(3, True), (4, True), (5, True), (6, True)],
)


def fixed_groups(built: BuiltLoader, folder: Path) -> list[Any]:
    """The indices that every trial process of this run checks, drawn once from the loader's own sampler."""
    path = folder / "indices.pickle"
    if not path.exists():
        loader = built.loader
        groups = built.indices.spread(len(_GROUP_SIZES))
        if loader.batch_sampler is not None:
            batches = zip(itertools.cycle(map(list, groups)), _GROUP_SIZES)
            groups = [(b[n % len(b) :] + b)[: min(size, len(b))] for n, (b, size) in enumerate(batches)]
        path.write_bytes(pickle.dumps(groups))
    return list(pickle.loads(path.read_bytes()))


class ReadRun:
    def __init__(self, built: BuiltLoader, request: Read, folder: Path, heartbeat: SendHeartbeat) -> None:
        self._built, self._request, self._heartbeat = built, request, heartbeat
        self._dataset, self._collate_fn = built.loader.dataset, built.loader.collate_fn
        self._stream = built.workload.stream
        self._wave = max(1, request.settings.num_workers)
        self._groups = [] if self._stream else fixed_groups(built, folder)
        self._folder = folder
        self._epoch_setters = attributes.with_set_epoch(self._dataset, self._collate_fn)
        self._iterator: Any = None
        self._stop: Callable[[], bool] = lambda: False
        self._stopped = False
        self._waves_issued = 0
        self._shape = BatchShape()
        self._sample_seconds: list[float] = []
        self._overwritten: set[str] = set()
        self._cores: dict[int, tuple[int, ...]] = {}
        self._endless = False
        self._timer = StartTimer(request.settings) if request.times_start else None

    def run(self, loaders: LoaderFactory) -> Reading:
        request, loader, threads = self._request, self._loader(loaders), torch.get_num_threads()
        sizes = attributes.container_sizes(self._dataset) if request.is_reference else {}
        passes: list[EpochRead] = []
        start = leak = None
        began, cpu_began = time.perf_counter(), time.process_time()
        try:
            if not request.settings.num_workers:
                torch.set_num_threads(1)  # as in a worker: another count rounds sums differently
            for epoch in request.epochs:
                if request.end_as_one_of and len(passes) == 1:
                    self._read_an_empty_share()
                passes.append(self._pass(loader, epoch, passes))
                if self._timer:
                    start = self._timer.stop(self._iterator, self._stream)
                if request.measures_leak and len(passes) == len(request.epochs):
                    leak = self._leak(loader)
                if not request.settings.persistent_workers:
                    internals.abandon(self._iterator)
                    loader = self._loader(loaders)
        finally:
            internals.abandon(self._iterator)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            self._set_epoch(0)
        cores_busy = (time.process_time() - cpu_began) / (time.perf_counter() - began)
        everything, first = attributes.walk(self._dataset, self._collate_fn), passes[0].samples[:8]
        return Reading(
            request.settings,
            passes,
            overwritten=sorted(self._overwritten),
            opaque=sorted({f for s in first for f, value in s.values.items() if value == fields.OPAQUE}),
            generators={path: kind for path, part in everything if (kind := attributes.generator_kind(part))},
            sets_epoch=list(self._epoch_setters),
            batch=self._shape,
            sample_seconds=self._mean_sample_seconds(),
            cache=self._cache(sizes, passes[0]) if request.is_reference else None,
            threaded=request.settings == Settings() and cores_busy > _THREADED,
            libraries=imported_libraries(),
            start=start,
            endless=self._endless,
            leak=leak,
            worker_cores=list(self._cores.values()),
            allowed_cores=processes.cores_at_start(),
        )

    def _leak(self, loader: internals.Loader) -> float:
        """In one more pass of the same workers, where only the first gets anything to do."""
        if self._mean_sample_seconds() > _SLOWEST_FOR_LEAKS or self._first_seconds > _SLOWEST_FOR_LEAKS:
            return 0.0
        _, index = next(self._waves())[0]
        sent = internals.CallWhenUnpickled(hashing.begin, FetchPlan(measures_leak=True), index)
        internals.index_sampler(loader).source = lambda: iter([sent])
        return max((hashed.leak for hashed in loader), default=0.0)

    @property
    def _first_seconds(self) -> float:
        """A stream pays for its first sample in every pass."""
        return max(self._sample_seconds[: self._wave], default=0.0) if self._stream else 0.0

    def _loader(self, loaders: LoaderFactory) -> internals.Loader:
        batched, fake_count = self._built.loader.batch_sampler is not None, self._request.fake_worker_count
        batch_size = (self._built.workload.batch_size or _STREAM_GROUP) if batched else 1
        in_main = None if self._request.settings.num_workers else self._dataset
        collate_fn = HashingCollate(self._collate_fn, batched, batch_size, self._stream, in_main)
        faking = functools.partial(hashing.FakeWorkerCount, fake_count) if fake_count else None
        return loaders.instrumented(self._indices, collate_fn, faking)

    def _waves(self) -> Iterator[list[tuple[FetchPlan, Any]]]:
        """What each worker fetches next."""
        if self._stream:
            for number in itertools.count():
                batched = self._built.loader.batch_sampler is not None
                index = [None] * (_STREAM_GROUP if number > 1 else 1) if batched else None
                plans = (FetchPlan(first=number == 0, carry=number < 2 and not w) for w in range(self._wave))
                yield [(plan, index) for plan in plans]
        locks = Path(tempfile.mkdtemp(dir=self._folder))  # new, since a killed worker leaves its own held
        for number, (group, reseeded) in enumerate(_PLAN):
            wave = []
            for worker in range(self._wave):
                # Workers that fetched the same record at once would hide a race for it.
                own = 1 + (group - 1 + worker) % (len(_GROUP_SIZES) - 1) if reseeded and group else group
                own = min(own, len(self._groups) - 1)
                plan = FetchPlan(own, reseeded, first=number == 0, carry=number in (0, 5) and not worker)
                plan = replace(plan, again=number == 3 and not worker, locks=self._locks(own, locks))
                wave.append((plan, self._groups[own]))
            yield wave

    def _locks(self, group: int, folder: Path) -> tuple[Path, ...]:
        """In one order for every worker, so that none waits for another in a circle."""
        indices = [self._groups[group]] if self._built.loader.batch_sampler is None else self._groups[group]
        names = {str(fields.hash_of(index)) for index in indices} if self._wave > 1 else ()
        return tuple(folder / name for name in sorted(names))

    def _indices(self) -> Iterator[Any]:
        for number, wave in enumerate(self._waves()):
            self._waves_issued = number
            if self._stop():
                self._stopped = True
                return
            for plan, index in wave:
                if self._request.settings.num_workers:
                    yield internals.CallWhenUnpickled(hashing.begin, plan, index)
                else:
                    yield hashing.begin(plan, index)

    def _pass(self, loader: internals.Loader, epoch: int, earlier: list[EpochRead]) -> EpochRead:
        self._set_epoch(epoch)
        main_state = attributes.state_of(self._dataset, self._collate_fn)
        seen = EpochRead(epoch, [], complete=False, seconds=0.0, main_state=main_state)
        carried: list[tuple[Any, dict[str, int]]] = []
        began: float | None = None
        generators = b""

        def stop() -> bool:
            elapsed = 0.0 if began is None else time.perf_counter() - began
            if not self._stream:
                slow = self._mean_sample_seconds() > 2 * self._request.seconds
                return elapsed > self._request.seconds and self._waves_issued >= (3 if slow else 5)
            if len(seen.samples) > self._request.most_samples:
                return True
            if not earlier:
                return elapsed > max(self._request.seconds, self._request.whole_seconds)
            seconds, is_varied = self._request.seconds, len(seen.samples) >= 16 * self._wave
            has_enough = elapsed > (min(_REPEAT_PASS_SECONDS, seconds) if is_varied else seconds)
            return has_enough and not self._must_finish(earlier, seen, generators)

        self._stop, self._stopped = stop, False
        self._heartbeat(Heartbeat(starting=True))
        if self._request.fake_worker_count:
            loader.timeout = self._request.seconds + self._request.start_seconds
        self._iterator = iterator = self._timer.start(loader) if self._timer else iter(loader)
        generators = self._global_state()  # iter() has just drawn a seed of its own
        pids = internals.worker_pids(iterator)
        self._heartbeat(Heartbeat(pids, starting=True))
        for hashed in iterator:
            if self._timer and not began:
                self._timer.first_batch(iterator, hashed.sample_seconds)
            began = began or time.perf_counter()  # a first sample may compile, connect or open
            self._heartbeat(Heartbeat(pids))
            self._note(hashed, seen)
            carried += [hashed.carried] if hashed.carried else []
        for batch, sent in carried:  # only now: a worker may have gone on writing to it
            received = fields.hashes_of(batch)
            self._overwritten |= {f"batch{p}" for p in sent if received.get(p, sent[p]) != sent[p]}
        seconds = time.perf_counter() - began if began else 0.0
        return replace(seen, complete=not self._stopped, seconds=seconds)

    def _must_finish(self, earlier: list[EpochRead], seen: EpochRead, generators: bytes) -> bool:
        """Only two whole epochs tell which fields of a shuffled or noisy stream are stable."""
        if not self._request.is_reference or len(earlier) != 1 or not earlier[0].complete:
            return False
        pairs = zip(seen.samples, earlier[0].samples, strict=False)
        same_so_far = all(one.values == other.values for one, other in pairs)
        return not same_so_far or generators != self._global_state()

    @staticmethod
    def _global_state() -> bytes:
        python, numpy, pytorch = seeds.states()
        return pickle.dumps((python, numpy, pytorch.numpy()))

    def _note(self, hashed: HashedBatch, seen: EpochRead) -> None:
        seen.samples.extend(hashed.samples)
        if hashed.state is not None and hashed.worker in seen.states:
            seen.later_state.update(hashed.state)
        elif hashed.state is not None:
            seen.states[hashed.worker] = hashed.state
        if hashed.cores:
            self._cores[hashed.worker] = hashed.cores
        self._endless |= hashed.endless
        self._shape = self._shape.widened(hashed.shape)
        self._sample_seconds.append(hashed.sample_seconds)

    def _mean_sample_seconds(self) -> float:
        warm = self._sample_seconds[self._wave :] or self._sample_seconds
        return sum(warm) / max(1, len(warm))

    def _set_epoch(self, epoch: int) -> None:
        for owner in self._epoch_setters.values():
            owner.set_epoch(epoch)

    def _read_an_empty_share(self) -> None:
        internals.fake_worker_info(self._request.end_as_one_of, self._dataset)
        try:
            with attributes.only_counters_kept(self._dataset):
                next(iter(self._dataset), None)
        finally:
            internals.fake_worker_info(None)

    def _cache(self, before: dict[str, int], first: EpochRead) -> str | None:
        """A container that grew by about one entry for each distinct sample, though most were read often."""
        distinct = len({sample.key for sample in first.samples if sample.key[1] >= 0})
        after = attributes.container_sizes(self._dataset)
        grown = {path: size - before.get(path, size) for path, size in after.items()}
        caches = (path for path, growth in grown.items() if max(2, distinct / 2) <= growth <= distinct)
        return None if self._stream else next(caches, None)
