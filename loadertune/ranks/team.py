"""Rank 0's commands, carried out on every rank at once, rank 0 included."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadertune.model.machine import Like, Node
from loadertune.model.messages import Build, Calibrate, Measure, Read
from loadertune.model.settings import Context
from loadertune.ranks import merging
from loadertune.ranks.group import Group, node_of_this_rank
from loadertune.runner.crew import LocalCrew, RankLost
from loadertune.runner.host import Host
from loadertune.runner.output import Echo
from loadertune.runner.watchdog import Patience

_TICK_SECONDS = 0.25
_GRACE_TICKS = 16


class Member:
    """One rank's part. Each public method is a command."""

    def __init__(self, group: Group, crew: LocalCrew) -> None:
        self._group, self._crew = group, crew
        self.hosts: list[Host] = []
        self._asking = futures.ThreadPoolExecutor(1)

    def follow(self) -> None:
        while command := self._group.announce():
            name, arguments = command
            with contextlib.suppress(KeyboardInterrupt):  # rank 0 decides what follows
                getattr(self, name)(*arguments)

    def describe(self, default_context: Context, like: Like | None) -> list[tuple[str, Node]]:
        return self._group.collect((node_of_this_rank(), *self._crew.nodes(default_context, like)))

    def start(self, file_system_sharing: bool) -> None:
        self.hosts.append(self._crew.start(file_system_sharing))

    def stop(self, number: int) -> None:
        self.hosts[number].stop()

    def ask(self, number: int, request: object, seconds: float, patience: Patience) -> list[object]:
        """Every rank's answer, or None from those that were cut off by another's failure."""
        host = self.hosts[number]
        asked = self._asking.submit(host.ask, request, replace(patience, deadline=time.monotonic() + seconds))
        # After a failed build or trial, the others wait in a collective for ever. A read seldom has one.
        grace = 0 if isinstance(request, Build | Measure) else _GRACE_TICKS
        while True:
            futures.wait([asked], _TICK_SECONDS)
            done = asked.done()
            answer = asked.result() if done else None
            word = (
                done,
                bool(merging.failure_in(answer)),
                done and not host.alive,
                self._group.wants_to_stop(),
            )
            dones, failed, dead, interrupted = zip(*self._group.exchange(word), strict=True)
            grace -= any(failed)
            spoiled = any(dead) or (grace < 0 and not (all(dones) and isinstance(request, Read | Calibrate)))
            if spoiled or any(interrupted):
                host.stop()  # hosts share a process group, so they are replaced together
                futures.wait([asked])
            if any(interrupted):
                raise KeyboardInterrupt
            if spoiled or all(dones):
                return self._group.collect(answer)


class Team:
    """The crew, on rank 0."""

    def __init__(self, group: Group, member: Member) -> None:
        self._group, self.member = group, member

    def order(self, name: str, *arguments: Any) -> Any:
        self._group.announce((name, arguments))
        return getattr(self.member, name)(*arguments)

    def nodes(self, default_context: Context, like: Like | None) -> tuple[Node, ...]:
        return merging.nodes(self.order("describe", default_context, like))

    def start(self, file_system_sharing: bool) -> "TeamHost":
        self.order("start", file_system_sharing)
        return TeamHost(self, len(self.member.hosts) - 1)


class TeamHost:
    def __init__(self, team: Team, number: int) -> None:
        self._team, self._number = team, number

    @property
    def alive(self) -> bool:
        return self._team.member.hosts[self._number].alive

    def ask(self, request: object, patience: Patience) -> object:
        if isinstance(request, Build):
            request = replace(request, group=f"loadertune/{secrets.token_hex(8)}")
        seconds = patience.deadline - time.monotonic()
        return merging.answer(self._team.order("ask", self._number, request, seconds, patience))

    def stop(self) -> None:
        self._team.order("stop", self._number)


@contextlib.contextmanager
def team_of(group: Group, echo: Echo | None, folder: Path | None = None) -> Iterator[Team | None]:
    """Gives rank 0 the team at once. The other ranks follow its commands, and then get None."""
    with contextlib.closing(group), contextlib.closing(LocalCrew(echo, folder)) as crew:
        member = Member(group, crew)
        if group.rank:
            member.follow()
            yield None
            return
        try:
            yield Team(group, member)
        finally:
            with contextlib.suppress(RankLost):
                group.announce(None)
