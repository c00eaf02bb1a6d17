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
from loadertune.findings.machine import DESCRIPTOR_LIMIT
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
from loadertune.target import Script

logger = logging.getLogger(__name__)

_COSTLY_SHARE = 0.12  # A build is costly if it takes more than this share of the budget.
# A spare process is started only if more than this many bytes are free.
_MEMORY_FOR_A_SPARE = 4 << 30


class DatasetState(IntEnum):
    """What has been done to a process's dataset.

    None of it can be undone, so a request needs a process whose state is no later than the one that the
    request will leave.
    """

    AS_BUILT = 0  # Only forked workers have read it.
    PICKLED = 1  # Its tensors have moved to shared memory for good.
    READ = 2  # It may have opened files or started threads that workers would inherit.
    ALTERED = 3  # A remedy has changed how the process itself behaves.
    CACHED = 4  # Its cache is warm, so even in-process timings would lie.

    @classmethod
    def after(cls, settings: Settings) -> "DatasetState":
        """Returns what loading with these settings does to the dataset in the loader's own process."""
        if settings.multiprocessing_context == "fork":
            return cls.AS_BUILT
        if settings.num_workers > 0:
            return cls.PICKLED
        if changes_the_training_process(settings):
            return cls.ALTERED
        return cls.READ


@dataclass
class _Running:
    """A trial process that holds a built dataset, with what has been done to it so far."""

    process: Process
    number: int
    state: DatasetState = DatasetState.AS_BUILT
    kept_workers: Settings | None = None  # Its last trials left such workers running.
    has_lost_descriptors: bool = False  # Under file_system sharing, each worker that it started took one.


def _ran_out_of_descriptors(answer: object) -> bool:
    """Returns True if the answer is, or contains, a failure caused by the limit on open files."""
    failure = getattr(answer, "failure", answer)
    return isinstance(failure, Failure) and failure.code == DESCRIPTOR_LIMIT.code


