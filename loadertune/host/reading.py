"""Reads a little data under one setting and hashes it. `diagnose.data` judges what was read."""

import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadertune.host import attributes, fields, internals, order, seeds, witness
from loadertune.host.starts import StartTimer
from loadertune.host.subject import Subject
from loadertune.host.threads import thread_controls
from loadertune.host.witness import Step, Testimony, Witness
from loadertune.model.messages import Beat, Read
from loadertune.model.reading import Pass, Reading
from loadertune.model.workload import BatchShape

_GROUP_SIZES = (1, 4, 4, 4, 4, 4, 4)  # the first is small, for datasets that take seconds a sample
_STREAM_GROUP = 4
_GLANCE_SECONDS = 0.25
_THREADED = 1.3

# The first is unpinned, in case the dataset seeds a generator of its own on first use.
# Most telling first, since a slow dataset gets only the beginning. Pinned reads are compared with
# the reference. Unpinned ones repeat a group, to show whether its random fields repeat too.
_PLAN = (
    *[(0, False), (0, True), (0, True), (0, False), (0, False), (1, True), (1, False), (1, False), (2, True)],
    *[(1, True), (1, False), (1, False), (3, True), (2, True), (4, True), (5, True), (6, True)],
    *[(1, False)] * 5,
    *[(3, True), (4, True), (5, True), (6, True)],
)


def fixed_groups(subject: Subject, folder: Path) -> list[Any]:
    """The indices that every host of this run checks, drawn once from the loader's own sampler."""
    path = folder / "indices.pickle"
    if not path.exists():
        loader = subject.loader
        groups = subject.indices.spread(len(_GROUP_SIZES))
        if loader.batch_sampler is not None:
            batches = zip(itertools.cycle(map(list, groups)), _GROUP_SIZES)
            groups = [
                (batch[n % len(batch) :] + batch)[: min(size, len(batch))]
                for n, (batch, size) in enumerate(batches)
            ]
        path.write_bytes(pickle.dumps(groups))
    return list(pickle.loads(path.read_bytes()))


