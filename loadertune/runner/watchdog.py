"""Tells a hung host from a slow one, and stops one that would exhaust memory."""

import time
from dataclasses import dataclass

from loadertune.model.messages import Beat
from loadertune.model.trial import JOIN_TIMEOUT, Failure
from loadertune.model.units import format_seconds
from loadertune.system import processes
from loadertune.system.allowance import Allowance

_DEADLOCK_SECONDS = 3.0
_IDLE_SECONDS = 2 * JOIN_TIMEOUT + 2  # longer than any wait of torch's own
_BUSY_SECONDS = 20.0
_STARTING_SECONDS = 120.0
_WAKINGS_A_SECOND = 1.5  # an idle worker wakes every 5 s
_LEAST_FREE_MEMORY = 256 << 20


@dataclass(frozen=True)
class Patience:
    deadline: float  # on time.monotonic(); the budget's end
    batch_seconds: float | None = None  # the longest that one batch should take; None never gives up
    start_seconds: float = 0.0  # expected on top, before an epoch's first batch


class Watchdog:
    def __init__(self, host: int, born: float, patience: Patience, allowance: Allowance) -> None:
        self.beat = Beat(starting=True)
        self._host, self._born, self._patience, self._allowance = host, born, patience, allowance
        self._heard = self._worked = self._looked = time.monotonic()
        self._cpu_seconds, self._wakings = 0.0, 0
        self._reserve = min(_LEAST_FREE_MEMORY, allowance.memory()[1] // 10)

    def hear(self, beat: Beat) -> None:
        self.beat = beat
        self._heard = self._worked = time.monotonic()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def verdict(self) -> Failure | None:
        now = time.monotonic()
        if now > self._patience.deadline:
            return Failure("out-of-time", "the budget ended first")
        if self._allowance.memory()[1] < self._reserve:
            return Failure("out-of-memory", "stopped just before memory ran out")
        expected = self._patience.batch_seconds
        if expected is None or self.silence < 1 or now - self._looked < 0.5:
            return None  # looking costs CPU, so it waits until nothing is being timed
        cpu_seconds = processes.cpu_seconds_of(p.pid for p in processes.family(self._host, self._born))
        wakings, interval = processes.wakings_of(self.beat.workers), now - self._looked
        # A worker that fills a shuffle buffer from slow storage uses next to no CPU, but keeps waking.
        fills = self.beat.starting and wakings - self._wakings > _WAKINGS_A_SECOND * interval * len(
            self.beat.workers
        )
        if fills or abs(cpu_seconds - self._cpu_seconds) > 0.1 * interval:
            self._worked = now
        self._cpu_seconds, self._wakings, self._looked = cpu_seconds, wakings, now
        stuck = self.beat.workers and processes.look_deadlocked(self.beat.workers)
        idle_limit = max(_DEADLOCK_SECONDS if stuck else _IDLE_SECONDS, 4 * expected)
        busy_limit = max(_STARTING_SECONDS if self.beat.starting else _BUSY_SECONDS, 20 * expected)
        start = 2 * self._patience.start_seconds if self.beat.starting and not stuck else 0.0
        if now - self._worked > idle_limit + start or self.silence > busy_limit + start:
            doing = ", while workers waited on a lock" if stuck else ""
            return Failure("hang", f"no batch came for {format_seconds(self.silence)}{doing}")
        return None
