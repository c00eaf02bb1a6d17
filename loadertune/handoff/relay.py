"""Times one contender: real producer processes, with the trial process as their consumer.

A producer needs a credit for each batch, so the consumer sets how many are in flight: one for latency, a few
for the rate that can be sustained, and up to the cap to see the backlog grow.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from loadertune.handoff.links import Envelope, Link, QueueLink, RingLink
from loadertune.handoff.model import Backlog, Copy, TimeContender, Timing
from loadertune.handoff.payload import Payload
from loadertune.machine import processes
from loadertune.protocol.messages import Heartbeat, SendHeartbeat

_FEWEST, _MOST = 7, 400  # messages for a latency


@dataclass
class _Control:
    ready: Any
    credits: Any
    interval: Any  # seconds between one producer's batches; 0 is flat out
    made: Any  # a count for each producer


def _produce(
    number: int, request: TimeContender, link: Link, control: _Control, path: Path, cores: list[int] | None
) -> None:
    os.environ["TMPDIR"] = str(path.parent)  # torch_shm_manager leaves a folder if we are killed as it starts
    processes.set_affinity(cores)
    torch.set_num_threads(request.contender.threads)
    payload = Payload(path, request.contender.device)
    link.open_producer()
    control.ready.release()
    due = 0.0
    for count in itertools.count():
        control.credits.acquire()
        if interval := control.interval.value:
            due = due + interval if due else time.perf_counter() + interval * number / request.producers
            time.sleep(max(0.0, due - time.perf_counter()))
        label = Envelope(count % 255 + 1, count == 0, payload.others, time.perf_counter())
        tensors = link.make(payload, label)
        label.made = time.perf_counter()
        control.made[number] += 1
        link.put(label, tensors)
        del tensors


def _context() -> Any:
    """Never fork: a process forked after a parallel torch operation hangs in its own first one."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["torch", __name__])
    return multiprocessing.get_context("forkserver")


def _placed(request: TimeContender, cores: list[int] | None) -> list[list[int] | None]:
    """The consumer's cores, then each producer's."""
    placement = request.contender.placement
    if placement == "anywhere" or not cores:
        return [cores] * (request.producers + 1)
    others = cores[1:] if placement == "apart" else cores[:1]
    return [cores[:1], *([others[n % len(others)]] for n in range(request.producers))]


class Relay:
    def __init__(self, request: TimeContender, path: Path, heartbeat: SendHeartbeat) -> None:
        self._request, self._path, self._heartbeat = request, path, heartbeat
        self._payload = Payload(path, request.contender.device)
        self._depth = min(request.most_in_flight, 2 * request.producers + 2)
        context, way = _context(), request.contender.way
        self._context = context
        queued, is_ring = max(1, self._depth - request.producers), way == "ring"
        self._link: Link = (
            RingLink(context, self._depth, self._payload) if is_ring else QueueLink(way, context, queued)
        )
        interval, made = context.RawValue("d", 0.0), context.RawArray("q", request.producers)
        self._control = _Control(context.Semaphore(0), context.Semaphore(0), interval, made)
        self._received = 0
        self._alive = Heartbeat()

    def run(self) -> Timing:
        request, cores = self._request, processes.allowed_cores()
        own, *theirs = _placed(request, cores)
        producers = []
        try:
            for number, placed in enumerate(theirs):
                arguments = number, request, self._link, self._control, self._path, placed
                producer = self._context.Process(target=_produce, args=arguments, daemon=True)
                producer.start()
                producers.append(producer)
            self._alive = Heartbeat(tuple(producer.pid for producer in producers))
            self._heartbeat(replace(self._alive, starting=True))
            for _ in producers:
                self._control.ready.acquire()
            processes.set_affinity(own)
            timing = replace(self._one_at_a_time(), sustained=self._sustained())
            return replace(timing, backlog=self._overloaded(timing)) if request.overload else timing
        finally:
            processes.set_affinity(cores)
            for producer in producers:
                producer.kill()  # draining a backlog would take longer than making it
            for producer in producers:
                producer.join()
            processes.remove_shared_files(self._alive.workers)

    def _grant(self, credits: int) -> None:
        for _ in range(credits):
            self._control.credits.release()

    def _consume(self) -> tuple[Envelope, float]:
        label, parts = self._link.get()
        self._payload.check(parts, label.stamp)
        read = time.perf_counter()
        self._link.release(label)
        self._received += 1
        self._heartbeat(self._alive)
        return label, read

    def _one_at_a_time(self) -> Timing:
        def one() -> tuple[Envelope, float]:
            self._grant(1)
            return self._consume()

        first, first_read = one()
        for _ in range(self._depth - 1):  # every slot's pages have been touched after this
            one()
        seen: list[tuple[Envelope, float]] = []
        end = time.perf_counter() + self._request.seconds * self._request.overload  # else only a warm-up
        while len(seen) < _FEWEST or (len(seen) < _MOST and time.perf_counter() < end):
            label, read = one()
            seen += [] if label.is_first else [(label, read)]
        whole = statistics.median(read - label.began for label, read in seen)
        return Timing(
            self._request.contender,
            whole_seconds=whole,
            transfers=tuple(round(read - label.made, 7) for label, read in seen),
            set_up_seconds=max(0.0, first_read - first.began - whole),
            before_put=_usual([label.before_put for label, _ in seen]),
            in_queue=_usual([label.in_queue for label, _ in seen]),
        )

    def _sustained(self) -> float:
        """From an empty queue to an empty one, so that no head start counts."""
        began, before = time.perf_counter(), self._received
        self._grant(self._depth)
        while self._consume()[1] < began + self._request.seconds:
            self._grant(1)
        for _ in range(self._depth - 1):
            self._consume()
        return (self._received - before) / (time.perf_counter() - began)

    def _overloaded(self, timing: Timing) -> Backlog:
        request, rate = self._request, self._request.rate
        if rate and rate * request.seconds < 4 and rate < timing.sustained / 2:
            return Backlog(rate, 0.0, 0.0)  # each is read long before the next is due
        self._control.interval.value = request.producers / rate if rate else 0.0
        began, before = time.perf_counter(), self._received
        self._grant(request.most_in_flight)
        full = request.most_in_flight - request.producers
        waits: list[float] = []
        reads, backlog = [began], 0
        while len(waits) < 2 or (reads[-1] < began + 2 * request.seconds and backlog < full):
            label, read = self._consume()
            self._grant(1)
            waits.append(read - label.made)
            reads.append(read)
            backlog = sum(self._control.made) - self._received
        bounded = request.contender.way in ("bounded", "ring")
        return Backlog(
            delivered=(self._received - before - 1) / (reads[-1] - reads[1]),
            growth=backlog / (reads[-1] - began) if backlog > self._depth and not bounded else 0.0,
            capped=full <= self._depth and not bounded,
            wait_seconds=max(0.0, statistics.median(waits[-5:]) - statistics.median(timing.transfers)),
        )


def _usual(copies: list[Copy]) -> Copy:
    return Copy(statistics.median_low(c.bytes for c in copies), statistics.median(c.seconds for c in copies))
