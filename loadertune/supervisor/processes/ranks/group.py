"""Connects the supervisors of all ranks through torch.distributed, with the gloo backend."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from loadertune.errors import LoadertuneError
from loadertune.supervisor.processes.launcher import RankLost

# The ranks wait this long for each other to start.
_START_TIMEOUT = timedelta(minutes=5)
# A rank that dies is noticed at once. This timeout is for a node that stops responding.
_COLLECTIVE_TIMEOUT = timedelta(seconds=30)


class Group:
    """The collectives through which the supervisors of all ranks exchange commands and answers.

    No rank ever waits long in one, because the supervisors exchange their status several times a second while
    their trial processes work. Each collective raises `RankLost` if another rank has gone.
    """

    def __init__(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        if not dist.is_available() or not dist.is_gloo_available():
            raise LoadertuneError("Several ranks need torch.distributed with gloo, which this torch lacks.")
        try:
            dist.init_process_group("gloo", timeout=_START_TIMEOUT)
            self._group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            first_line, _, _ = str(error).strip().partition("\n")
            cause = first_line[:200]
            raise RankLost(
                f"The ranks could not reach each other: {cause}\nIf a node has several network"
                " interfaces, name the right one in GLOO_SOCKET_IFNAME."
            ) from None
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.lost: RankLost | None = None
        self._is_told_to_stop = is_told_to_stop
        self._signalled = False
        self._has_reported_the_stop = False
        # A signal only sets a flag. An exception between two collectives would leave the ranks out of step.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        """Handles SIGINT and SIGTERM by setting the flag that `wants_to_stop` reads."""
        self._signalled = True

    def wants_to_stop(self) -> bool:
        """Returns True once, at the first call after this rank has had a signal or been told to stop."""
        if self._has_reported_the_stop:
            return False
        self._has_reported_the_stop = self._signalled or self._is_told_to_stop()
        return self._has_reported_the_stop

    def exchange(self, value: Any) -> list[Any]:
        """Sends this value to every rank, and returns the values of all ranks in their order."""
        values: list[Any] = [None] * self.size
        with self._noticing_a_loss():
            dist.all_gather_object(values, value, self._group)
        return values

    def announce(self, command: Any = None) -> Any:
        """Broadcasts rank 0's command, and returns it on every rank. Other ranks pass no argument."""
        box = [command]
        with self._noticing_a_loss():
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def collect(self, answer: Any) -> list[Any]:
        """Gathers every rank's answer on rank 0, and returns the list. Other ranks get a list of None."""
        answers: list[Any] = [None] * self.size
        destination = None
        if self.rank == 0:
            destination = answers
        with self._noticing_a_loss():
            dist.gather_object(answer, destination, 0, self._group)
        return answers

    def close(self) -> None:
        """Destroys the process group, unless a rank was lost, in which case that could block."""
        if not self.lost:
            dist.destroy_process_group()

    @contextlib.contextmanager
    def _noticing_a_loss(self) -> Iterator[None]:
        """Turns gloo's error in the `with` block into `RankLost`. After a loss, it raises that at once."""
        if not self.lost:
            try:
                yield
                return
            except RuntimeError as error:
                self.lost = self._loss_from(error)
        raise self.lost

    def _loss_from(self, error: RuntimeError) -> RankLost:
        """Returns the error for the user that explains this failed collective."""
        who = "A rank"
        if self.size == 2:
            who = f"Rank {1 - self.rank}"  # With two ranks, it can only be the other one.
        how = "ended, or its connection broke"
        if "timed out" in str(error).lower():
            how = "stopped answering"
        return RankLost(f"{who} was lost: it {how}. Its own log may say why.")


def node_of_this_rank() -> str:
    """Returns an id that is equal for all ranks on one machine, from torchrun's or SLURM's variables."""
    node_id = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")
    if node_id:
        return node_id
    first_rank_of_the_node = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
    return str(first_rank_of_the_node)
