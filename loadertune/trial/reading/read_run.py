"""Takes a reading: a few short passes under one setting, in which samples are hashed and not delivered.

A map-style dataset is read at the same few indices in every reading, so that the hashes can be compared one
by one. A stream is read from its beginning, until it ends or the time is up.
"""

import functools
import itertools
import math
import pickle
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from loadertune.protocol.messages import Heartbeat, Read, SendHeartbeat
from loadertune.protocol.probing import Experiment, FinishedPasses
from loadertune.protocol.reading import COLLATED, EpochRead, FakeWorker, Reading
from loadertune.remedies import imported_libraries
from loadertune.results import BatchShape, Settings, Start
from loadertune.trial import seeds
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.instrument import Reports
from loadertune.trial.instrumented import FetchOrder, InstrumentedLoader
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading import fake_workers, fields
from loadertune.trial.reading.check_probes import CheckProbes
from loadertune.trial.reading.hashing import FetchPlan, HashedBatch, SampleHasher
from loadertune.trial.reading.stateful_parts import indices_of_stateful_parts
from loadertune.trial.sampling import may_draw_any_index
from loadertune.trial.timing.starts import StartTimer

_HASHES = "hashes"  # The name of the `SampleHasher` among the probes.
# A map-style dataset is read in groups of indices of these sizes. The first group is small, for datasets that
# take seconds a sample.
_GROUP_SIZES = (1, 4, 4, 4, 4, 4, 4)
_STREAM_GROUP = 4  # A fetch from a stream has this many samples, after the first two.
# A stream's later passes end after this many seconds, once they have this many samples for each worker.
_REPEAT_PASS_SECONDS = 0.25
_REPEAT_PASS_SAMPLES = 16
# Even when its time is up, a pass over a map-style dataset makes this many fetches in each worker.
_FEWEST_WAVES = 5
_FEWEST_WAVES_IF_SLOW = 3
_SAMPLES_SHOWING_FIELDS = 8  # This many samples are searched for fields that cannot be hashed.
# An experiment's copy of the dataset may take this long, and this many times as long as the reading on top.
_LEAST_PATIENCE_SECONDS = 20.0
_PATIENCE = 6
_THREADED_CORES = 1.3  # A dataset that keeps more cores busy than this has threads of its own.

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
_PLANNED_SAMPLES = sum(_GROUP_SIZES[group] for group, _ in _PLAN)
_FIRST_REPEAT = 3  # The place in the plan at which the first fetch is made again.
_FIRST_OF_SEVERAL = 5  # The place in the plan of the first fetch that has several samples.


def fixed_groups(built: BuiltLoader, folder: Path) -> list[Any]:
    """Returns the small groups of indices that are read under every setting, so that hashes can be compared.

    The first trial process draws them from the loader's own sampler, and saves them in `folder` for the
    others.
    """
    path = folder / "indices.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(_draw_groups(built)))
    return list(pickle.loads(path.read_bytes()))


def _draw_groups(built: BuiltLoader) -> list[Any]:
    """Returns a few small groups of indices from the sampler. Without batching, each is a single index."""
    drawn = built.indices.spread(len(_GROUP_SIZES))
    if built.loader.batch_sampler is None:
        single_groups = [[index] for index in drawn]
        _aim_at_stateful_parts(single_groups, built)
        return [index for (index,) in single_groups]
    groups = []
    batches = itertools.cycle([list(batch) for batch in drawn])
    for number, (batch, size) in enumerate(zip(batches, _GROUP_SIZES, strict=False)):
        # A short epoch gives the same batch several times, so each group starts at another place in it.
        start = number % len(batch)
        rotated = batch[start:] + batch[:start]
        groups.append(rotated[:size])
    _aim_at_stateful_parts(groups, built)
    return groups


def _aim_at_stateful_parts(groups: list[list[Any]], built: BuiltLoader) -> None:
    """Replaces up to half of each group's indices with ones that reach a ConcatDataset's unusual parts.

    A part with its own generator or open file would otherwise seldom be read. The first group stays as it is,
    since even the slowest dataset reads it.
    """
    if not may_draw_any_index(built.loader):
        return
    places = []  # Each is a group, and a place in it whose index may be replaced.
    for group in groups[1:]:
        half = math.ceil(len(group) / 2)
        places += [(group, place) for place in range(half)]
    indices = indices_of_stateful_parts(built.loader.dataset, most=len(places))
    for (group, place), index in zip(places, indices, strict=False):
        if index not in group:
            group[place] = index