class ReadRun:
    def __init__(self, subject: Subject, request: Read, folder: Path, beat: Callable[[Beat], None]) -> None:
        self._subject, self._request, self._beat = subject, request, beat
        self._dataset, self._collate_fn = subject.loader.dataset, subject.loader.collate_fn
        self._stream = subject.workload.stream
        self._wave = max(1, request.settings.num_workers)
        self._groups = [] if self._stream else fixed_groups(subject, folder)
        self._epoch_setters = attributes.with_set_epoch(self._dataset, self._collate_fn)
        self._iterator: Any = None
        self._stop: Callable[[], bool] = lambda: False
        self._stopped = False
        self._waves_issued = 0
        self._shape = BatchShape()
        self._sample_seconds: list[float] = []
        self._garbled: set[str] = set()
        self._timer = StartTimer(request.settings) if request.times_start else None

    def run(self, paste: Callable[[], dict[str, Any]]) -> Reading:
        request, loader, threads = self._request, self._loader(paste()), torch.get_num_threads()
        sizes = attributes.container_sizes(self._dataset) if request.is_reference else {}
        passes: list[Pass] = []
        start = None
        began, cpu_began = time.perf_counter(), time.process_time()
        try:
            if not request.settings.num_workers:
                torch.set_num_threads(1)  # as in a worker: another count rounds sums differently
            for epoch in request.epochs:
                if request.end_by_posing and len(passes) == 1:
                    self._read_an_empty_share()
                passes.append(self._pass(loader, epoch, passes))
                if self._timer:
                    start = self._timer.stop(self._iterator, self._stream)
                if not request.settings.persistent_workers:
                    internals.abandon(self._iterator)
                    loader = self._loader(paste())
        finally:
            internals.abandon(self._iterator)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            self._set_epoch(0)
        cores_busy = (time.process_time() - cpu_began) / (time.perf_counter() - began)
        everything = attributes.walk(self._dataset, self._collate_fn)
        return Reading(
            request.settings,
            passes,
            garbled=sorted(self._garbled),
            opaque=sorted(
                {f for s in passes[0].samples[:8] for f, v in s.values.items() if v == fields.OPAQUE}
            ),
            generators={
                path: kind for path, thing in everything if (kind := attributes.generator_kind(thing))
            },
            sets_epoch=list(self._epoch_setters),
            batch=self._shape,
            sample_seconds=self._mean_sample_seconds(),
            cache=self._cache(sizes, passes[0]) if request.is_reference else None,
            threaded=not request.settings.num_workers and cores_busy > _THREADED,
            thread_controls=thread_controls(),
            start=start,
        )

    def _loader(self, keywords: dict[str, Any]) -> internals.Loader:
        theirs = self._subject.loader
        batched = theirs.batch_sampler is not None
        keywords = {"worker_init_fn": theirs.worker_init_fn, **keywords, "pin_memory": False}
        keywords.pop("in_order", None)
        if self._request.pose_among:
            keywords["worker_init_fn"] = witness.Pose(self._request.pose_among, keywords["worker_init_fn"])
        in_host = None if keywords["num_workers"] else self._dataset
        if keywords["num_workers"]:
            keywords["persistent_workers"] = True  # so that we end them, and pay for no slow shutdown
        batch_size = (self._subject.workload.batch_size or _STREAM_GROUP) if batched else 1
        collate_fn = Witness(self._collate_fn, batched, batch_size, self._stream, in_host)
        stand_in: Any = {} if self._stream else {"sampler": [0]}
        loader = DataLoader(
            self._dataset, 1 if batched else None, collate_fn=collate_fn, **stand_in, **keywords
        )
        internals.set_index_sampler(loader, order.Tap(None, self._cues))
        return loader

    def _waves(self) -> Iterator[list[tuple[Step, Any]]]:
        """What each worker fetches next."""
        if self._stream:
            for number in itertools.count():
                batched = self._subject.loader.batch_sampler is not None
                index = [None] * (_STREAM_GROUP if number > 1 else 1) if batched else None
                yield [
                    (Step(first=number == 0, carry=number < 2 and not w), index) for w in range(self._wave)
                ]
        for number, (group, pinned) in enumerate(_PLAN):
            wave = []
            for worker in range(self._wave):
                # Workers that fetched the same record at once would hide a race for it.
                own = 1 + (group - 1 + worker) % (len(_GROUP_SIZES) - 1) if pinned and group else group
                own = min(own, len(self._groups) - 1)
                wave.append(
                    (Step(own, pinned, number == 0, number in (0, 5) and not worker), self._groups[own])
                )
            yield wave

    def _cues(self) -> Iterator[Any]:
        for number, wave in enumerate(self._waves()):
            self._waves_issued = number
            if self._stop():
                self._stopped = True
                return
            for step, index in wave:
                if self._request.settings.num_workers:
                    yield internals.CallWhenUnpickled(witness.begin, step, index)
                else:
                    yield witness.begin(step, index)

    def _pass(self, loader: internals.Loader, epoch: int, earlier: list[Pass]) -> Pass:
        self._set_epoch(epoch)
        host_state = attributes.state_of(self._dataset, self._collate_fn)
        seen = Pass(epoch, [], complete=False, seconds=0.0, host_state=host_state)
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
            glanced = (
                elapsed > min(_GLANCE_SECONDS, self._request.seconds) and len(seen.samples) >= 16 * self._wave
            )
            return (glanced or elapsed > self._request.seconds) and not self._must_finish(
                earlier, seen, generators
            )

        self._stop, self._stopped = stop, False
        self._beat(Beat(starting=True))
        if self._request.pose_among:
            loader.timeout = self._request.seconds + self._request.start_seconds
        self._iterator = iterator = self._timer.start(loader) if self._timer else iter(loader)
        generators = self._global_state()  # iter() has just drawn a seed of its own
        pids = internals.worker_pids(iterator)
        self._beat(Beat(pids, starting=True))
        for testimony in iterator:
            if self._timer and not began:
                self._timer.first_batch(iterator, testimony.sample_seconds)
            began = began or time.perf_counter()  # a first sample may compile, connect or open
            self._beat(Beat(pids))
            self._note(testimony, seen)
            carried += [testimony.carried] if testimony.carried else []
        for batch, sent in carried:  # only now: a worker may have gone on writing to it
            received = fields.hashes_of(batch)
            self._garbled |= {f"batch{path}" for path in sent if received.get(path, sent[path]) != sent[path]}
        seconds = time.perf_counter() - began if began else 0.0
        return replace(seen, complete=not self._stopped, seconds=seconds)

    def _must_finish(self, earlier: list[Pass], seen: Pass, generators: bytes) -> bool:
        """Only two whole epochs tell which fields of a shuffled or noisy stream are stable."""
        if not self._request.is_reference or len(earlier) != 1 or not earlier[0].complete:
            return False
        same_so_far = all(
            a.values == b.values for a, b in zip(seen.samples, earlier[0].samples, strict=False)
        )
        return not same_so_far or generators != self._global_state()

    @staticmethod
    def _global_state() -> bytes:
        python, numpy, pytorch = seeds.states()
        return pickle.dumps((python, numpy, pytorch.numpy()))

    def _note(self, testimony: Testimony, seen: Pass) -> None:
        seen.samples.extend(testimony.samples)
        if testimony.state is not None:
            seen.states[testimony.worker] = testimony.state
        self._shape = self._shape.widened(testimony.shape)
        self._sample_seconds.append(testimony.sample_seconds)

    def _mean_sample_seconds(self) -> float:
        warm = self._sample_seconds[self._wave :] or self._sample_seconds
        return sum(warm) / max(1, len(warm))

    def _set_epoch(self, epoch: int) -> None:
        for owner in self._epoch_setters.values():
            owner.set_epoch(epoch)

    def _read_an_empty_share(self) -> None:
        internals.pose_as_one_of(self._request.end_by_posing, self._dataset)
        try:
            with attributes.only_counters_kept(self._dataset):
                next(iter(self._dataset), None)
        finally:
            internals.pose_as_one_of(None)

    def _cache(self, before: dict[str, int], first: Pass) -> str | None:
        """A container that grew by about one entry for each distinct sample, though most were read often."""
        distinct = len({sample.key for sample in first.samples if sample.key[1] >= 0})
        grown = {
            path: size - before.get(path, size)
            for path, size in attributes.container_sizes(self._dataset).items()
        }
        caches = (path for path, growth in grown.items() if max(2, distinct / 2) <= growth <= distinct)
        return None if self._stream else next(caches, None)
