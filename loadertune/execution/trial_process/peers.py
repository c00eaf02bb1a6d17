"""The other ranks' trial processes. They form a process group, as training processes would."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_TIMEOUT = timedelta(days=1)  # the supervisors end a trial process whose peers have failed
_joined = False


def join(prefix: str) -> None:
    global _joined
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    stores: Any = dist
    store = stores.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_TIMEOUT)
    store = stores.PrefixStore(prefix, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    _joined = True


@contextlib.contextmanager
def first_rank_first() -> Iterator[None]:
    """So that only one rank of a node downloads or unpacks, and the rest find it done."""
    waits = _joined and os.environ["LOCAL_RANK"] != "0"
    if waits:
        dist.barrier()
    yield
    if _joined and not waits:
        dist.barrier()


class Peers:
    """Keeps a trial in step with the other ranks, if there are any."""

    def __init__(self) -> None:
        self.present = _joined
        self.waited_seconds = 0.0
        self._waiting = False

    def any(self, *flags: bool) -> list[bool]:
        """Waits for every rank, as DDP's gradient exchange does, and tells which flags any of them set."""
        if not self.present:
            return list(flags)
        began, shared, self._waiting = time.perf_counter(), torch.tensor(flags, dtype=torch.int32), True
        dist.all_reduce(shared)
        self._waiting = False
        self.waited_seconds += time.perf_counter() - began
        return [bool(count) for count in shared.tolist()]

    @contextlib.contextmanager
    def heartbeats_while_waiting(self, heartbeat: Callable[[], None]) -> Iterator[None]:
        """A rank that only waits for another must not be taken for hung."""
        done = threading.Event()

        def send_heartbeats() -> None:
            while not done.wait(0.5):
                if self._waiting:
                    heartbeat()

        if self.present:
            threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            done.set()
