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

# A latency is measured on at least and at most this many batches.
_FEWEST_BATCHES = 7
_MOST_BATCHES = 400
_LARGEST_STAMP = 255  # A stamp must fit in one byte.
_FEWEST_DUE = 4  # If fewer batches than this are due in a phase, a slow rate is not worth running.
_LAST_WAITS = 5  # The wait that a backlog adds is the median of this many final batches.


@dataclass
class _Control:
    """The semaphores and shared values through which the consumer steers its producers."""

    ready: Any  # Each producer releases this semaphore once it has started.
    credits: Any  # A producer acquires this semaphore before it makes a batch.
    interval: Any  # The seconds between one producer's batches, or 0 for flat out.
    made: Any  # The number of batches that each producer has made.


def _produce(
    number: int, request: TimeContender, link: Link, control: _Control, path: Path, cores: list[int] | None
) -> None:
    """Runs as a producer process, which makes batches and sends them to the consumer until it is killed.

    It acquires the semaphore `credits` before each batch, so the consumer decides how many are in flight. If
    an interval is set, it also keeps to that pace.
    """
    # torch_shm_manager leaves a folder behind if we are killed as it starts, so keep that in the run's.
    os.environ["TMPDIR"] = str(path.parent)
    processes.set_affinity(cores)
    torch.set_num_threads(request.contender.threads)
    payload = Payload(path, request.contender.device)
    link.open_producer()
    control.ready.release()

    due = 0.0
    for count in itertools.count():
        control.credits.acquire()
        interval = control.interval.value
        if interval:
            if due:
                due += interval
            else:
                # The producers' first batches are spread evenly over one interval.
                due = time.perf_counter() + interval * number / request.producers
            time.sleep(max(0.0, due - time.perf_counter()))
        envelope = Envelope(
            stamp=count % _LARGEST_STAMP + 1,
            is_first=count == 0,
            others=payload.others,
            began=time.perf_counter(),
        )
        tensors = link.make(payload, envelope)
        envelope.made = time.perf_counter()
        control.made[number] += 1
        link.put(envelope, tensors)
        del tensors  # Free this batch before waiting to make the next.


