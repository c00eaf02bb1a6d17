"""Stands in for the training step: as much CPU work as the real one, on as many threads, then a sleep.

The work is a fixed amount, so it takes longer when workers take its cores. On several threads it is real
torch operations, since each of those waits for its slowest thread, which is most of what workers cost it.

A device goes on with its part of a step while the loop fetches the next batch. So that part is not slept at
once: it is noted as due, and whatever is left of it is slept when the next batch has come.
"""

import contextlib
import hashlib
import math
import statistics
import time

import torch

from loadertune.results import Workload

_IDLE = 0.05
_BYTES = bytes(16384)  # hashing this much lets go of the GIL, as torch's operations do
_SIDE = 384  # a product takes about a millisecond


class SimulatedStep:
    def __init__(self, seconds: float, cores: float, products: int = 0, overlap_seconds: float = 0.0) -> None:
        self.cpu_seconds = 0.0  # summed, until its reader resets it
        self._threads = max(1, math.ceil(cores - 0.25))
        self.overlap_seconds = min(seconds, overlap_seconds)
        host_seconds = seconds - self.overlap_seconds
        self._busy = min(host_seconds, seconds * cores / self._threads) if cores > _IDLE else 0.0
        self._idle = host_seconds - self._busy
        self._products = products
        self._device_done_at = 0.0
        self._surplus = 0.0
        self._usual_threads = torch.get_num_threads()
        self._operands: list[torch.Tensor] = []
        if self._threads > 1:
            torch.set_num_threads(self._threads)
            rows = _SIDE // 2 * self._threads
            self._operands = [torch.ones(size, _SIDE, device="cpu") for size in (rows, _SIDE, rows)]

    @classmethod
    def of(cls, workload: Workload, skipped_seconds: float) -> "SimulatedStep":
        seconds = workload.step_seconds - skipped_seconds
        share = seconds / workload.step_seconds if workload.step_products else 0
        products = math.ceil(workload.step_products * share)
        return cls(seconds, workload.step_cores, products, workload.step_overlap_seconds)

    def await_the_device(self) -> None:
        """Waits for what is left of the last step."""
        if self.overlap_seconds:
            time.sleep(max(0.0, self._device_done_at - time.perf_counter()))

    def take(self) -> None:
        if self._busy:
            began = time.process_time()
            for _ in range(self._products):
                self._multiply()
            if not self._products:
                self._spin()
            self.cpu_seconds += time.process_time() - began
        if self._idle:
            time.sleep(self._idle)
        self._device_done_at = time.perf_counter() + self.overlap_seconds

    def _multiply(self) -> float:
        began = time.perf_counter()
        torch.mm(self._operands[0], self._operands[1], out=self._operands[2])
        return time.perf_counter() - began

    def _spin(self) -> None:
        end = time.thread_time() + self._busy - self._surplus
        while (now := time.thread_time()) < end:
            hashlib.sha256(_BYTES)
        self._surplus = now - end  # carried over, because Windows counts a thread's time in 16 ms ticks

    def close(self) -> None:
        if self._threads > 1:
            torch.set_num_threads(self._usual_threads)

    @classmethod
    def products_for(cls, seconds: float, cores: float) -> int:
        """Counted once, so that every trial process does the same work."""
        with contextlib.closing(cls(seconds, cores)) as step:
            if step._threads == 1:
                return 0
            return max(1, round(step._busy / statistics.median(step._multiply() for _ in range(50))))
