"""Keeps hosts for as long as they are clean, and gives each request one that it can trust."""

import math
import time
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from loadertune.errors import LoadertuneError
from loadertune.model.messages import Build, Built, Measure, Profile, Read, Refused
from loadertune.model.reading import Hotspot, Reading
from loadertune.model.settings import Settings
from loadertune.model.trial import Failure, Trial
from loadertune.runner.crew import Asked, Crew
from loadertune.runner.watchdog import Patience

_DEAR_SHARE = 0.12  # of the budget, for one build


class Wear(IntEnum):
    """What a host's dataset has been through. A request needs a host no more worn than it will leave it."""

    FORKED = 0
    PICKLED = 1  # its tensors have moved to shared memory for good
    READ = 2  # it may have opened files or started threads that workers would inherit
    SPENT = 3  # its cache is warm, so even in-process timings would lie

    @classmethod
    def after(cls, settings: Settings) -> "Wear":
        if not settings.num_workers:
            return cls.READ
        return cls.FORKED if settings.multiprocessing_context == "fork" else cls.PICKLED


@dataclass
class _Lease:
    host: Asked
    number: int
    wear: Wear = Wear.FORKED


class HostPool:
    def __init__(self, build: Build, file_system_sharing: bool, crew: Crew) -> None:
        self.deadline = math.inf
        self._builds = 0
        self.rebuild_seconds = self._build_seconds = 0.0
        self.frugal = False  # one host at a time, and as few as possible
        self._build, self._file_system_sharing, self._crew = build, file_system_sharing, crew
        self._leases: list[_Lease] = []
        self._spare: Asked | None = None
        self._asked_at = time.monotonic()

    def open(self, free_memory: int, spare: bool) -> Built:
        """Builds the dataset for the first time, however long that takes, and starts the budget."""
        first = self._start()
        if spare and free_memory > 4 << 30:
            self._spare = self._start()  # its imports overlap the first one's, while nothing is timed
        built = self._prepare(first)
        if isinstance(built, Failure):
            raise LoadertuneError(built.told(f"While building {self._build.options.target.name}"))
        workload, budget = built.workload, self._build.options.budget_seconds
        self.deadline = time.monotonic() + budget
        self.rebuild_seconds = workload.import_seconds + workload.build_seconds
        size = workload.residence.imports + workload.residence.dataset
        self._build_seconds = workload.build_seconds
        dear = (
            self._next_host_seconds > _DEAR_SHARE * budget or self.rebuild_seconds > 3 * _DEAR_SHARE * budget
        )
        self.frugal = dear or size > free_memory / 4
        return built

    def seconds_to_ready(self, settings: Settings) -> float:
        if self._suitable(Wear.after(settings)):
            return 0.0
        return self._next_host_seconds

    @property
    def _next_host_seconds(self) -> float:
        return self._build_seconds if self._spare else self.rebuild_seconds

    def measure(self, request: Measure, batch_seconds: float | None) -> Trial:
        answer, _ = self._ask(request, Wear.after(request.settings), batch_seconds)
        trial = answer if isinstance(answer, Trial) else Trial(request.settings, failure=answer)
        return replace(trial, wall_seconds=time.monotonic() - self._asked_at)

    def read(self, request: Read, batch_seconds: float | None, host: int | None = None) -> Reading:
        answer, lease = self._ask(request, Wear.after(request.settings), batch_seconds, host)
        reading = answer if isinstance(answer, Reading) else Reading(request.settings, failure=answer)
        return replace(reading, host=lease.number if lease else 0)

    def retire_in_process_hosts(self) -> None:
        for lease in self._leases:
            if lease.wear is Wear.READ:
                lease.wear = Wear.SPENT

    def profile(self, seconds: float) -> list[Hotspot]:
        answer, _ = self._ask(Profile(seconds), Wear.READ, None)
        return answer if isinstance(answer, list) else []

    def _suitable(self, wear: Wear, number: int | None = None) -> _Lease | None:
        self._leases = [lease for lease in self._leases if lease.host.alive]
        fit = (lease for lease in self._leases if lease.wear <= wear)
        return max(fit, key=lambda lease: (lease.number == number, lease.wear), default=None)

    def _ask(
        self, request: object, wear: Wear, batch_seconds: float | None, number: int | None = None
    ) -> tuple[Any, _Lease | None]:
        lease = self._suitable(wear, number)
        if lease is None:
            if time.monotonic() + self._next_host_seconds > self.deadline:
                return Failure("out-of-time", "the budget left no time to build the dataset again"), None
            self._make_room()
            host, self._spare = self._spare or self._start(), None
            was_frugal = self.frugal
            if isinstance(built := self._prepare(host), Failure):
                if self.frugal and not was_frugal:
                    return self._ask(request, wear, batch_seconds)  # again, with the other host gone
                return built, None
            lease = self._leases[-1]
        lease.wear = wear
        self._asked_at = time.monotonic()
        return lease.host.ask(request, Patience(self.deadline, batch_seconds)), lease

    def _make_room(self) -> None:
        """Keeps at most one other host: the race needs one that has read in-process and one that has not."""
        usable = [lease for lease in self._leases if lease.wear < Wear.SPENT]
        kept = [] if self.frugal else sorted(usable, key=lambda lease: lease.wear is Wear.PICKLED)[:1]
        for lease in self._leases:
            if lease not in kept:
                lease.host.stop()
        self._leases = kept

    def _start(self) -> Asked:
        return self._crew.start(self._file_system_sharing)

    def _prepare(self, host: Asked) -> Built | Failure:
        self._builds += 1
        self._leases.append(_Lease(host, self._builds))
        answer = host.ask(self._build, Patience(self.deadline))
        if isinstance(answer, Refused):
            host.stop()
            if self._builds == 1:
                raise LoadertuneError(answer.message)
            self.frugal = True  # it may hold a lock or a port that only one process can have
            return Failure("crash", "the dataset could not be built again", answer.message)
        assert isinstance(answer, Built | Failure)
        return answer
