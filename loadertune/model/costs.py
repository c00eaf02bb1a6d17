"""What loading costs, as fitted to the measurements. Times are seconds."""

from dataclasses import dataclass, replace

LARGE_BATCH = 1 << 20  # bytes, past which a batch pays for its size
FRESH_SECONDS_A_BYTE = 1.2e-9  # to fault in new pages: the most seen on a virtual machine, so it is hopeful


@dataclass(frozen=True)
class Line:
    """A cost that is part fixed for a batch, and part paid for each sample."""

    fixed: float = 0.0
    per_sample: float = 0.0

    def at(self, samples: int) -> float:
        return self.fixed + self.per_sample * samples


@dataclass(frozen=True)
class BatchCost:
    """Making one full batch, in a process that loads alone."""

    seconds: float
    cpu: float  # more than `seconds` where a library runs threads
    core_wait: float = 0.0

    @property
    def storage_wait(self) -> float:
        return max(0.0, self.seconds - self.cpu - self.core_wait)


@dataclass(frozen=True)
class Costs:
    cold: BatchCost
    warm: BatchCost  # once a cache holds the samples
    send: float = 0.0  # the two sides of a batch's hand-over
    receive: float = 0.0
    warm_up: float = 0.0  # before a process's first sample: in each epoch of a stream, else once
    pause: float = 0.0  # what a rare slow batch takes beyond the usual; `cold` includes its share
    pause_every: float = 0.0  # batches

    def less_cpu(self, seconds: float, most: float) -> "Costs":
        """For each batch, but no more than the share `most` of its CPU time."""

        def cheaper(cost: BatchCost) -> BatchCost:
            saved = min(seconds, most * min(cost.cpu, cost.seconds))
            return replace(cost, seconds=cost.seconds - saved, cpu=cost.cpu - saved)

        return replace(self, cold=cheaper(self.cold), warm=cheaper(self.warm))


@dataclass(frozen=True)
class StartCost:
    """Of one start method."""

    once: float = 0.0
    serial: float = 0.0  # for each worker in turn
    parallel: float = 0.0  # for all at once, given a core each
    parallel_cpu: float = 0.0
    exit: float = 0.0  # CPU for each worker
    stall: float = 0.0  # waited out for each worker in turn

    def start_seconds(self, workers: int, cores: float) -> float:
        return self.serial * workers + max(self.parallel, self.parallel_cpu * workers / cores)

    def shutdown_seconds(self, workers: int, cores: float) -> float:
        return self.stall * workers or self.exit * max(1.0, workers / cores)


FORK_START = StartCost(serial=0.005, exit=0.005)  # a hopeful guess, until one is timed


@dataclass(frozen=True)
class Sharing:
    """What processes share, where a remedy can change it."""

    copied_tensors: int = 0  # of a batch, that do not go through shared memory
    shares_imports: bool = False  # though the worker is not forked from the training process
    kept_bytes: int = 0  # freed, but not given back to the system
    pooled_bytes: int = 0  # of shared memory, which batches reuse
    cache_bytes: int = 0  # of shared memory
