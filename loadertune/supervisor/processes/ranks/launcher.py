"""Makes the trial processes of all ranks look like one to the tuning, which runs only on rank 0.

Rank 0 broadcasts each command, such as "start a process" or "send this request". Every rank, rank 0 included,
carries it out on its own trial process, and rank 0 merges their answers.
"""

import contextlib
import platform
import secrets
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any, NamedTuple, cast

from loadertune.machine.resources import Resources, own_share
from loadertune.protocol.messages import (
    NO_LIMIT,
    Answer,
    Build,
    Calibrate,
    Feed,
    FindLoaders,
    Measure,
    Read,
    Request,
    Waits,
)
from loadertune.results import Context, Failure, Like, Node
from loadertune.supervisor.processes.launcher import LocalLauncher, RankLost
from loadertune.supervisor.processes.process import TrialProcess
from loadertune.supervisor.processes.ranks import merging
from loadertune.supervisor.processes.ranks.group import Group, node_of_this_rank

# While a request runs, the ranks exchange their status this often.
_TICK_SECONDS = 0.25
# Once a request has failed on one rank, the others get this many more exchanges to finish theirs.
_GRACE_TICKS = 16


class _Status(NamedTuple):
    """What a rank tells the others while its trial process works on a request."""

    is_done: bool
    has_failed: bool
    has_died: bool
    wants_to_stop: bool


class Rank:
    """Carries out rank 0's commands on this rank's trial processes. Every rank has one, rank 0 too."""

    def __init__(self, group: Group, launcher: LocalLauncher) -> None:
        self._group = group
        self._launcher = launcher
        self.processes: list[TrialProcess] = []
        self._asking = futures.ThreadPoolExecutor(1)

    def follow(self) -> None:
        """Carries out rank 0's commands until it broadcasts None. Every other rank runs this loop.

        A command is the name of one of this object's methods, with its arguments.
        """
        while True:
            command = self._group.announce()
            if not command:
                return
            name, arguments = command
            with contextlib.suppress(KeyboardInterrupt):  # Rank 0 decides what happens after Ctrl-C.
                getattr(self, name)(*arguments)

    def describe(self, default_context: Context, like: Like | None) -> list[tuple[str, Node]]:
        """Returns, on rank 0, the node id and the machine of every rank.

        A machine's cores and memory are worked out from the shares of all the ranks on it.
        """
        here = node_of_this_rank()
        all_shares = self._group.exchange((here, own_share()))
        shares_here = [share for node_id, share in all_shares if node_id == here]
        machine = Resources(ranks=shares_here).machine(default_context, like)
        node = Node(platform.node(), (), machine)
        return self._group.collect((here, node))

    def start(self, file_system_sharing: bool) -> None:
        """Starts another trial process on this rank. Its number is its index in `processes`."""
        self.processes.append(self._launcher.start(file_system_sharing))

    def stop(self, number: int) -> None:
        """Kills this rank's trial process with this number."""
        self.processes[number].stop()

    def ask(self, number: int, request: Request[object], seconds: float, waits: Waits) -> list[object]:
        """Sends the request to this rank's trial process, and returns every rank's answer on rank 0.

        The ranks exchange their status while they wait, so that a failure or Ctrl-C on one stops them all.
        The answer is None for a rank that was cut off by another's failure.
        """
        process = self.processes[number]
        asked = self._asking.submit(process.ask, request, time.monotonic() + seconds, waits)
        grace_ticks = _GRACE_TICKS
        if isinstance(request, Build | Measure | Feed):
            grace_ticks = 0  # If one of these fails, the other ranks would wait in a collective for ever.
        while True:
            futures.wait([asked], _TICK_SECONDS)
            is_done = asked.done()
            answer = None
            if is_done:
                answer = asked.result()
            own_status = _Status(
                is_done=is_done,
                has_failed=bool(merging.failure_in(answer)),
                has_died=is_done and not process.alive,
                wants_to_stop=self._group.wants_to_stop(),
            )
            statuses: list[_Status] = self._group.exchange(own_status)
            all_are_done = all(status.is_done for status in statuses)
            is_interrupted = any(status.wants_to_stop for status in statuses)
            one_has_died = any(status.has_died for status in statuses)
            if any(status.has_failed for status in statuses):
                grace_ticks -= 1

            # A failed reading or calibration leaves the processes usable, provided that all have finished it.
            ended_cleanly = all_are_done and isinstance(request, Read | Calibrate)
            is_spoiled = one_has_died or (grace_ticks < 0 and not ended_cleanly)
            if is_spoiled or is_interrupted:
                process.stop()  # The trial processes share a torch process group, so all are replaced.
                futures.wait([asked])
            if is_interrupted:
                raise KeyboardInterrupt
            if is_spoiled or all_are_done:
                return self._group.collect(answer)


class RankLauncher:
    """The Launcher that rank 0's tuning uses. Each call becomes a command to every rank."""

    def __init__(self, group: Group, rank: Rank) -> None:
        self._group = group
        self.rank = rank

    def order(self, name: str, *arguments: Any) -> Any:
        """Has every rank call its `Rank` method of this name, and returns what rank 0's call returns."""
        self._group.announce((name, arguments))
        return getattr(self.rank, name)(*arguments)

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        """Returns each machine of the job, with the ranks that run on it."""
        return merging.nodes(self.order("describe", default_context, like))

    def start(self, file_system_sharing: bool) -> "RankProcesses":
        """Starts a trial process on every rank, and returns one handle for all of them."""
        self.order("start", file_system_sharing)
        return RankProcesses(self, len(self.rank.processes) - 1)


class RankProcesses:
    """One trial process on each rank, which the tuning uses as if they were a single process."""

    def __init__(self, launcher: RankLauncher, number: int) -> None:
        self._launcher = launcher
        self._number = number

    @property
    def alive(self) -> bool:
        """True while rank 0's process runs. The processes of all ranks are stopped together."""
        return self._launcher.rank.processes[self._number].alive

    def ask(self, request: Request[Answer], deadline: float, waits: Waits = NO_LIMIT) -> Answer | Failure:
        """Sends the request to every rank's trial process, and returns their answers merged into one."""
        sent: Request[Any] = request
        if isinstance(request, Build | FindLoaders):
            # New trial processes meet in a torch process group of their own, under this name.
            sent = replace(request, group=f"loadertune/{secrets.token_hex(8)}")
        seconds_left = deadline - time.monotonic()  # The clocks of other machines differ from ours.
        answers = self._launcher.order("ask", self._number, sent, seconds_left, waits)
        return cast("Answer | Failure", merging.answer(answers))

    def stop(self) -> None:
        """Kills this trial process on every rank."""
        self._launcher.order("stop", self._number)


@contextlib.contextmanager
def rank_launcher(group: Group, launcher: LocalLauncher) -> Iterator[RankLauncher | None]:
    """Yields, on rank 0, a launcher that starts trial processes on all ranks.

    Every other rank carries out rank 0's commands until rank 0 leaves its `with` block, and then gets None.
    """
    with contextlib.closing(group), contextlib.closing(launcher):
        rank = Rank(group, launcher)
        if group.rank:
            rank.follow()
            yield None
            return
        try:
            yield RankLauncher(group, rank)
        finally:
            with contextlib.suppress(RankLost):
                group.announce(None)
