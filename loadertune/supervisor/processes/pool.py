"""Reuses trial processes, since a dataset is slow to build, unless earlier trials would skew the next.

Pickling a dataset for spawned workers, or reading it in-process, changes it for good. The pool remembers what
has been done to each process's dataset, and builds another only when no running process suits a request.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

from loadertune.errors import DeviceBusy, LoadertuneError, Unsupported
from loadertune.protocol import messages
from loadertune.protocol.messages import (
    Answer,
    Build,
    Built,
    Calibrate,
    Measure,
    Read,
    ReadShares,
    Request,
    Waits,
)
from loadertune.protocol.reading import Reading, TimeSpent
from loadertune.remedies import changes_the_training_process
from loadertune.results import Calibration, Failure, Settings, Traits, Trial
from loadertune.supervisor.processes.launcher import Launcher, Process, RankLost

logger = logging.getLogger(__name__)

_COSTLY_SHARE = 0.12  # A build is costly if it takes more than this share of the budget.
_MEMORY_FOR_A_SPARE = 4 << 30


class DatasetState(IntEnum):
    """What trials have done to a process's dataset. None of it can be undone, so a request needs a process
    whose state is no later than the one that the request will leave.
    """

    AS_BUILT = 0  # only forked workers have read it
    PICKLED = 1  # its tensors have moved to shared memory for good
    READ = 2  # it may have opened files or started threads that workers would inherit
    ALTERED = 3  # a remedy has changed how the process itself behaves
    CACHED = 4  # its cache is warm, so even in-process timings would lie

    @classmethod
    def after(cls, settings: Settings) -> "DatasetState":
        if not settings.num_workers:
            return cls.ALTERED if changes_the_training_process(settings) else cls.READ
        return cls.AS_BUILT if settings.multiprocessing_context == "fork" else cls.PICKLED


@dataclass
class _Running:
    process: Process
    number: int
    state: DatasetState = DatasetState.AS_BUILT
    kept: Settings | None = None  # workers that its last trials left running


class ProcessPool:
    def __init__(
        self,
        build: Build,
        file_system_sharing: bool,
        launcher: Launcher,
        clock: Callable[[], float],
        deadline: Callable[[], float],
    ) -> None:
        self._clock = clock
        self._deadline = deadline  # It returns a time on that clock.
        self._launcher = launcher
        self.build = build
        self.file_system_sharing = file_system_sharing
        self._builds = 0
        self._build_seconds = 0.0
        self._rebuild_seconds = 0.0  # This includes the start of a new process.
        self._free_memory = 0
        self._only_one_fits = False
        self._builds_are_costly = False
        self._running: list[_Running] = []
        self._unused: list[Process] = []  # These have been started, and have not built the dataset yet.
        self._asked_at = self._clock()

    def start(self, free_memory: int, with_a_spare: bool) -> None:
        """Starts the first process without waiting for it. A spare imports torch meanwhile, off the clock."""
        self._free_memory = free_memory
        self._unused.append(self._start())
        if with_a_spare and free_memory > _MEMORY_FOR_A_SPARE:
            self._unused.append(self._start())

    def build_the_dataset(self) -> Built:
        """Builds the dataset for the first time, however long that takes."""
        built = self._prepare(self._unused.pop(0))
        if isinstance(built, Failure):
            raise LoadertuneError(built.told(f"While building {self.build.options.target.name}"))
        self.build = replace(self.build, device="needed" if built.device else "unused")
        workload = built.workload
        self._build_seconds = workload.build_seconds + workload.shuffle_seconds
        self._rebuild_seconds = workload.import_seconds + self._build_seconds
        self._only_one_fits = workload.residence.imports + workload.residence.dataset > self._free_memory / 4
        return built

    def close(self) -> None:
        """Frees what its processes hold. A later request starts another."""
        running, self._running = self._running, []
        with contextlib.suppress(RankLost):
            for one in running:
                one.process.stop()

    def weigh_builds_against(self, seconds: float) -> None:
        """`seconds` is the most that the tuning may take."""
        costly = _COSTLY_SHARE * seconds
        self._builds_are_costly = self._next_process_seconds > costly or self._rebuild_seconds > 3 * costly

    @property
    def one_at_a_time(self) -> bool:
        """Whether the dataset is too large or too slow to build for two processes to hold it."""
        return self._only_one_fits or self._builds_are_costly

    def seconds_to_ready(self, settings: Settings) -> float:
        if self._suitable(DatasetState.after(settings)):
            return 0.0
        return self._next_process_seconds

    @property
    def seconds_to_look(self) -> float:
        """Before a profile or an inspection could begin."""
        return 0.0 if self._suitable(self._any_that_has_read()) else self._next_process_seconds

    @property
    def _next_process_seconds(self) -> float:
        return self._build_seconds if self._unused else self._rebuild_seconds

    def measure(self, request: Measure, waits: Waits) -> Trial:
        answer, _ = self._ask(request, DatasetState.after(request.settings), waits)
        trial = answer if isinstance(answer, Trial) else Trial(request.settings, failure=answer)
        return replace(trial, wall_seconds=self._clock() - self._asked_at)

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        answer, _ = self._ask(request, DatasetState.after(request.settings), waits)
        done = answer if isinstance(answer, Calibration) else Calibration(request.settings, failure=answer)
        return replace(done, wall_seconds=self._clock() - self._asked_at)

    def state_of(self, process: int) -> DatasetState | None:
        """None once it has ended."""
        return next((r.state for r in self._running if r.number == process and r.process.alive), None)

    def read(self, request: Read | ReadShares, waits: Waits, process: int | None = None) -> Reading:
        as_it_is = (
            self.state_of(process) if process and isinstance(request, Read) and request.after_a_read else None
        )
        answer, running = self._ask(request, as_it_is or DatasetState.after(request.settings), waits, process)
        reading = answer if isinstance(answer, Reading) else Reading(request.settings, failure=answer)
        return replace(reading, process=running.number if running else 0)

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Those that are still running in the trial process that these settings would get."""
        running = self._suitable(DatasetState.after(settings))
        return running.kept if running else None

    def retire_warm_processes(self) -> None:
        for running in self._running:
            if running.state >= DatasetState.READ:
                running.state = DatasetState.CACHED

    def profile(self, request: messages.Profile) -> TimeSpent:
        answer, _ = self._ask(request, self._any_that_has_read(), Waits())
        return answer if isinstance(answer, TimeSpent) else TimeSpent()

    def inspect(self, request: messages.Inspect, waits: Waits) -> Traits | None:
        answer, _ = self._ask(request, self._any_that_has_read(), waits)
        return answer if isinstance(answer, dict) else None

    def _any_that_has_read(self) -> DatasetState:
        """For requests that time nothing exactly, and so are not worth another build."""
        states = {r.state for r in self._running if r.process.alive}
        is_all_there_is = DatasetState.ALTERED in states and DatasetState.READ not in states
        return DatasetState.ALTERED if is_all_there_is else DatasetState.READ

    def _suitable(self, state: DatasetState, number: int | None = None) -> _Running | None:
        self._running = [r for r in self._running if r.process.alive]
        fit = (r for r in self._running if r.state <= state)
        return max(fit, key=lambda r: (r.number == number, r.state), default=None)

    def _ask(
        self, request: Request[Answer], state: DatasetState, waits: Waits, number: int | None = None
    ) -> tuple[Answer | Failure, _Running | None]:
        running = self._suitable(state, number)
        if running is None:
            if self._clock() + self._next_process_seconds > self._deadline():
                return Failure("out-of-time", "the budget left no time to build the dataset again"), None
            self._make_room()
            logger.debug("The dataset is built again, since no running process suits this measurement.")
            process = self._unused.pop() if self._unused else self._start()
            was_one_at_a_time = self.one_at_a_time
            if isinstance(built := self._prepare(process), Failure):
                if self.one_at_a_time and not was_one_at_a_time:
                    return self._ask(request, state, waits)  # again, with the other trial process gone
                return built, None
            running = self._running[-1]
        running.state = state
        self._asked_at = self._clock()
        answer = running.process.ask(request, self._deadline(), waits)
        if (failure := getattr(answer, "failure", None)) and failure.code == "device-busy":
            self.close()
            raise DeviceBusy(failure.message)
        if not (isinstance(answer, Trial) and answer.kept_workers):
            running.kept = None
        elif not answer.reused_workers:
            running.kept = answer.settings
        return answer, running

    def _make_room(self) -> None:
        """Keeps at most one other: the race needs one that has read in-process and one that has not."""
        usable = [r for r in self._running if r.state < DatasetState.CACHED]
        kept = [] if self.one_at_a_time else sorted(usable, key=lambda r: r.state is DatasetState.PICKLED)[:1]
        for running in self._running:
            if running not in kept:
                running.process.stop()
        self._running = kept

    def _start(self) -> Process:
        return self._launcher.start(self.file_system_sharing)

    def _prepare(self, process: Process) -> Built | Failure:
        self._builds += 1
        self._running.append(_Running(process, self._builds))
        answer = process.ask(self.build, self._deadline())
        if isinstance(answer, messages.UserError):
            process.stop()
            if self._builds == 1:
                raise (Unsupported if answer.is_unsupported else LoadertuneError)(answer.message)
            self._only_one_fits = True  # it may hold a lock, a port or a GPU that only one process can have
            return Failure("crash", "the dataset could not be built again", answer.message)
        return answer
