"""Tells a hung trial process from a slow one, and stops one that would exhaust memory."""

import time

from loadertune.machine import processes
from loadertune.machine.resources import Resources
from loadertune.protocol.messages import Heartbeat, Waits
from loadertune.results import Failure
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.units import format_seconds

_DEADLOCK_SECONDS = 3.0
_IDLE_SECONDS = 2 * JOIN_TIMEOUT + 2  # longer than any wait of torch's own
_BUSY_SECONDS = 20.0
_STARTING_SECONDS = 120.0
_WAKEUPS_A_SECOND = 1.5  # an idle worker wakes every 5 s
_LEAST_FREE_MEMORY = 256 << 20


class Watchdog:
    def __init__(self, pid: int, born: float, deadline: float, waits: Waits, resources: Resources) -> None:
        self.heartbeat = Heartbeat(starting=True)
        self._pid, self._born, self._resources = pid, born, resources
        self._deadline, self._waits = deadline, waits
        self._heard = self._worked = self._looked = time.monotonic()
        self._cpu_seconds, self._wakeups = 0.0, 0
        self._reserve = min(_LEAST_FREE_MEMORY, resources.memory()[1] // 10)

    def hear(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self._heard = self._worked = time.monotonic()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def verdict(self) -> Failure | None:
        now = time.monotonic()
        if now > self._deadline:
            return Failure("out-of-time", "the budget ended first")
        if self._resources.memory()[1] < self._reserve:
            return Failure("out-of-memory", "stopped just before memory ran out")
        expected = self._waits.batch_seconds
        if expected is None or self.silence < 1 or now - self._looked < 0.5:
            return None  # looking costs CPU, so it waits until nothing is being timed
        cpu_seconds = processes.cpu_seconds_of(p.pid for p in processes.family(self._pid, self._born))
        wakeups, interval = processes.wakeups_of(self.heartbeat.workers), now - self._looked
        # A worker that fills a shuffle buffer from slow storage uses next to no CPU, but keeps waking.
        idle_wakeups = _WAKEUPS_A_SECOND * interval * len(self.heartbeat.workers)
        fills = self.heartbeat.starting and wakeups - self._wakeups > idle_wakeups
        if fills or abs(cpu_seconds - self._cpu_seconds) > 0.1 * interval:
            self._worked = now
        self._cpu_seconds, self._wakeups, self._looked = cpu_seconds, wakeups, now
        stuck = self.heartbeat.workers and processes.look_deadlocked(self.heartbeat.workers)
        idle_limit = max(_DEADLOCK_SECONDS if stuck else _IDLE_SECONDS, 4 * expected)
        busy_limit = max(_STARTING_SECONDS if self.heartbeat.starting else _BUSY_SECONDS, 20 * expected)
        start = 2 * self._waits.start_seconds if self.heartbeat.starting and not stuck else 0.0
        if now - self._worked > idle_limit + start or self.silence > busy_limit + start:
            message = f"no batch came for {format_seconds(self.silence)}"
            return Failure("hang", message, on_lock=bool(stuck))
        return None
