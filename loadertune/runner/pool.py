"""Keeps hosts for as long as they are clean, and gives each request one that it can trust."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from loadertune.errors import LoadertuneError
from loadertune.model.calibration import Calibration
from loadertune.model.messages import Build, Built, Calibrate, Measure, Profile, Read, Refused, Waits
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
    kept: Settings | None = None  # workers that its last trials left running


class HostPool:
    def __init__(
        self, build: Build, file_system_sharing: bool, crew: Crew, deadline: Callable[[], float]
    ) -> None:
        self._deadline = deadline  # on time.monotonic()
        self._builds = 0
        self._rebuild_seconds = self._build_seconds = 0.0
        self._only_one_fits = self._builds_are_dear = False
        self._build, self._file_system_sharing, self._crew = build, file_system_sharing, crew
        self._leases: list[_Lease] = []
        self._spare: Asked | None = None
        self._asked_at = time.monotonic()

    def open(self, free_memory: int, spare: bool) -> Built:
        """Builds the dataset for the first time, however long that takes."""
        first = self._start()
        if spare and free_memory > 4 << 30:
            self._spare = self._start()  # its imports overlap the first one's, while nothing is timed
        built = self._prepare(first)
        if isinstance(built, Failure):
            raise LoadertuneError(built.told(f"While building {self._build.options.target.name}"))
        workload = built.workload
        self._build_seconds = workload.build_seconds + workload.shuffle_seconds
        self._rebuild_seconds = workload.import_seconds + self._build_seconds
        self._only_one_fits = workload.residence.imports + workload.residence.dataset > free_memory / 4
        return built

    def weigh_builds_against(self, seconds: float) -> None:
        """`seconds` is the most that the tuning may take."""
        dear = _DEAR_SHARE * seconds
        self._builds_are_dear = self._next_host_seconds > dear or self._rebuild_seconds > 3 * dear

    @property
    def frugal(self) -> bool:
        """One host at a time, and as few as possible."""
        return self._only_one_fits or self._builds_are_dear

    def seconds_to_ready(self, settings: Settings) -> float:
        if self._suitable(Wear.after(settings)):
            return 0.0
        return self._next_host_seconds

    @property
    def _next_host_seconds(self) -> float:
        return self._build_seconds if self._spare else self._rebuild_seconds

    def measure(self, request: Measure, waits: Waits) -> Trial:
        answer, _ = self._ask(request, Wear.after(request.settings), waits)
        trial = answer if isinstance(answer, Trial) else Trial(request.settings, failure=answer)
        return replace(trial, wall_seconds=time.monotonic() - self._asked_at)

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        answer, _ = self._ask(request, Wear.after(request.settings), waits)
        done = answer if isinstance(answer, Calibration) else Calibration(request.settings, failure=answer)
        return replace(done, wall_seconds=time.monotonic() - self._asked_at)

    def read(self, request: Read, waits: Waits, host: int | None = None) -> Reading:
        answer, lease = self._ask(request, Wear.after(request.settings), waits, host)
        reading = answer if isinstance(answer, Reading) else Reading(request.settings, failure=answer)
        return replace(reading, host=lease.number if lease else 0)

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Those that are still running in the host that these settings would get."""
        lease = self._suitable(Wear.after(settings))
        return lease.kept if lease else None

    def retire_in_process_hosts(self) -> None:
        for lease in self._leases:
            if lease.wear is Wear.READ:
                lease.wear = Wear.SPENT

    def profile(self, request: Profile) -> list[Hotspot]:
        answer, _ = self._ask(request, Wear.READ, Waits())
        return answer if isinstance(answer, list) else []

    def _suitable(self, wear: Wear, number: int | None = None) -> _Lease | None:
        self._leases = [lease for lease in self._leases if lease.host.alive]
        fit = (lease for lease in self._leases if lease.wear <= wear)
        return max(fit, key=lambda lease: (lease.number == number, lease.wear), default=None)

    def _ask(
        self, request: object, wear: Wear, waits: Waits, number: int | None = None
    ) -> tuple[Any, _Lease | None]:
        lease = self._suitable(wear, number)
        if lease is None:
            if time.monotonic() + self._next_host_seconds > self._deadline():
                return Failure("out-of-time", "the budget left no time to build the dataset again"), None
            self._make_room()
            host, self._spare = self._spare or self._start(), None
            was_frugal = self.frugal
            if isinstance(built := self._prepare(host), Failure):
                if self.frugal and not was_frugal:
                    return self._ask(request, wear, waits)  # again, with the other host gone
                return built, None
            lease = self._leases[-1]
        lease.wear = wear
        self._asked_at = time.monotonic()
        answer = lease.host.ask(request, Patience(self._deadline(), waits.batch_seconds, waits.start_seconds))
        if not (isinstance(answer, Trial) and answer.kept_workers):
            lease.kept = None
        elif not answer.reused_workers:
            lease.kept = answer.settings
        return answer, lease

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
        answer = host.ask(self._build, Patience(self._deadline()))
        if isinstance(answer, Refused):
            host.stop()
            if self._builds == 1:
                raise LoadertuneError(answer.message)
            self._only_one_fits = True  # it may hold a lock or a port that only one process can have
            return Failure("crash", "the dataset could not be built again", answer.message)
        assert isinstance(answer, Built | Failure)
        return answer
