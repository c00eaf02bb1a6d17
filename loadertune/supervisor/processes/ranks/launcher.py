"""Rank 0's commands, carried out on every rank at once, rank 0 included."""

import contextlib
import platform
import secrets
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any, cast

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

_TICK_SECONDS = 0.25
_GRACE_TICKS = 16


class Rank:
    """One rank's part. Each public method is a command."""

    def __init__(self, group: Group, launcher: LocalLauncher) -> None:
        self._group, self._launcher = group, launcher
        self.processes: list[TrialProcess] = []
        self._asking = futures.ThreadPoolExecutor(1)

    def follow(self) -> None:
        while command := self._group.announce():
            name, arguments = command
            with contextlib.suppress(KeyboardInterrupt):  # rank 0 decides what follows
                getattr(self, name)(*arguments)

    def describe(self, default_context: Context, like: Like | None) -> list[tuple[str, Node]]:
        here = node_of_this_rank()
        shares = [share for node, share in self._group.exchange((here, own_share())) if node == here]
        machine = Resources(ranks=shares).machine(default_context, like)
        return self._group.collect((here, Node(platform.node(), (), machine)))

    def start(self, file_system_sharing: bool) -> None:
        self.processes.append(self._launcher.start(file_system_sharing))

    def stop(self, number: int) -> None:
        self.processes[number].stop()

    def ask(self, number: int, request: Request[object], seconds: float, waits: Waits) -> list[object]:
        """Every rank's answer, or None from those that were cut off by another's failure."""
        process = self.processes[number]
        asked = self._asking.submit(process.ask, request, time.monotonic() + seconds, waits)
        # After a failed build or trial, the others wait in a collective for ever. A read seldom has one.
        grace = 0 if isinstance(request, Build | Measure | Feed) else _GRACE_TICKS
        while True:
            futures.wait([asked], _TICK_SECONDS)
            done = asked.done()
            answer = asked.result() if done else None
            has_failed, has_died = bool(merging.failure_in(answer)), done and not process.alive
            word = done, has_failed, has_died, self._group.wants_to_stop()
            dones, failed, dead, interrupted = zip(*self._group.exchange(word), strict=True)
            grace -= any(failed)
            spoiled = any(dead) or (grace < 0 and not (all(dones) and isinstance(request, Read | Calibrate)))
            if spoiled or any(interrupted):
                process.stop()  # trial processes share a process group, so they are replaced together
                futures.wait([asked])
            if any(interrupted):
                raise KeyboardInterrupt
            if spoiled or all(dones):
                return self._group.collect(answer)


class RankLauncher:
    """Rank 0's Launcher: each call becomes a command to every rank."""

    def __init__(self, group: Group, rank: Rank) -> None:
        self._group, self.rank = group, rank

    def order(self, name: str, *arguments: Any) -> Any:
        self._group.announce((name, arguments))
        return getattr(self.rank, name)(*arguments)

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        return merging.nodes(self.order("describe", default_context, like))

    def start(self, file_system_sharing: bool) -> "RankProcesses":
        self.order("start", file_system_sharing)
        return RankProcesses(self, len(self.rank.processes) - 1)


class RankProcesses:
    def __init__(self, launcher: RankLauncher, number: int) -> None:
        self._launcher, self._number = launcher, number

    @property
    def alive(self) -> bool:
        return self._launcher.rank.processes[self._number].alive

    def ask(self, request: Request[Answer], deadline: float, waits: Waits = NO_LIMIT) -> Answer | Failure:
        group = f"loadertune/{secrets.token_hex(8)}"
        sent = replace(request, group=group) if isinstance(request, Build | FindLoaders) else request
        answers = self._launcher.order("ask", self._number, sent, deadline - time.monotonic(), waits)
        return cast("Answer | Failure", merging.answer(answers))

    def stop(self) -> None:
        self._launcher.order("stop", self._number)


@contextlib.contextmanager
def rank_launcher(group: Group, launcher: LocalLauncher) -> Iterator[RankLauncher | None]:
    """Gives rank 0 the launcher at once. The other ranks follow its commands, and then get None."""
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