def _context() -> Any:
    """Returns the multiprocessing context in which producers are started.

    It is never fork, since a process forked after a parallel torch operation hangs in its own first one.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["torch", __name__])
    return multiprocessing.get_context("forkserver")


def _assign_cores(request: TimeContender, cores: list[int] | None) -> list[list[int] | None]:
    """Returns the cores that the consumer may run on, followed by those for each producer."""
    placement = request.contender.placement
    if placement == "anywhere" or not cores:
        return [cores] * (request.producers + 1)
    for_the_consumer = cores[:1]
    for_producers = for_the_consumer
    if placement == "apart":
        for_producers = cores[1:]
    assigned: list[list[int] | None] = [for_the_consumer]
    for number in range(request.producers):
        core = for_producers[number % len(for_producers)]
        assigned.append([core])
    return assigned


class Relay:
    """Times one way of sending batches, by starting producer processes and acting as their consumer."""

    def __init__(self, request: TimeContender, path: Path, heartbeat: SendHeartbeat) -> None:
        """Sets up the queue or the shared buffers that are to be timed. `path` is the file with the batch."""
        self._request = request
        self._path = path
        self._heartbeat = heartbeat
        self._payload = Payload(path, request.contender.device)
        # This many batches in flight are enough to keep the producers and the consumer all busy.
        self._depth = min(request.most_in_flight, 2 * request.producers + 2)
        self._context = _context()
        self._link = self._make_link()
        self._control = _Control(
            ready=self._context.Semaphore(0),
            credits=self._context.Semaphore(0),
            interval=self._context.RawValue("d", 0.0),
            made=self._context.RawArray("q", request.producers),
        )
        self._received = 0
        self._alive = Heartbeat()

    def _make_link(self) -> Link:
        """Returns what carries the batches: a ring of reused shared buffers, or a multiprocessing queue.

        A ring or a bounded queue has room for `_depth` batches in flight.
        """
        way = self._request.contender.way
        if way == "ring":
            return RingLink(self._context, self._depth, self._payload)
        # Each producer holds one batch outside the queue.
        queued = max(1, self._depth - self._request.producers)
        return QueueLink(way, self._context, queued)

    def run(self) -> Timing:
        """Starts the producers, takes the measurements, and then kills the producers and cleans up."""
        request = self._request
        usual_cores = processes.allowed_cores()
        consumer_cores, *producers_cores = _assign_cores(request, usual_cores)
        producers = []
        try:
            for number, cores in enumerate(producers_cores):
                arguments = number, request, self._link, self._control, self._path, cores
                producer = self._context.Process(target=_produce, args=arguments, daemon=True)
                producer.start()
                producers.append(producer)
            pids = tuple(producer.pid for producer in producers)
            self._alive = Heartbeat(pids)
            self._heartbeat(replace(self._alive, starting=True))
            for _ in producers:
                self._control.ready.acquire()
            processes.set_affinity(consumer_cores)

            timing = self._measure_latency()
            timing = replace(timing, sustained=self._measure_sustained_rate())
            if request.overload:
                timing = replace(timing, backlog=self._measure_backlog(timing))
            return timing
        finally:
            processes.set_affinity(usual_cores)
            for producer in producers:
                producer.kill()  # Draining a backlog would take longer than making it did.
            for producer in producers:
                producer.join()
            processes.remove_shared_files(self._alive.workers)

    def _grant(self, credits: int) -> None:
        """Lets the producers make this many more batches."""
        for _ in range(credits):
            self._control.credits.release()

    def _consume(self) -> tuple[Envelope, float]:
        """Receives and checks one batch. Returns its timing record, and when it had been read."""
        envelope, parts = self._link.get()
        self._payload.check(parts, envelope.stamp)
        read_at = time.perf_counter()
        self._link.release(envelope)
        self._received += 1
        self._heartbeat(self._alive)
        return envelope, read_at

    def _request_and_consume(self) -> tuple[Envelope, float]:
        """Has a producer make one batch, and reads it. Returns its timing record, and when it was read."""
        self._grant(1)
        return self._consume()

    def _measure_latency(self) -> Timing:
        """Returns how long batches take to arrive, and what is copied, with only one in flight at a time.

        A producer's first batch also pays for setting up, so it is left out of the medians. `overload` is set
        for the ways of sending whose latency is reported, which are timed for longer.
        """
        first, first_read_at = self._request_and_consume()
        for _ in range(self._depth - 1):  # After this, the pages of every slot have been touched.
            self._request_and_consume()

        # A contender without the overload phase is not in the latency table, so the fewest batches will do.
        end = time.perf_counter()
        if self._request.overload:
            end += self._request.seconds
        envelopes: list[Envelope] = []
        whole_times = []
        transfers = []
        while len(envelopes) < _MOST_BATCHES:
            if len(envelopes) >= _FEWEST_BATCHES and time.perf_counter() >= end:
                break
            envelope, read_at = self._request_and_consume()
            if not envelope.is_first:
                envelopes.append(envelope)
                whole_times.append(read_at - envelope.began)
                transfers.append(round(read_at - envelope.made, 7))

        whole_seconds = statistics.median(whole_times)
        first_seconds = first_read_at - first.began
        return Timing(
            self._request.contender,
            whole_seconds=whole_seconds,
            transfers=tuple(transfers),
            set_up_seconds=max(0.0, first_seconds - whole_seconds),
            before_put=_median_copy([envelope.before_put for envelope in envelopes]),
            in_queue=_median_copy([envelope.in_queue for envelope in envelopes]),
        )

    def _measure_sustained_rate(self) -> float:
        """Returns the batches a second that get through with a few in flight.

        It times from an empty queue to an empty queue, so that no head start counts.
        """
        began = time.perf_counter()
        received_before = self._received
        self._grant(self._depth)
        while True:
            _, read_at = self._consume()
            if read_at >= began + self._request.seconds:
                break
            self._grant(1)
        for _ in range(self._depth - 1):
            self._consume()
        seconds = time.perf_counter() - began
        return (self._received - received_before) / seconds

    def _measure_backlog(self, timing: Timing) -> Backlog:
        """Lets the producers run at the user's rate, or flat out, and returns how unread batches pile up.

        It stops after twice `request.seconds`, or when the backlog reaches the most that may be in flight.
        `timing` has the latency and the sustained rate, which were measured before.
        """
        request = self._request
        rate = request.rate
        if rate and rate * request.seconds < _FEWEST_DUE and rate < timing.sustained / 2:
            # Each batch would be read long before the next is due.
            return Backlog(delivered=rate, growth=0.0, wait_seconds=0.0)
        if rate:
            self._control.interval.value = request.producers / rate

        began = time.perf_counter()
        end = began + 2 * request.seconds
        self._grant(request.most_in_flight)
        largest_backlog = request.most_in_flight - request.producers
        waits = []
        read_times = []
        while True:
            envelope, read_at = self._consume()
            self._grant(1)
            waits.append(read_at - envelope.made)
            read_times.append(read_at)
            backlog = sum(self._control.made) - self._received
            is_over = read_at >= end or backlog >= largest_backlog
            if is_over and len(read_times) >= 2:  # It takes two reads to give a rate.
                break

        can_grow = request.contender.way not in ("bounded", "ring")
        growth = 0.0
        if can_grow and backlog > self._depth:
            growth = backlog / (read_times[-1] - began)
        final_wait = statistics.median(waits[-_LAST_WAITS:])
        usual_transfer = statistics.median(timing.transfers)
        return Backlog(
            delivered=(len(read_times) - 1) / (read_times[-1] - read_times[0]),
            growth=growth,
            wait_seconds=max(0.0, final_wait - usual_transfer),
            capped=can_grow and largest_backlog <= self._depth,
        )


def _median_copy(copies: list[Copy]) -> Copy:
    """Returns a copy with the median size and the median time of these copies."""
    size = statistics.median_low(copy.bytes for copy in copies)
    seconds = statistics.median(copy.seconds for copy in copies)
    return Copy(size, seconds)
