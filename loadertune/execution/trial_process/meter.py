"""The part of a calibration that runs beside the dataset, in a worker or in the trial process."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from loadertune.execution.trial_process.shards import count_shards
from loadertune.results import Fetch
from loadertune.system import processes


@dataclass(frozen=True)
class _Clocks:
    wall: float = 0.0
    cpu: float = 0.0
    core_wait: float = 0.0
    bytes_read: int = 0


class _Current:
    began: _Clocks | None = None
    ended_cpu = send_seconds = 0.0
    samples = 1
    counts_shards = False


def begin(index: Any = None, samples: int = 1, counts_shards: bool = False) -> Any:
    """Called just before a fetch. A worker's first is timed from its start, to include `iter(dataset)`."""
    _Current.samples, _Current.counts_shards = samples, counts_shards
    if _Current.began is None:
        _Current.send_seconds = time.process_time() - _Current.ended_cpu
        slow_to_read = processes.core_wait_seconds(), processes.bytes_read()
        _Current.began = _Clocks(time.perf_counter(), time.process_time(), *slow_to_read)
    return index


def reset() -> None:
    _Current.began, _Current.ended_cpu = None, time.process_time()


@dataclass
class StartClock:
    """A worker_init_fn."""

    users_own: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        if self.users_own:
            self.users_own(worker_id)
        reset()
        begin()


@dataclass
class TimedBatch:
    batch: Any
    fetch: Fetch
    shards: int | None


@dataclass
class TimingCollate:
    """A collate_fn that sends the real batch, and what making it cost."""

    collate_fn: Callable[[Any], Any]
    batched: bool

    def __call__(self, fetched: Any) -> TimedBatch:
        try:
            batch = self.collate_fn(fetched)
        except Exception:
            batch = None  # it may need a full batch; if it is broken, the first trial says so
        wall, cpu, began = time.perf_counter(), time.process_time(), _Current.began or _Clocks()
        fetch = Fetch(
            samples=len(fetched) if self.batched and isinstance(fetched, list) else _Current.samples,
            seconds=wall - began.wall,
            cpu_seconds=cpu - began.cpu,
            core_wait_seconds=max(0.0, processes.core_wait_seconds() - began.core_wait),
            send_seconds=_Current.send_seconds,
            bytes_read=max(0, processes.bytes_read() - began.bytes_read),
        )
        info = get_worker_info()
        shards = count_shards(info.dataset) if info and _Current.counts_shards else None
        reset()
        return TimedBatch(batch, fetch, shards)
