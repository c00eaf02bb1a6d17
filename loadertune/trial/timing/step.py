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

_IDLE = 0.05  # A step that keeps no more cores busy than this is imitated by a sleep alone.
_CORE_SLACK = 0.25  # A step may use this much more than a whole number of cores without another thread.
_BYTES = bytes(16384)  # Hashing this much releases the GIL, as torch's operations do.
_SIDE = 384  # A product of matrices with this many columns takes about a millisecond.
_TIMED_PRODUCTS = 50


class SimulatedStep:
    """Imitates a training step that takes `seconds` and keeps `cores` cores busy on average.

    A step on several threads is `products` matrix products. Its last `overlap_seconds` stand for work on a
    device, during which the next batch can be fetched.
    """

    def __init__(self, seconds: float, cores: float, products: int = 0, overlap_seconds: float = 0.0) -> None:
        self.cpu_seconds = 0.0  # This adds up the steps' CPU time, until the caller resets it.
        self._threads = max(1, math.ceil(cores - _CORE_SLACK))
        self.overlap_seconds = min(seconds, overlap_seconds)
        host_seconds = seconds - self.overlap_seconds
        self._busy_seconds = 0.0
        if cores > _IDLE:
            self._busy_seconds = min(host_seconds, seconds * cores / self._threads)
        self._idle_seconds = host_seconds - self._busy_seconds
        self._products = products
        self._device_done_at = 0.0
        self._surplus_seconds = 0.0
        self._usual_threads = torch.get_num_threads()
        self._matrices: list[torch.Tensor] = []  # These are the two factors of a product, and its result.
        if self._threads > 1:
            torch.set_num_threads(self._threads)
            rows = _SIDE // 2 * self._threads
            self._matrices = [torch.ones(size, _SIDE, device="cpu") for size in (rows, _SIDE, rows)]

    @classmethod
    def of(cls, workload: Workload, skipped_seconds: float) -> "SimulatedStep":
        """Returns an imitation of the user's training step, shortened by `skipped_seconds`.

        A trial skips that part of a long step to save time, since the workers would only idle in it.
        """
        seconds = workload.step_seconds - skipped_seconds
        products = 0
        if workload.step_products:
            kept_fraction = seconds / workload.step_seconds
            products = math.ceil(workload.step_products * kept_fraction)
        return cls(seconds, workload.step_cores, products, workload.step_overlap_seconds)

    def await_the_device(self) -> None:
        """Sleeps until the imitated device would have finished its part of the last step."""
        if self.overlap_seconds:
            time.sleep(max(0.0, self._device_done_at - time.perf_counter()))

    def take(self) -> None:
        """Imitates one training step: it does CPU work, sleeps, and notes when the GPU's part would end."""
        if self._busy_seconds:
            began = time.process_time()
            for _ in range(self._products):
                self._multiply()
            if not self._products:
                self._spin()
            self.cpu_seconds += time.process_time() - began
        if self._idle_seconds:
            time.sleep(self._idle_seconds)
        self._device_done_at = time.perf_counter() + self.overlap_seconds

    def _multiply(self) -> float:
        """Keeps the step's threads busy with one matrix product, and returns how many seconds that took."""
        left, right, result = self._matrices
        began = time.perf_counter()
        torch.mm(left, right, out=result)
        return time.perf_counter() - began

    def _spin(self) -> None:
        """Keeps this thread busy until it has used the CPU time of one step."""
        end = time.thread_time() + self._busy_seconds - self._surplus_seconds
        now = time.thread_time()
        while now < end:
            hashlib.sha256(_BYTES)
            now = time.thread_time()
        # The next step is shorter by this much, because Windows counts a thread's time in ticks of 16 ms.
        self._surplus_seconds = now - end

    def close(self) -> None:
        """Restores the number of threads that torch had before this step was made."""
        if self._threads > 1:
            torch.set_num_threads(self._usual_threads)

    @classmethod
    def products_for(cls, seconds: float, cores: float) -> int:
        """Returns how many matrix products imitate a step of `seconds` that keeps `cores` cores busy.

        It is 0 for a step that needs only one thread. This is measured only once, so that every trial process
        does the same amount of work.
        """
        with contextlib.closing(cls(seconds, cores)) as step:
            if step._threads == 1:
                return 0
            timings = [step._multiply() for _ in range(_TIMED_PRODUCTS)]
            product_seconds = statistics.median(timings)
            return max(1, round(step._busy_seconds / product_seconds))
