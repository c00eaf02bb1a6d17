"""Tells a hung trial process from a slow one, and notices one that is about to exhaust memory.

A trial process sends a heartbeat as batches arrive. If the heartbeats stop, the watchdog looks at the CPU
time of the process and its workers. Idle processes count as hung after seconds, and busy ones only much
later.
"""

import time

from loadertune.machine import processes
from loadertune.machine.resources import Resources
from loadertune.protocol.messages import Heartbeat, Waits
from loadertune.results import Failure
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.units import format_seconds

# Idle workers that all wait on a lock count as hung after this long.
_DEADLOCK_SECONDS = 3.0
# Other idle processes count as hung after this long, which exceeds any wait of torch's own.
_IDLE_SECONDS = 2 * JOIN_TIMEOUT + 2
# Processes that use CPU but send no batch count as hung after this long, or the next while they start.
_BUSY_SECONDS = 20.0
_STARTING_SECONDS = 120.0
# A worker that wakes more often than this is doing something. An idle one wakes every 5 s.
_WAKEUPS_A_SECOND = 1.5
_LEAST_FREE_MEMORY = 256 << 20
# For a slow dataset, the limits for idle and for busy processes are at least the time of this many batches.
_IDLE_BATCHES = 4
_BUSY_BATCHES = 20
_BUSY_SHARE = 0.1  # Processes are busy if they use more than this share of one core.
# Reading the processes' CPU time costs CPU itself. So it is done only after this much silence, when nothing
# is being timed, and only this often.
_SILENCE_BEFORE_SAMPLING = 1.0
_SECONDS_BETWEEN_SAMPLES = 0.5


class Watchdog:
    """Watches one request in a trial process, and says when waiting for its answer is pointless."""

    def __init__(self, pid: int, born: float, deadline: float, waits: Waits, resources: Resources) -> None:
        self.heartbeat = Heartbeat(starting=True)
        self._pid = pid
        self._born = born
        self._resources = resources
        self._deadline = deadline
        self._waits = waits
        now = time.monotonic()
        self._last_heartbeat_at = now
        self._last_active_at = now
        self._last_sampled_at = now
        self._cpu_seconds = 0.0
        self._wakeups = 0
        self._memory_reserve = min(_LEAST_FREE_MEMORY, self._free_memory() // 10)

    def record(self, heartbeat: Heartbeat) -> None:
        """Notes that a heartbeat has just arrived, which shows that the trial process is making progress."""
        now = time.monotonic()
        self.heartbeat = heartbeat
        self._last_heartbeat_at = now
        self._last_active_at = now

    @property
    def silence(self) -> float:
        """The seconds since the child process last reported progress with a heartbeat."""
        return time.monotonic() - self._last_heartbeat_at

    def verdict(self) -> Failure | None:
        """Returns a failure if the deadline has passed, memory is nearly full, or the process hangs."""
        now = time.monotonic()
        if now > self._deadline:
            return Failure("out-of-time", "the budget ended first")
        if self._free_memory() < self._memory_reserve:
            return Failure("out-of-memory", "stopped just before memory ran out")
        batch_seconds = self._waits.batch_seconds
        if batch_seconds is None:
            return None  # This request may take any time.
        if self.silence < _SILENCE_BEFORE_SAMPLING or now - self._last_sampled_at < _SECONDS_BETWEEN_SAMPLES:
            return None
        self._sample_activity(now)
        return self._hang(now, batch_seconds)

    def _free_memory(self) -> int:
        """Returns the bytes of memory that are free now."""
        _total, free, _limit = self._resources.memory()
        return free

    def _sample_activity(self, now: float) -> None:
        """Notes the time if the trial process or its workers have done any work since the last sample."""
        workers = self.heartbeat.workers
        family = processes.family(self._pid, self._born)
        cpu_seconds = processes.cpu_seconds_of(member.pid for member in family)
        wakeups = processes.wakeups_of(workers)
        interval = now - self._last_sampled_at

        uses_cpu = abs(cpu_seconds - self._cpu_seconds) > _BUSY_SHARE * interval
        # A worker that fills a shuffle buffer from slow storage uses next to no CPU, but keeps waking.
        idle_wakeups = _WAKEUPS_A_SECOND * interval * len(workers)
        fills_a_buffer = self.heartbeat.starting and wakeups - self._wakeups > idle_wakeups
        if uses_cpu or fills_a_buffer:
            self._last_active_at = now
        self._cpu_seconds = cpu_seconds
        self._wakeups = wakeups
        self._last_sampled_at = now

    def _hang(self, now: float, batch_seconds: float) -> Failure | None:
        """Returns a failure if the processes have been idle, or busy without a batch, for too long.

        The limits grow with the expected time of a batch, and with that of a start while workers start.
        """
        workers = self.heartbeat.workers
        is_deadlocked = bool(workers) and processes.look_deadlocked(workers)
        idle_limit = _IDLE_SECONDS
        if is_deadlocked:
            idle_limit = _DEADLOCK_SECONDS
        busy_limit = _BUSY_SECONDS
        if self.heartbeat.starting:
            busy_limit = _STARTING_SECONDS
        idle_limit = max(idle_limit, _IDLE_BATCHES * batch_seconds)
        busy_limit = max(busy_limit, _BUSY_BATCHES * batch_seconds)
        if self.heartbeat.starting and not is_deadlocked:
            start_allowance = 2 * self._waits.start_seconds
            idle_limit += start_allowance
            busy_limit += start_allowance

        idle_seconds = now - self._last_active_at
        if idle_seconds > idle_limit or self.silence > busy_limit:
            message = f"no batch came for {format_seconds(self.silence)}"
            return Failure("hang", message, on_lock=is_deadlocked)
        return None
