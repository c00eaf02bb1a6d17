"""Coordinates this trial process with those of the other ranks, when several ranks are tuned together.

Ranks compete for the same cores and disks, and DDP makes each wait for the slowest at every step. To time
that, the ranks' trial processes form a gloo process group, as training processes would. They also share a
key-value store, for messages that must not block.
"""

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

# This is in effect no limit, because a supervisor ends its trial process once another rank has failed.
_TIMEOUT = timedelta(days=1)
_HEARTBEAT_SECONDS = 0.5
# These are keys in the store.
_ENDED = "ended"
_PORT = "port"
_group: Any = None
_store: Any = None


def _connect(prefix: str, environment: Mapping[str, str]) -> tuple[int, int]:
    """Connects to the ranks' key-value store, and returns this process's rank and the number of ranks."""
    global _store
    stores: Any = dist
    store = stores.TCPStore(environment["MASTER_ADDR"], int(environment["MASTER_PORT"]), timeout=_TIMEOUT)
    _store = stores.PrefixStore(prefix, store)
    return int(environment["RANK"]), int(environment["WORLD_SIZE"])


def join(prefix: str) -> None:
    """Joins the other ranks in torch's default process group. `prefix` sets our keys apart in the store."""
    global _group
    rank, ranks = _connect(prefix, os.environ)
    dist.init_process_group("gloo", store=_store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    _group = dist.group.WORLD


def join_beside_a_script(prefix: str, environment: Mapping[str, str]) -> None:
    """Joins the other ranks in a private process group, since the user's script will make the default one.

    The script is also given a free port for a store of its own, since torchrun's store holds stale keys.
    """
    global _group
    rank, ranks = _connect(prefix, environment)
    gloo_group_class = vars(dist)["ProcessGroupGloo"]
    _group = gloo_group_class(_store, rank, ranks, _TIMEOUT)
    if rank == 0:
        with socket.create_server(("", 0)) as listener:
            free_port = listener.getsockname()[1]
            _store.set(_PORT, str(free_port))
    port = _store.get(_PORT).decode()
    os.environ.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")


def announce_exit() -> None:
    """Records in the shared store that this rank has ended, which `has_another_ended` then tells the rest."""
    if _store:
        _store.set(_ENDED, "")


def has_another_ended() -> bool:
    """Returns True once any rank has called `announce_exit`."""
    return bool(_store and _store.check([_ENDED]))


def has_other_ranks() -> bool:
    """Returns True if this trial process is one of several ranks."""
    return _store is not None


def size() -> int:
    """Returns the number of ranks."""
    return int(os.environ["WORLD_SIZE"])


def count(name: str, add: int = 0) -> int:
    """Returns a counter that all ranks share, after adding to it. It waits for no other rank."""
    if not _store:
        return 0
    return int(_store.add(f"count/{name}", add))


def first_proposal(name: str, own: int | None) -> int | None:
    """Lets the ranks agree on a number: proposes `own` unless it is None, and returns the first proposal.

    It waits for no other rank, and returns None if none has made a proposal yet.
    """
    key = f"proposal/{name}"
    if own is not None:
        return int(_store.compare_set(key, "", str(own)))
    if _store.check([key]):
        return int(_store.get(key))
    return None


@contextlib.contextmanager
def first_rank_first() -> Iterator[None]:
    """Runs the block on each node's first rank before the other ranks may enter it.

    Only that rank then downloads or unpacks the data, and the others find the work done.
    """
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
        """Waits for every rank, as DDP's gradient exchange does, and returns which flags any rank set."""
        if not self.present:
            return list(flags)
        began = time.perf_counter()
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        self._waiting = True
        _group.allreduce([counts]).wait()
        self._waiting = False
        self.waited_seconds += time.perf_counter() - began
        return [count > 0 for count in counts.tolist()]

    @contextlib.contextmanager
    def heartbeats_while_waiting(self, heartbeat: Callable[[], None]) -> Iterator[None]:
        """Within the block, a thread calls `heartbeat` whenever this rank waits for the others.

        Without those signs of life, the supervising process would take a waiting rank to be hung.
        """
        done = threading.Event()

        def send_heartbeats() -> None:
            """Sends a heartbeat now and then while this rank waits, until the block ends."""
            while not done.wait(_HEARTBEAT_SECONDS):
                if self._waiting:
                    heartbeat()

        if self.present:
            threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            done.set()
