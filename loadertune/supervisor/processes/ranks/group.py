"""The supervisors of all ranks, in a gloo group."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from loadertune.errors import LoadertuneError
from loadertune.supervisor.processes.launcher import RankLost

_ARRIVAL = timedelta(minutes=5)
_SILENCE = timedelta(seconds=30)  # a rank that dies is noticed at once; this is for a node that goes dark


class Group:
    """No rank ever waits long here: while trial processes work, supervisors exchange a few words a second."""

    def __init__(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        if not dist.is_available() or not dist.is_gloo_available():
            raise LoadertuneError("Several ranks need torch.distributed with gloo, which this torch lacks.")
        try:
            dist.init_process_group("gloo", timeout=_ARRIVAL)
            self._group = dist.new_group(backend="gloo", timeout=_SILENCE)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise RankLost(
                f"The ranks could not reach each other: {cause}\nIf a node has several network"
                " interfaces, name the right one in GLOO_SOCKET_IFNAME."
            ) from None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.lost: RankLost | None = None
        self._is_told_to_stop, self._signalled, self._obeyed = is_told_to_stop, False, False
        # Only noted, since an exception between two collectives would leave the ranks out of step.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def wants_to_stop(self) -> bool:
        """True only the first time that it is asked after a signal."""
        wants = not self._obeyed and (self._signalled or self._is_told_to_stop())
        self._obeyed |= wants
        return wants

    def exchange(self, word: Any) -> list[Any]:
        words: list[Any] = [None] * self.size
        with self._noticing_a_loss():
            dist.all_gather_object(words, word, self._group)
        return words

    def announce(self, command: Any = None) -> Any:
        """Rank 0's command."""
        box = [command]
        with self._noticing_a_loss():
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def collect(self, answer: Any) -> list[Any]:
        """Every rank's answer, on rank 0."""
        answers: list[Any] = [None] * self.size
        with self._noticing_a_loss():
            dist.gather_object(answer, None if self.rank else answers, 0, self._group)
        return answers

    def close(self) -> None:
        if not self.lost:
            dist.destroy_process_group()

    @contextlib.contextmanager
    def _noticing_a_loss(self) -> Iterator[None]:
        if not self.lost:
            try:
                yield
                return
            except RuntimeError as error:
                who = f"Rank {1 - self.rank}" if self.size == 2 else "A rank"
                is_silent = "timed out" in str(error).lower()
                how = "stopped answering" if is_silent else "ended, or its connection broke"
                self.lost = RankLost(f"{who} was lost: it {how}. Its own log may say why.")
        raise self.lost


def node_of_this_rank() -> str:
    named = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")
    return named or str(int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"]))