@dataclass
class _Pass:
    """The pass that is being read."""

    seen: EpochRead
    generators_at_start: bytes = b""
    first_arrival: float | None = None  # Time counts from here, since a first sample may compile or connect.
    was_cut_short: bool = False

    @property
    def seconds(self) -> float:
        """The time since the pass's first sample arrived, which is 0 until then."""
        if self.first_arrival is None:
            return 0.0
        return time.perf_counter() - self.first_arrival


class ReadRun:
    """Answers one `Read` request. A *wave* is one fetch for each worker."""

    def __init__(
        self, built: BuiltLoader, request: Read, folder: Path, heartbeat: SendHeartbeat, probes: CheckProbes
    ) -> None:
        self._built = built
        self._request = request
        self._folder = folder
        self._heartbeat = heartbeat
        self._probes = probes
        self._dataset = built.loader.dataset
        self._collate_fn = built.loader.collate_fn
        self._is_stream = built.workload.stream
        self._is_batched = built.loader.batch_sampler is not None
        self._wave_size = max(1, request.settings.num_workers)
        self._groups: list[Any] = []
        if not self._is_stream:
            self._groups = fixed_groups(built, folder)
        state = SampleState(self._dataset, self._collate_fn)
        self._epoch_setters = attributes.with_set_epoch(state.walk())
        self._timer: StartTimer | None = None
        if request.times_start:
            self._timer = StartTimer(request.settings)

        self._passes: list[EpochRead] = []
        self._start: Start | None = None
        self._shape = BatchShape()
        self._sample_seconds: list[float] = []
        self._is_endless = False
        self._workers_generators: dict[str, str] = {}
        self._collate_generators: set[str] = set()
        self._seconds = 0.0
        self._first_sample_seconds = 0.0

    def run(self, loaders: LoaderFactory) -> Reading:
        """Reads a few short passes under the request's settings, and returns the samples' hashes to check."""
        request = self._request
        loader = self._new_loader(loaders)
        sizes_before = {}
        if request.is_reference:
            sizes_before = attributes.container_sizes(self._dataset)
        began = time.perf_counter()
        cpu_began = time.process_time()
        self._read_passes(loader, loaders)
        self._seconds = time.perf_counter() - began
        cores_busy = (time.process_time() - cpu_began) / self._seconds

        unsearched = None
        cache = None
        if request.is_reference:
            unsearched = attributes.unsearched(self._dataset, self._collate_fn)
            cache = self._find_cache(sizes_before)
        return Reading(
            request.settings,
            self._passes,
            opaque=self._opaque_fields(),
            generators=self._workers_generators,
            unsearched=unsearched,
            sets_epoch=list(self._epoch_setters),
            set_by_set_epoch=self._set_by_set_epoch(),
            collate_generators=sorted(self._collate_generators),
            batch=self._shape,
            sample_seconds=self._mean_sample_seconds(),
            first_sample_seconds=self._first_sample_seconds,
            cache=cache,
            threaded=request.settings == Settings() and cores_busy > _THREADED_CORES,
            libraries=imported_libraries(),
            start=self._start,
            endless=self._is_endless,
        )

    def experiment(self) -> Experiment:
        """Returns the indices and time limits for data checks that read from fresh copies of the dataset."""
        return Experiment(
            context=self._request.settings.multiprocessing_context or "spawn",
            groups=self._groups,
            seconds=self._request.seconds,
            sample_seconds=self._mean_sample_seconds(),
            longest_wait=_LEAST_PATIENCE_SECONDS + _PATIENCE * self._seconds,
            show_progress=functools.partial(self._heartbeat, Heartbeat(starting=True)),
            is_a_script=self._built.workload.site is not None,
        )

    def _read_passes(self, loader: InstrumentedLoader, loaders: LoaderFactory) -> None:
        """Reads one pass for each of the request's epochs, with new workers for each unless they persist.

        Afterwards it ends the workers, and restores torch's thread count and the dataset's epoch.

        If the request has `end_as_one_of`, the last lines of an iterable dataset's `__iter__` are run after
        the first pass, as they would be at the end of a real epoch.
        """
        request = self._request
        threads = torch.get_num_threads()
        try:
            if not request.settings.num_workers:
                # A worker has one thread, and another count would round sums differently.
                torch.set_num_threads(1)
            for number, epoch in enumerate(request.epochs):
                if number > 0 and not request.settings.persistent_workers:
                    loader.stop_workers()
                    loader = self._new_loader(loaders)
                if number == 1 and request.end_as_one_of:
                    self._read_an_empty_share(FakeWorker.one_of(request.end_as_one_of))
                self._passes.append(self._read_pass(loader, epoch))
                if self._timer:
                    self._start = self._timer.stop(loader.iterator, self._is_stream)
            self._run_last_pass(loader)
        finally:
            loader.stop_workers()
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            self._set_epoch(0)

    def _new_loader(self, loaders: LoaderFactory) -> InstrumentedLoader:
        """Returns a loader with the request's settings, whose workers send back hashes and measurements.

        With `fake_worker_count`, `get_worker_info()` tells the one real worker that there are that many.
        """
        batch_size = 1
        if self._is_batched:
            batch_size = self._built.workload.batch_size or _STREAM_GROUP
        probes = {_HASHES: SampleHasher(batch_size, self._is_stream), **self._probes.for_workers}
        if not self._request.fake_worker_count:
            return InstrumentedLoader(self._built.loader, loaders, probes, self._heartbeat)
        fake_worker = FakeWorker.one_of(self._request.fake_worker_count)
        # One of very many workers may skip the others' rows for hours before it gives a sample.
        timeout = self._request.seconds + self._request.start_seconds
        return InstrumentedLoader(
            self._built.loader, loaders, probes, self._heartbeat, fake_worker, timeout=timeout
        )

    def _read_pass(self, loader: InstrumentedLoader, epoch: int) -> EpochRead:
        """Calls `set_epoch`, reads one pass, and returns its hashed samples and the dataset's states."""
        self._set_epoch(epoch)
        # The SampleState is not kept, since forked workers would inherit it, and a remedy could find it.
        main_state = attributes.state_in(SampleState(self._dataset, self._collate_fn).walk())
        current = _Pass(EpochRead(epoch, [], complete=False, seconds=0.0, main_state=main_state))

        def receive(reports: Reports) -> None:
            """Records one fetch's hashes, and passes the other reports on to the checks' probes."""
            hashed: HashedBatch = reports[_HASHES]
            if current.first_arrival is None:
                if self._timer:
                    self._timer.first_batch(loader.iterator, hashed.sample_seconds)
                current.first_arrival = time.perf_counter()
            self._record(hashed, current.seen)
            self._probes.receive(reports)

        began = time.perf_counter()
        loader.start_pass(self._orders(current), self._timer)
        # Starting a pass draws a seed from torch's generator, so the state is taken afterwards.
        current.generators_at_start = seeds.fingerprint()
        loader.finish_pass(receive)
        self._probes.after_pass()
        if current.first_arrival is not None:
            self._first_sample_seconds = max(self._first_sample_seconds, current.first_arrival - began)
        return replace(current.seen, complete=not current.was_cut_short, seconds=current.seconds)

    def _run_last_pass(self, loader: InstrumentedLoader) -> None:
        """Makes one more fetch in worker 0, for the data checks that asked to measure something there.

        The worker is killed afterwards, so they may read from its dataset at will.
        """
        restart_seconds = 0.0
        if self._is_stream:
            restart_seconds = max(self._sample_seconds[: self._wave_size], default=0.0)
        passes = FinishedPasses(self._request.settings, self._mean_sample_seconds(), restart_seconds)
        names = self._probes.wanting_last_pass(passes)
        if names:
            first_wave = next(self._waves())
            loader.start_pass(iter([FetchOrder(first_wave[0].index, last_pass_of=names)]))
            loader.finish_pass(self._probes.receive)

    def _orders(self, current: _Pass) -> Iterator[FetchOrder]:
        """Yields a pass's fetches, one for each worker at a time. If it stops early, it records that."""
        for waves_issued, wave in enumerate(self._waves()):
            if self._has_enough(current, waves_issued):
                current.was_cut_short = True
                return
            yield from wave

    def _waves(self) -> Iterator[list[FetchOrder]]:
        """Returns all the fetches that a pass would make if it had time, in waves of one for each worker."""
        if self._is_stream:
            return self._stream_waves()
        return self._indexed_waves()

    def _stream_waves(self) -> Iterator[list[FetchOrder]]:
        """Yields endless waves of fetches from an iterable dataset. A wave is one fetch for each worker.

        In the first two waves, each fetch is one sample.
        """
        for number in itertools.count():
            # For a stream, torch takes the length of the index as the number of samples to fetch.
            index = None
            if self._is_batched:
                samples = _STREAM_GROUP if number > 1 else 1
                index = [None] * samples
            wave = []
            for worker in range(self._wave_size):
                weighs_batch = number == 0 or (number == 1 and worker == 0)
                reports_state = self._reports_state(number, worker)
                plan = FetchPlan(weighs_batch=weighs_batch, reports_state=reports_state)
                wave.append(FetchOrder(index, plan))
            yield wave

    def _indexed_waves(self) -> Iterator[list[FetchOrder]]:
        """Yields the fetches for a map-style dataset, in waves of one fetch for each worker.

        `_PLAN` says which fixed group of indices each wave reads, and whether the random generators are reset
        for it, so that its samples can be compared with those read without workers.
        """
        # Each pass has a new folder of locks, since a killed worker leaves its own held.
        lock_folder = Path(tempfile.mkdtemp(dir=self._folder))
        for number, (planned_group, reseeded) in enumerate(_PLAN):
            wave = []
            for worker in range(self._wave_size):
                group = planned_group
                if reseeded and group > 0:
                    # Workers that fetched the same record at once would hide a race for it.
                    group = 1 + (group - 1 + worker) % (len(_GROUP_SIZES) - 1)
                group = min(group, len(self._groups) - 1)
                plan = FetchPlan(
                    group,
                    reseeded,
                    weighs_batch=number == 0 or (number == _FIRST_OF_SEVERAL and worker == 0),
                    reports_state=self._reports_state(number, worker),
                    locks=self._locks(group, lock_folder),
                )
                wave.append(FetchOrder(self._groups[group], plan))
            yield wave

    def _reports_state(self, wave: int, worker: int) -> bool:
        """Returns True if this worker should report the dataset's counters and generators after this fetch.

        `wave` counts the worker's earlier fetches in this pass. Every worker reports after its first fetch,
        and worker 0 again when it repeats that fetch.
        """
        if wave == 0:
            return self._timer is None  # Looking for the state would count towards the worker's start.
        return wave == _FIRST_REPEAT and worker == 0

    def _locks(self, group: int, folder: Path) -> tuple[Path, ...]:
        """Returns a lock's path for each index in a group, so that no two workers read one index at once.

        They are sorted, so that workers take them in the same order and cannot deadlock.
        """
        if self._wave_size == 1:
            return ()
        indices = self._groups[group]
        if not self._is_batched:
            indices = [indices]  # Without batching, a group is a single index.
        names = {str(fields.hash_of(index)) for index in indices}
        return tuple(folder / name for name in sorted(names))

    def _has_enough(self, current: _Pass, waves_issued: int) -> bool:
        """Returns True if the pass is out of time. Each worker has been sent `waves_issued` fetches."""
        if self._is_stream:
            return self._has_enough_of_a_stream(current)
        allowed_seconds = self._request.seconds
        sample_seconds = self._mean_sample_seconds()
        if sample_seconds * _PLANNED_SAMPLES < allowed_seconds:
            return False  # A busy machine must not shorten the check of a quick dataset.
        is_slow = sample_seconds > 2 * allowed_seconds
        fewest_waves = _FEWEST_WAVES_IF_SLOW if is_slow else _FEWEST_WAVES
        return current.seconds > allowed_seconds and waves_issued >= fewest_waves

    def _has_enough_of_a_stream(self, current: _Pass) -> bool:
        """Returns True if a pass over an iterable dataset has used up its samples or its time.

        The first pass gets longer, so that the dataset's end may be seen.
        """
        request = self._request
        samples = len(current.seen.samples)
        if samples > request.most_samples:
            return True
        is_first_pass = not self._passes
        if is_first_pass:
            return current.seconds > max(request.seconds, request.whole_seconds)
        allowed_seconds = request.seconds
        if samples >= _REPEAT_PASS_SAMPLES * self._wave_size:
            allowed_seconds = min(allowed_seconds, _REPEAT_PASS_SECONDS)
        return current.seconds > allowed_seconds and not self._must_finish(current)

    def _must_finish(self, current: _Pass) -> bool:
        """Returns True if the second pass without workers over an iterable dataset must be read to its end.

        That is so if the first pass was whole, and this one differs from it or has drawn random numbers. Only
        two whole epochs tell which fields of a shuffled or noisy stream are stable.
        """
        if not self._request.is_reference or len(self._passes) != 1 or not self._passes[0].complete:
            return False
        pairs = zip(current.seen.samples, self._passes[0].samples, strict=False)
        is_same_so_far = all(one.values == other.values for one, other in pairs)
        return not is_same_so_far or current.generators_at_start != seeds.fingerprint()

    def _record(self, hashed: HashedBatch, seen: EpochRead) -> None:
        """Adds what a worker reported about one fetch, such as its hashes, to this pass and to the totals."""
        seen.samples.extend(hashed.samples)
        if hashed.state is not None:
            if hashed.worker in seen.states:
                seen.later_state.update(hashed.state)
            else:
                seen.states[hashed.worker] = hashed.state
        self._workers_generators |= hashed.generators
        self._collate_generators.update(hashed.collate_generators)
        self._is_endless |= hashed.endless
        self._shape = self._shape.widened(hashed.shape)
        self._sample_seconds.append(hashed.sample_seconds)

    def _mean_sample_seconds(self) -> float:
        """Returns the mean time of a sample, without each worker's first fetch if there are others."""
        timings = self._sample_seconds[self._wave_size :] or self._sample_seconds
        return sum(timings) / max(1, len(timings))

    def _set_epoch(self, epoch: int) -> None:
        """Calls `set_epoch` on the dataset's objects that have it, as a training script would."""
        for owner in self._epoch_setters.values():
            owner.set_epoch(epoch)

    def _set_by_set_epoch(self) -> list[str]:
        """Returns the attributes that `set_epoch` changes and loading reads, unless in shared memory.

        Persistent workers would miss such a change. For other settings, the list is empty.
        """
        if not self._epoch_setters or not self._request.settings.persistent_workers:
            return []
        state = SampleState(self._dataset, self._collate_fn)
        in_first_epoch = state.snapshot()
        self._set_epoch(self._built.workload.epochs - 1)
        in_last_epoch = state.snapshot()
        self._set_epoch(0)
        changed = []
        for path, value in in_first_epoch.items():
            if in_last_epoch.get(path, value) != value:
                changed.append(path)
        return changed

    def _read_an_empty_share(self, worker: FakeWorker) -> None:
        """Runs the last lines of an iterable dataset's `__iter__`, which may advance a counter of epochs.

        The dataset is too long to finish, so this process pretends to be a worker that gets none of its rows.
        """
        fake_workers.pose_as(worker, self._dataset)
        try:
            with attributes.only_counters_kept(self._dataset):
                next(iter(self._dataset), None)
        finally:
            fake_workers.stop_posing()

    def _opaque_fields(self) -> list[str]:
        """Returns the paths of the values that could not be hashed, in the first few samples."""
        opaque = set()
        for sample in self._passes[0].samples[:_SAMPLES_SHOWING_FIELDS]:
            for name, value in sample.values.items():
                if value == fields.OPAQUE:
                    opaque.add(name)
        return sorted(opaque)

    def _find_cache(self, sizes_before: dict[str, int]) -> str | None:
        """Returns the path of a container in which the dataset seems to cache its samples, or None.

        Such a container has grown by about one entry for each distinct sample, however often each was read.
        """
        if self._is_stream:
            return None
        keys = set()
        for sample in self._passes[0].samples:
            _, place = sample.key
            if place != COLLATED:
                keys.add(sample.key)
        distinct = len(keys)
        for path, size in attributes.container_sizes(self._dataset).items():
            growth = size - sizes_before.get(path, size)
            if max(2, distinct / 2) <= growth <= distinct:
                return path
        return None
