"""Which contenders are timed, in which order, and how much each may hold."""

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
_PHASE_SHARE = 0.008  # of the budget
_USUAL_CAP = 2 << 30
_MOST_IN_FLIGHT = 4096
_PRODUCER_BYTES = 64 << 20
_SHARING_ONLY: tuple[Way, ...] = ("shared-whole", "shared-slices")  # otherwise they are a plain Queue


def measure(options: HandoffOptions, announce: Callable[[str], None], echo: Echo | None) -> Handoff:
    """A KeyboardInterrupt once the batch is made gives what there is, marked `interrupted`."""
    machine = Resources().machine(rules_for(None, None).default, None)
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
    """How many batches the backlog may hold, and what limits that."""
    sizes = batch.sizes
    shared = len(sizes)
    if way == "arrays":
        shared = 0
    elif way == "by-value":
        small = [size for size in sizes if size <= SMALL_TENSOR_BYTES]
        blocks = math.ceil(sum(small) / BLOCK_BYTES)
        shared += blocks - len(small)
    limits = {"--max-memory": min(_MOST_IN_FLIGHT, cap // batch.held_bytes)}
    if shared and machine.shared_memory_free is not None:
        size = sum(sizes) + shared * PAGE_BYTES
        limits["shared memory (--shm-size)"] = int(0.8 * machine.shared_memory_free / size) - 1
    needs_descriptors = shared and machine.platform == "linux" and way not in ("ring", "file-system")
    if needs_descriptors and machine.descriptor_limit:
        limits["open files (ulimit -n)"] = (machine.descriptor_limit - 64) // shared - 2
    return min((count, name) for name, count in limits.items())


class _Session:
    def __init__(
        self, options: HandoffOptions, machine: Machine, launcher: LocalLauncher, announce: Echo
    ) -> None:
        self._options, self._launcher, self._announce = options, launcher, announce
        self._process = launcher.start()
        room = min(machine.memory_free // 3, options.max_memory or sys.maxsize)
        announce("Building the batch")
        # Each process holds the original, a batch in hand and up to two pickled copies.
        copies = 4 * (options.producers + 1)
        answer = self._process.ask(model.Prepare(options.batch, room // (copies + 1)), math.inf)
        self._prepared = prepared = answer_or_raise(answer, "While building the batch")
        size = prepared.batch.bytes
        self._cap = min(room - copies * size, options.max_memory or max(_USUAL_CAP, 8 * size))
        self._deadline = time.monotonic() + options.budget_seconds
        self._phase_seconds = _PHASE_SHARE * options.budget_seconds
        machine = replace(machine, torch=prepared.torch, accelerator=prepared.accelerator)
        self.result = Handoff(
            model.HANDOFF_SCHEMA, "handoff", VERSION, machine, prepared.batch, options.producers, options.rate
        )

    def run(self) -> None:
        began = time.monotonic()
        # What the advice rests on comes first, in case the budget ends.
        ways = sorted(get_args(Way), key=lambda way: (way not in ("queue", "ring"), way in _SHARING_ONLY))
        contenders = [Contender(way) for way in ways]
        self._round(contenders)
        variants = self._variants()
        self._round(variants)
        self._time_the_device()
        each = (time.monotonic() - began) / len(self.result.timings)
        self._round([*contenders[::-1], *variants], reserve=3 * each)  # again, to even out a drifting machine

    def _variants(self) -> list[Contender]:
        threads = max(2, round(self.result.machine.cpus))
        return [
            variant
            for way in dict.fromkeys(("queue", fastest_way(self.result) or "queue"))
            for variant in (
                Contender(way, threads),
                Contender(way, 1, "apart"),
                Contender(way, 1, "together"),
            )
        ]

    def _round(self, contenders: list[Contender], reserve: float = -math.inf) -> None:
        if isinstance(seconds := self._ask(model.TimeCopy(self._phase_seconds / 2)), float):
            self.result = replace(self.result, copy_seconds=(*self.result.copy_seconds, seconds))
        for contender in contenders:
            if time.monotonic() + reserve > self._deadline:
                return
            if not any(t.contender == contender and t.not_measured for t in self.result.timings):
                timing = self._time(contender)
                self.result = replace(self.result, timings=(*self.result.timings, timing))

    def _time_the_device(self) -> None:
        if self._prepared.accelerator:
            self._announce("Running copies to the device")
            answer = self._ask(model.TimeDevice(2 * self._phase_seconds))
            if isinstance(answer, model.DeviceCopies):
                self.result = replace(self.result, device=answer)
            else:
                self.result = replace(self.result, device_not_measured=answer.message)
        if self._prepared.accelerator == "cuda":
            self._round([Contender("queue", device="cuda"), Contender("ring", device="cuda")])

    def _obstacle(self, contender: Contender) -> str | None:
        cores = processes.allowed_cores()
        if contender.way == "by-value" and min(self.result.batch.sizes) > SMALL_TENSOR_BYTES:
            return f"no tensor is {format_bytes(SMALL_TENSOR_BYTES)} or less"
        if contender.way == "file-system" and not self._prepared.has_two_strategies:
            return "Queue uses it on this platform"
        if contender.placement != "anywhere" and len(cores or ()) < 2:
            return "only one core is allowed" if cores else "this platform has no affinity"
        return None

    def _time(self, contender: Contender) -> Timing:
        options = self._options
        most, limit = most_in_flight(contender.way, self.result.batch, self.result.machine, self._cap)
        if reason := self._obstacle(contender) or (f"too little {limit}" if most < 1 else None):
            return Timing(contender, not_measured=reason)
        self._announce(f"Running {name_of(contender)}")
        overload = contender == Contender(contender.way) and contender.way not in _SHARING_ONLY
        request = model.TimeContender(
            contender, options.producers, self._phase_seconds, most, overload, options.rate
        )
        answer = self._ask(request)
        return Timing(contender, not_measured=answer.message) if isinstance(answer, Failure) else answer

    def _ask(self, request: Request[Answer]) -> Answer | Failure:
        if time.monotonic() > self._deadline:
            return Failure("out-of-time", "the budget ended first")
        if not self._process.alive:
            self._process = self._launcher.start()
        slowest = 100 * statistics.median(self.result.copy_seconds or (0.1,))
        return self._process.ask(request, self._deadline, Waits(slowest))
