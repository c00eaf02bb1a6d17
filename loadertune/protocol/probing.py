"""A probe takes a measurement while a DataLoader reads, in the trial process or inside the workers.

A worker is another process, and all that comes back from it is what `collate_fn` returns. So an instrumented
loader replaces `collate_fn`, calls a list of probes around each fetch, and sends back their reports in place
of the batch. Calibration's clocks and the hashing of samples are such probes, and a check may bring its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loadertune.results import Context, Settings


@dataclass(frozen=True)
class ProbedLoader:
    """What a probe in the trial process can see of the user's loader."""

    loader: Any  # The user's own DataLoader, from which a probe must not read.
    indices: Callable[[], Iterator[Any]]  # Gives what the loader's sampler, or batch sampler, would give.


@dataclass(frozen=True)
class FinishedPasses:
    """How a reading went, for a probe that decides whether an extra pass is affordable."""

    settings: Settings
    sample_seconds: float
    # The time until a stream's first sample, which every pass pays again. It is 0 for a map-style dataset.
    restart_seconds: float


@dataclass(frozen=True)
class Experiment:
    """What a probe needs to read from fresh copies of the dataset, with `run_in_fake_workers`."""

    context: Context  # Workers have just been seen to work under this start method.
    groups: list[Any]  # The indices that every reading fetches. A stream has none.
    seconds: float  # A pass of the reading was given this long.
    sample_seconds: float
    longest_wait: float  # A copy that has not answered after this long is taken to hang.
    show_progress: Callable[[], None]  # Call this while waiting, or the trial process is taken to hang.
    is_a_script: bool


@dataclass
class ProbedFetch:
    """One fetch from the dataset, as a probe in the worker sees it."""

    worker: int  # The worker's id, which is 0 when loading in-process.
    number: int  # How many fetches this worker has been sent before this one, in this pass.
    dataset: Any  # This is the copy of the dataset that this process holds.
    collate_fn: Callable[[Any], Any]  # This is the collate function of the user's loader.
    is_batched: bool  # True if `index` and `data` are lists, which is so unless `batch_size` is None.
    index: Any  # A stream has no indices, so it gets None in place of each.
    plan: Any  # Instructions from the run that issued the fetch, for that run's own probes.
    data: Any = None  # What the dataset returned. It is None before the fetch.
    collate_error: str = ""  # What `collate_fn` said, if a probe has asked for the batch and it raised.
    _batches: list[Any] = field(default_factory=list)  # This holds the result of `collated`, once it has run.

    def collated(self) -> Any:
        """Returns the batch that the user's `collate_fn` makes of the fetched samples, or None if it raises.

        It runs once however many probes ask, since it may draw random numbers or keep a count.
        """
        if not self._batches:
            try:
                batch = self.collate_fn(self.data)
            except Exception as error:
                # It may need a full batch. If it is broken, the first trial says so.
                self.collate_error = str(error)
                batch = None
            self._batches.append(batch)
        return self._batches[0]


class Probe:
    """Takes one measurement. Override only the methods that it needs.

    A *reading* makes two or three short passes over the dataset with real workers. Each worker fetches no
    more than about a hundred samples of a map-style dataset in a pass, so a slow trend needs `in_last_pass`.

    For each reading that a check `wants_probe` for, its probe's methods are called in this order:

        trial process                    each worker
        -------------                    -----------
        before_reading
                                         after_start
                                         before_fetch, after_fetch     (for every fetch of every pass)
        after_pass                                                     (for every pass)
        wants_last_pass
                                         in_last_pass                  (in worker 0 only)
        after_reading
        experiment                                                     (if the reading succeeded)

    The workers have a copy of their own, which is made before `before_reading` and must pickle. So `self`
    carries nothing between the two columns, and workers that restart begin with a fresh copy. What
    `after_fetch` and `in_last_pass` return, unless it is None, is a *report*, and must pickle too.
    `after_reading` turns the reports into the *measurement*, which the supervisor gives to the check's
    `judge_measurement`. The supervisor never imports torch, so a measurement holds plain values, or classes
    from the check's judge.py.

    An error in a worker's method fails the reading as if the dataset had raised it, so a probe that runs
    the user's code in an unusual way must catch what that raises.

    `find_hazard` stands apart from this order, because it runs when no worker may be started yet.
    """

    def find_hazard(self, probed: ProbedLoader) -> Any:
        """Looks for something that would make it unsafe even to try workers, and returns None if all is well.

        The trial process, which holds the dataset, calls this once it has built it, and again before it forks
        workers after reading samples itself. Any other value goes to `judge_hazard` of the data check that
        made this probe.
        """
        return None

    def before_reading(self, probed: ProbedLoader) -> None:
        """The main process calls this once, before it starts the workers that will read and hash samples."""

    def after_start(self) -> None:
        """Each worker calls this after the user's `worker_init_fn`, and before it touches the dataset."""

    def before_fetch(self, fetch: ProbedFetch) -> None:
        """Each worker calls this just before it asks the dataset for `fetch.index`."""

    def after_fetch(self, fetch: ProbedFetch) -> Any:
        """Each worker calls this once `fetch.data` is there. It returns a report for `after_pass`, or None.

        It must leave the dataset and the random generators as they are, since later samples are compared.
        """
        return None

    def after_pass(self, reports: list[Any]) -> list[Any]:
        """The main process calls this with what `after_fetch` returned in one pass, and keeps the result.

        A probe whose reports hold tensors must let go of them here, since each keeps a file open.
        """
        return reports

    def wants_last_pass(self, passes: FinishedPasses) -> bool:
        """Returns True to get one extra pass, in which worker 0 calls `in_last_pass` before it is killed.

        The main process asks this after the last ordinary pass, while the workers are still alive.
        """
        return False

    def in_last_pass(self, fetch: ProbedFetch) -> Any:
        """Worker 0 calls this once, if `wants_last_pass` asked. It returns a report to send back, or None.

        The worker is killed afterwards, so this may read from `fetch.dataset` at will and change any state.
        It runs on the copy that saw that worker's last ordinary pass, one probe after another.
        It should return within a few seconds, or the watchdog takes it for a hang.
        """
        return None

    def after_reading(self, probed: ProbedLoader, reports: list[Any]) -> Any:
        """Turns the workers' reports into the measurement that this probe's data check will judge.

        The main process calls this when the workers have ended, even if reading failed. By default, the
        measurement is the list of all reports, in the order of their arrival.
        """
        return reports

    def experiment(self, probed: ProbedLoader, experiment: Experiment) -> Any:
        """Takes a measurement that needs fresh copies of the dataset, in processes of the probe's own.

        The main process calls this last. What it returns, unless that is None, takes the place of what
        `after_reading` returned.
        """
        return None
