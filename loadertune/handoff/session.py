"""Runs `loadertune handoff` from the supervisor.

It decides which contenders are timed and in which order, so that the most useful figures exist if the budget
ends early. It also limits each one's backlog, so that timing it cannot exhaust the machine.
"""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from loadertune.errors import LoadertuneError
from loadertune.handoff import model
from loadertune.handoff.model import Batch, Contender, Handoff, HandoffOptions, Timing, Way
from loadertune.handoff.table import fastest_way, name_of
from loadertune.machine import processes
from loadertune.machine.resources import Resources
from loadertune.machine.rules import rules_for
from loadertune.protocol.messages import Answer, Request, Waits
from loadertune.remedies.by_value import BLOCK_BYTES
from loadertune.results import Failure, Machine
from loadertune.results.workload import PAGE_BYTES, SMALL_TENSOR_BYTES
from loadertune.supervisor.processes.launcher import LocalLauncher, answer_or_raise
from loadertune.supervisor.processes.output import Echo
from loadertune.units import format_bytes
from loadertune.version import VERSION

_SERVER = "loadertune.handoff.server"
_PHASE_SHARE = 0.008  # Each phase of a contender's timing takes this share of the budget.
_USUAL_CAP = 2 << 30  # Without --max-memory, a backlog may take this many bytes, or 8 batches if more.
_MOST_IN_FLIGHT = 4096
_PRODUCER_BYTES = 64 << 20  # An idle producer process takes about this much memory.
_USABLE_SHARED_MEMORY = 0.8  # A backlog may fill this share of the free shared memory.
_SPARE_DESCRIPTORS = 64  # This many open files are left for other things than batches.
_PATIENCE_IN_COPIES = 100  # A batch is expected within the time of this many plain copies.
_COPY_SECONDS_IF_UNKNOWN = 0.1
# These ways are a plain Queue but for a call of share_memory_(), so their backlog is not measured.
_SHARING_ONLY: tuple[Way, ...] = ("shared-whole", "shared-slices")


def measure(options: HandoffOptions, announce: Callable[[str], None], echo: Echo | None) -> Handoff:
    """Times each way to send a batch between processes. `announce` is told of each step.

    A KeyboardInterrupt after the batch has been built gives the result so far, marked `interrupted`.
    """
    default_context = rules_for(None, None).default
    machine = Resources().machine(default_context, None)
    if options.producers * _PRODUCER_BYTES > machine.memory_free / 2:
        raise LoadertuneError(
            f"{options.producers:,} producers would not fit in the {format_bytes(machine.memory_free)} that"
            " is free. Lower --producers."
        )
    with contextlib.closing(LocalLauncher(echo, server=_SERVER)) as launcher:
        session = _Session(options, machine, launcher, announce)
        try:
            session.run()
        except KeyboardInterrupt:
            return replace(session.result, interrupted=True)
        return session.result


