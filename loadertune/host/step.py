"""Stands in for the training step: as much CPU work as the real one, on as many threads, then a sleep."""

import hashlib
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_WORK = bytes(16384)  # hashing this much lets go of the GIL
_IDLE = 0.05


class Step:
    def __init__(self, seconds: float, cores: float) -> None:
        self._threads = max(1, math.ceil(cores - 0.25))
        self._busy = seconds * min(1.0, cores / self._threads) if cores > _IDLE else 0.0
        self._idle = seconds - self._busy
        self.cpu_seconds = self._busy * self._threads
        self._helpers = ThreadPoolExecutor(self._threads)
        self._surplus = threading.local()

    def take(self) -> None:
        if self._busy:
            others = [self._helpers.submit(self._work) for _ in range(self._threads - 1)]
            self._work()
            for other in others:
                other.result()
        if self._idle:
            time.sleep(self._idle)

    def _work(self) -> None:
        """A fixed amount, so that it takes longer when workers take its cores."""
        # Carried over, because Windows counts a thread's time in 16 ms ticks.
        end = time.thread_time() + self._busy - getattr(self._surplus, "seconds", 0.0)
        while (now := time.thread_time()) < end:
            hashlib.sha256(_WORK)
        self._surplus.seconds = now - end

    def close(self) -> None:
        self._helpers.shutdown()
