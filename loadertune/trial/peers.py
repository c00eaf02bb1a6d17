"""The other ranks' trial processes. They form a process group, as training processes would."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_TIMEOUT = timedelta(days=1)  # the supervisors end a trial process whose peers have failed
_ENDED, _PORT = "ended", "port"
_group: Any = None
_store: Any = None


def _connect(prefix: str, environment: Mapping[str, str]) -> tuple[int, int]:
    global _store
    stores: Any = dist
    store = stores.TCPStore(environment["MASTER_ADDR"], int(environment["MASTER_PORT"]), timeout=_TIMEOUT)
    _store = stores.PrefixStore(prefix, store)
    return int(environment["RANK"]), int(environment["WORLD_SIZE"])


def join(prefix: str) -> None:
    global _group
    rank, ranks = _connect(prefix, os.environ)
    dist.init_process_group("gloo", store=_store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    _group = dist.group.WORLD


def join_beside_a_script(prefix: str, environment: Mapping[str, str]) -> None:
    """The default group is the script's to make. It gets a new store, since torchrun's holds stale keys."""
    global _group
    rank, ranks = _connect(prefix, environment)
    _group = vars(dist)["ProcessGroupGloo"](_store, rank, ranks, _TIMEOUT)
    if not rank:
        with socket.create_server(("", 0)) as free:
            _store.set(_PORT, str(free.getsockname()[1]))
    os.environ.update(MASTER_PORT=_store.get(_PORT).decode(), TORCHELASTIC_USE_AGENT_STORE="False")


def tell_of_our_end() -> None:
    if _store:
        _store.set(_ENDED, "")


def has_another_ended() -> bool:
    return bool(_store and _store.check([_ENDED]))


def are_present() -> bool:
    return _store is not None


def size() -> int:
    return int(os.environ["WORLD_SIZE"])


def count(name: str, add: int = 0) -> int:
    """Returns a counter that all ranks share, after adding to it. It waits for no other rank."""
    return int(_store.add(f"count/{name}", add)) if _store else 0


def first_proposal(name: str, own: int | None) -> int | None:
    """Returns the first number that any rank has proposed under this name. It waits for no other rank."""
    key = f"proposal/{name}"
    if own is not None:
        return int(_store.compare_set(key, "", str(own)))
    return int(_store.get(key)) if _store.check([key]) else None


@contextlib.contextmanager
def first_rank_first() -> Iterator[None]:
    """So that only one rank of a node downloads or unpacks, and the rest find it done."""
    waits = _group is not None and os.environ["LOCAL_RANK"] != "0"
    if waits:
        dist.barrier()
    yield
    if _group is not None and not waits:
        dist.barrier()


class Peers:
    """Keeps a trial in step with the other ranks, if there are any."""

    def __init__(self) -> None:
        self.present = _group is not None
        self.waited_seconds = 0.0
        self._waiting = False

    def any(self, *flags: bool) -> list[bool]:
        """Waits for every rank, as DDP's gradient exchange does, and tells which flags any of them set."""
        if not self.present:
            return list(flags)
        began, shared, self._waiting = (
            time.perf_counter(),
            torch.tensor(flags, dtype=torch.int32, device="cpu"),
            True,
        )
        _group.allreduce([shared]).wait()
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