def most_in_flight(way: Way, batch: Batch, machine: Machine, cap: int) -> tuple[int, str]:
    """Returns how many batches may be made but not yet read, and the resource that limits that number.

    The limit keeps a timing from exhausting memory, shared memory or open files.

    `cap` is the most bytes that those batches may take.
    """
    limits = [(min(_MOST_IN_FLIGHT, cap // batch.held_bytes), "--max-memory")]
    segments = _shared_segments(way, batch)
    if segments and machine.shared_memory_free is not None:
        shared_bytes = sum(batch.sizes) + segments * PAGE_BYTES
        count = int(_USABLE_SHARED_MEMORY * machine.shared_memory_free / shared_bytes)
        limits.append((count - 1, "shared memory (--shm-size)"))
    needs_descriptors = segments and machine.platform == "linux" and way not in ("ring", "file-system")
    if needs_descriptors and machine.descriptor_limit:
        count = (machine.descriptor_limit - _SPARE_DESCRIPTORS) // segments
        limits.append((count - 2, "open files (ulimit -n)"))
    return min(limits)


def _shared_segments(way: Way, batch: Batch) -> int:
    """Returns how many separate pieces of shared memory one batch takes when it is sent in this way.

    On Linux, each piece may hold a file descriptor. "arrays" are pickled and take none, and "by-value" packs
    small tensors into common blocks.
    """
    if way == "arrays":
        return 0
    if way == "by-value":
        small = [size for size in batch.sizes if size <= SMALL_TENSOR_BYTES]
        large_tensors = len(batch.sizes) - len(small)
        blocks = math.ceil(sum(small) / BLOCK_BYTES)
        return large_tensors + blocks
    return len(batch.sizes)


def _priority(way: Way) -> int:
    """Returns a sort key for a way of sending, so that the most useful are timed before time runs out.

    The plain Queue and the ring of shared buffers come first, since the advice rests on them. Those that only
    add `share_memory_()` to a Queue come last.
    """
    if way in ("queue", "ring"):
        return 0
    if way in _SHARING_ONLY:
        return 2
    return 1


class _Session:
    """One run of `loadertune handoff`. Its `result` is complete up to the latest measurement at all times."""

    def __init__(
        self, options: HandoffOptions, machine: Machine, launcher: LocalLauncher, announce: Echo
    ) -> None:
        """Starts the child process that takes the timings, and has it build the batch.

        It also works out how much memory unread batches may take. The time budget begins only after that.
        """
        self._options = options
        self._launcher = launcher
        self._announce = announce
        self._process = launcher.start()

        announce("Building the batch")
        room = min(machine.memory_free // 3, options.max_memory or sys.maxsize)
        # Each process holds the original, a batch in hand and up to two pickled copies.
        copies = 4 * (options.producers + 1)
        request = model.Prepare(options.batch, most_bytes=room // (copies + 1))
        answer = self._process.ask(request, math.inf)
        prepared = answer_or_raise(answer, "While building the batch")
        self._prepared = prepared

        batch_bytes = prepared.batch.bytes
        wanted_cap = options.max_memory or max(_USUAL_CAP, 8 * batch_bytes)
        self._cap = min(room - copies * batch_bytes, wanted_cap)
        self._deadline = time.monotonic() + options.budget_seconds
        self._phase_seconds = _PHASE_SHARE * options.budget_seconds
        machine = replace(machine, torch=prepared.torch, accelerator=prepared.accelerator)
        self.result = Handoff(
            model.HANDOFF_SCHEMA, "handoff", VERSION, machine, prepared.batch, options.producers, options.rate
        )

    def run(self) -> None:
        """Times each way to send the batch, then some variants, and then copies to the GPU.

        The variants have more threads or fixed cores. If time is left, the ways and the variants are timed
        again.
        """
        began = time.monotonic()
        ways = sorted(get_args(Way), key=_priority)
        contenders = [Contender(way) for way in ways]
        self._round(contenders)
        variants = self._variants()
        self._round(variants)
        self._time_the_device()

        # A second round, with the ways in reverse order, evens out a machine whose speed drifts.
        seconds_for_each = (time.monotonic() - began) / len(self.result.timings)
        self._round([*reversed(contenders), *variants], reserve=3 * seconds_for_each)

    def _variants(self) -> list[Contender]:
        """Returns set-ups to time with more threads or fixed cores, for a Queue and for the fastest way."""
        threads = max(2, round(self.result.machine.cpus))
        ways: list[Way] = ["queue"]
        fastest = fastest_way(self.result)
        if fastest is not None and fastest != "queue":
            ways.append(fastest)
        variants = []
        for way in ways:
            variants.append(Contender(way, threads=threads))
            variants.append(Contender(way, placement="apart"))
            variants.append(Contender(way, placement="together"))
        return variants

    def _round(self, contenders: list[Contender], reserve: float = -math.inf) -> None:
        """Times a plain memory copy and then each of these ways of sending, and adds that to the result.

        It stops once less than `reserve` seconds of the budget are left. By default it never stops, so each
        contender gets an entry, if only one that says why it was not measured.
        """
        copy_seconds = self._ask(model.TimeCopy(self._phase_seconds / 2))
        if isinstance(copy_seconds, float):
            self.result = replace(self.result, copy_seconds=(*self.result.copy_seconds, copy_seconds))
        for contender in contenders:
            if time.monotonic() + reserve > self._deadline:
                return
            if not self._failed_before(contender):
                timing = self._time(contender)
                self.result = replace(self.result, timings=(*self.result.timings, timing))

    def _failed_before(self, contender: Contender) -> bool:
        """Returns True if this way of sending could not be measured earlier, and so is not worth retrying."""
        return any(timing.contender == contender and timing.not_measured for timing in self.result.timings)

    def _time_the_device(self) -> None:
        """Times copies to the accelerator, if there is one. With CUDA, it also times sending GPU tensors."""
        if self._prepared.accelerator:
            self._announce("Running copies to the device")
            answer = self._ask(model.TimeDevice(2 * self._phase_seconds))
            if isinstance(answer, model.DeviceCopies):
                self.result = replace(self.result, device=answer)
            else:
                self.result = replace(self.result, device_not_measured=answer.message)
        if self._prepared.accelerator == "cuda":
            self._round([Contender("queue", device="cuda"), Contender("ring", device="cuda")])

    def _why_inapplicable(self, contender: Contender) -> str | None:
        """Returns why this way of sending makes no sense for this batch or machine, or else None."""
        if contender.way == "by-value" and min(self.result.batch.sizes) > SMALL_TENSOR_BYTES:
            return f"no tensor is {format_bytes(SMALL_TENSOR_BYTES)} or less"
        if contender.way == "file-system" and not self._prepared.has_two_strategies:
            return "Queue uses it on this platform"
        if contender.placement != "anywhere":
            cores = processes.allowed_cores()
            if not cores:
                return "this platform has no affinity"
            if len(cores) < 2:
                return "only one core is allowed"
        return None

    def _time(self, contender: Contender) -> Timing:
        """Has the child process time one way of sending the batch. If it cannot, the timing says why.

        With `overload`, it also measures how unread batches pile up. That is left out for variants with other
        threads, cores or devices, and for ways that only add `share_memory_()` to a Queue.
        """
        reason = self._why_inapplicable(contender)
        if reason is not None:
            return Timing(contender, not_measured=reason)
        most, resource = most_in_flight(contender.way, self.result.batch, self.result.machine, self._cap)
        if most < 1:
            return Timing(contender, not_measured=f"too little {resource}")

        self._announce(f"Running {name_of(contender)}")
        is_a_variant = contender != Contender(contender.way)
        request = model.TimeContender(
            contender,
            producers=self._options.producers,
            seconds=self._phase_seconds,
            most_in_flight=most,
            overload=not is_a_variant and contender.way not in _SHARING_ONLY,
            rate=self._options.rate,
        )
        answer = self._ask(request)
        if isinstance(answer, Failure):
            return Timing(contender, not_measured=answer.message)
        return answer

    def _ask(self, request: Request[Answer]) -> Answer | Failure:
        """Sends a request to the child process that takes the timings, and returns its answer or failure.

        A process that has died is restarted first. The time of a plain copy of the batch sets how long a
        silence counts as a hang.
        """
        if time.monotonic() > self._deadline:
            return Failure("out-of-time", "the budget ended first")
        if not self._process.alive:
            self._process = self._launcher.start()
        copy_seconds = _COPY_SECONDS_IF_UNKNOWN
        if self.result.copy_seconds:
            copy_seconds = statistics.median(self.result.copy_seconds)
        waits = Waits(_PATIENCE_IN_COPIES * copy_seconds)
        return self._process.ask(request, self._deadline, waits)