class ProcessPool:
    """Sends each request to a trial process whose dataset is in a fit state, and builds one if none is."""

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
        self._loses_descriptors = False
        self._builds_are_costly = False
        self._running: list[_Running] = []
        self._unused: list[Process] = []  # These have been started, and have not built the dataset yet.
        self._asked_at = self._clock()

    def start(self, free_memory: int, with_a_spare: bool) -> None:
        """Starts the first trial process without waiting for it.

        With `with_a_spare` and enough memory, a second one starts too, and imports torch before it is needed.
        """
        self._free_memory = free_memory
        self._unused.append(self._start())
        if with_a_spare and free_memory > _MEMORY_FOR_A_SPARE:
            self._unused.append(self._start())

    def build_the_dataset(self) -> Built:
        """Builds the dataset for the first time, however long that takes, and records its time and size."""
        built = self._prepare(self._unused.pop(0))
        if isinstance(built, Failure):
            raise LoadertuneError(built.as_message(f"While building {self.build.options.target.name}"))
        self.build = replace(self.build, device="needed" if built.device else "unused")
        workload = built.workload
        self._loses_descriptors = workload.shares_by_file_system
        self._build_seconds = workload.build_seconds + workload.shuffle_seconds
        self._rebuild_seconds = workload.import_seconds + self._build_seconds
        process_bytes = workload.residence.imports + workload.residence.dataset
        self._only_one_fits = process_bytes > self._free_memory / 4
        return built

    def close(self) -> None:
        """Stops the processes that hold a dataset, to free their memory. A later request starts another."""
        to_stop = self._running
        self._running = []
        with contextlib.suppress(RankLost):
            for running in to_stop:
                running.process.stop()

    def weigh_builds_against(self, seconds: float) -> None:
        """Decides whether building the dataset again is too slow for a tuning that may take `seconds`.

        If it is, the pool keeps to one process at a time.
        """
        costly = _COSTLY_SHARE * seconds
        self._builds_are_costly = self._next_process_seconds > costly or self._rebuild_seconds > 3 * costly

    @property
    def one_at_a_time(self) -> bool:
        """True if the dataset is too large, or too slow to build, for two processes to hold it."""
        return self._only_one_fits or self._builds_are_costly

    def seconds_to_ready(self, settings: Settings) -> float:
        """Returns the time to build the dataset again for these settings, or 0 if there is no need.

        There is a need if each running process has changed its dataset in a way that would skew them, as
        reading it does for workers that are forked later.
        """
        return self._seconds_to_reach(DatasetState.after(settings))

    @property
    def seconds_to_inspect(self) -> float:
        """The time until some process could begin to profile or to inspect the dataset."""
        return self._seconds_to_reach(self._state_for_a_look())

    def _seconds_to_reach(self, state: DatasetState) -> float:
        """Returns the time to build the dataset again, or 0 if a running process's is not past `state`.

        The states run from untouched, through pickled and read, to cached, and none can be undone.
        """
        if self._suitable(state):
            return 0.0
        return self._next_process_seconds

    @property
    def _next_process_seconds(self) -> float:
        """The time until another trial process would have its dataset built."""
        # A script imports torch by itself, so its spare process cannot do that beforehand.
        has_a_head_start = self._unused and not isinstance(self.build.options.target, Script)
        if has_a_head_start:
            return self._build_seconds
        return self._rebuild_seconds

    def measure(self, request: Measure, waits: Waits) -> Trial:
        """Times a DataLoader in a child process whose dataset no earlier use would skew.

        If that process hangs or dies, the result is a failed trial.
        """
        answer, _ = self._ask(request, DatasetState.after(request.settings), waits)
        if isinstance(answer, Failure):
            answer = Trial(request.settings, failure=answer)
        return replace(answer, wall_seconds=self._clock() - self._asked_at)

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        """Times a few small batches in a child process whose dataset no earlier use would skew.

        If that process hangs or dies, the result records the failure.
        """
        answer, _ = self._ask(request, DatasetState.after(request.settings), waits)
        if isinstance(answer, Failure):
            answer = Calibration(request.settings, failure=answer)
        return replace(answer, wall_seconds=self._clock() - self._asked_at)

    def read(self, request: Read | ReadShares, waits: Waits, process: int | None = None) -> Reading:
        """Reads and hashes samples for the data checks, in the child with the number `process` if possible.

        The result has the number of the process that read them, or 0 if the dataset could not be built again.
        """
        state = DatasetState.after(request.settings)
        if process and isinstance(request, Read) and request.after_a_read:
            # This reading forks on purpose from a process that has read the dataset.
            state = self.state_of(process) or state
        answer, running = self._ask(request, state, waits, process)
        if isinstance(answer, Failure):
            answer = Reading(request.settings, failure=answer)
        if running is None:
            return replace(answer, process=0)
        return replace(answer, process=running.number)

    def profile(self, request: messages.Profile) -> TimeSpent:
        """Profiles loading in a trial process. The result is empty if that failed."""
        answer, _ = self._ask(request, self._state_for_a_look(), Waits())
        if isinstance(answer, Failure):
            return TimeSpent()
        return answer

    def inspect(self, request: messages.Inspect, waits: Waits) -> Traits | None:
        """Has a child process test whether threads or a cache suit the dataset. Returns None on failure."""
        answer, _ = self._ask(request, self._state_for_a_look(), waits)
        if isinstance(answer, Failure):
            return None
        return answer

    def state_of(self, process: int) -> DatasetState | None:
        """Returns what has been done to this numbered process's dataset, or None if the process ended."""
        for running in self._alive():
            if running.number == process:
                return running.state
        return None

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Returns the settings of any workers left running in the process that would time `settings`."""
        running = self._suitable(DatasetState.after(settings))
        if running is None:
            return None
        return running.kept_workers

    def retire_warm_processes(self) -> None:
        """Stops using each process that has read the dataset without workers, by marking it as cached.

        Reading has changed its dataset, as by filling a cache, so later measurements there would mislead.
        """
        for running in self._running:
            if running.state >= DatasetState.READ:
                running.state = DatasetState.CACHED

    def _alive(self) -> list[_Running]:
        """Forgets the processes that have ended, and returns the others."""
        self._running = [running for running in self._running if running.process.alive]
        return self._running

    def _state_for_a_look(self) -> DatasetState:
        """Returns how far a process's dataset may have been changed for it to serve a profile or inspection.

        Neither times anything exactly, so a process that extra code has altered will do, which can save a
        build.
        """
        states = {running.state for running in self._alive()}
        if DatasetState.ALTERED in states and DatasetState.READ not in states:
            return DatasetState.ALTERED
        return DatasetState.READ

    def _suitable(self, state: DatasetState, number: int | None = None) -> _Running | None:
        """Returns a running process whose dataset has been changed no further than `state`, or None.

        The states run from untouched, through pickled and read, to cached, and none can be undone. It prefers
        the process with this `number`, and otherwise the one that the request would change least.
        """
        suitable = [running for running in self._alive() if running.state <= state]
        return max(suitable, key=lambda running: (running.number == number, running.state), default=None)

    def _ask(
        self, request: Request[Answer], state: DatasetState, waits: Waits, number: int | None = None
    ) -> tuple[Answer | Failure, _Running | None]:
        """Sends the request to a child process, and returns the answer and the process that gave it.

        `state` says what the request does to the dataset, such as pickling or reading it. If every process's
        dataset has been changed further than that, it is built again. If that build fails, the answer is its
        failure, and the process is None. `number` names a preferred process.
        """
        running = self._suitable(state, number) or self._build_again()
        if isinstance(running, Failure):
            return running, None
        running.state = state
        self._asked_at = self._clock()
        answer = running.process.ask(request, self._deadline(), waits)

        failure = getattr(answer, "failure", None)
        if failure and failure.code == "device-busy":
            self.close()
            raise DeviceBusy(failure.message)
        if running.has_lost_descriptors and _ran_out_of_descriptors(answer):
            # Earlier trials may be to blame, so only a fresh process can tell whether these settings are.
            running.process.stop()
            self._running.remove(running)
            return self._ask(request, state, waits)
        if self._loses_descriptors and state is DatasetState.PICKLED:
            running.has_lost_descriptors = True
        if not isinstance(answer, Trial) or not answer.kept_workers:
            running.kept_workers = None
        elif not answer.reused_workers:
            running.kept_workers = answer.settings
        return answer, running

    def _build_again(self) -> _Running | Failure:
        """Builds the dataset in another trial process, and returns that process or the reason for failing."""
        if self._clock() + self._next_process_seconds > self._deadline():
            return Failure("out-of-time", "the budget left no time to build the dataset again")
        logger.debug("The dataset is built again, since no running process suits this measurement.")
        self._make_room()
        if not self._unused:
            self._unused.append(self._start())
        process = self._unused.pop()
        was_one_at_a_time = self.one_at_a_time
        built = self._prepare(process)
        if not isinstance(built, Failure):
            return self._running[-1]
        if self.one_at_a_time and not was_one_at_a_time:
            return self._build_again()  # This time, the other trial process is stopped first.
        return built

    def _make_room(self) -> None:
        """Stops all running processes but at most one, before another builds the dataset.

        One is kept if two can exist at once, since timing settings with and without workers in turns needs a
        process that has read the dataset and one that has not. A process with a warm cache is never kept, and
        one that has pickled its dataset only if there is no other.
        """
        kept = []
        if not self.one_at_a_time:
            usable = [running for running in self._running if running.state < DatasetState.CACHED]
            usable.sort(key=lambda running: running.state is DatasetState.PICKLED)
            kept = usable[:1]
        for running in self._running:
            if running not in kept:
                running.process.stop()
        self._running = kept

    def _start(self) -> Process:
        return self._launcher.start(self.file_system_sharing)

    def _prepare(self, process: Process) -> Built | Failure:
        """Has this new process build the dataset, and adds it to the pool.

        An error in the user's code is raised in the first build. In a later one it is returned as a failure,
        and the pool then uses one process at a time.
        """
        self._builds += 1
        self._running.append(_Running(process, self._builds))
        answer = process.ask(self.build, self._deadline())
        if not isinstance(answer, messages.UserError):
            return answer
        process.stop()
        if self._builds > 1:
            self._only_one_fits = True  # It may hold a lock, a port or a GPU that only one process can have.
            return Failure("crash", "the dataset could not be built again", answer.message)
        if answer.is_unsupported:
            raise Unsupported(answer.message)
        raise LoadertuneError(answer.message)
