"""Tunes a job's loaders, and gives a result however that ends.

A TARGET is a job with one loader. `ScriptJob` adds what a script needs: several loaders, and a race on its
own steps. Once the first dataset is built, Ctrl-C or a lost rank gives the best answer so far.
"""

import contextlib
import logging
from dataclasses import dataclass, field, replace

from loadertune.answer.snippet import with_whole_snippet
from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.findings.machine import device_busy
from loadertune.findings.notes import STUDY_NOT_SAVED
from loadertune.findings.ranks import RANK_LOST
from loadertune.options import Options
from loadertune.privacy import public_options
from loadertune.results import Finding, Result
from loadertune.search.backend import Listener
from loadertune.supervisor.decide import Decision, decide
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import RankLost
from loadertune.supervisor.result import summary
from loadertune.supervisor.setup import set_up
from loadertune.supervisor.stages import run_stages

logger = logging.getLogger(__name__)


@dataclass
class TunedLine:
    """The loaders that one call builds, as far as their tuning has come."""

    loaders: list[LoaderTuning] = field(default_factory=list)
    # A line with several loaders may take an answer only once every one of them has been searched.
    is_complete: bool = True

    def decision(self) -> Decision:
        """Returns the decision for these loaders, from whatever has been measured so far."""
        return decide(self.loaders, self.is_complete)


class Job:
    """Runs the tuning of a TARGET, from building its dataset to the result. `run` is the entry point."""

    def __init__(self, options: Options, listener: Listener, environment: Environment) -> None:
        self._options = options
        self._listener = listener
        self._environment = environment
        self._lines: list[TunedLine] = []
        self._notes: list[Finding] = []
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def run(cls, options: Options, listener: Listener, environment: Environment) -> Result:
        """Tunes the target's DataLoader settings, and returns the result.

        If the GPU turns out to be busy, the tuning starts again on the CPU.
        """
        if options.study:
            from loadertune.search.storage import check_is_study  # This imports Optuna, which takes a moment.

            check_is_study(options.study)
        try:
            return cls(options, listener, environment)._run()
        except DeviceBusy as error:
            # Timings with the copy to the device and without it do not compare, so none of them are kept.
            logger.debug("The tuning starts again on the CPU, because the device is busy.")
            on_the_cpu = replace(options, device="cpu", study=None)
            result = cls(on_the_cpu, listener, environment)._run()
            return replace(result, findings=(device_busy(str(error)), *result.findings))

    def _run(self) -> Result:
        """Tunes the loaders and builds the result, which after Ctrl-C or a lost rank is the best so far."""
        with self._cleanup:
            interrupted = False
            try:
                self._tune_loaders()
            except (KeyboardInterrupt, RankLost) as error:
                if not self._loaders:
                    raise
                interrupted = True
                if isinstance(error, RankLost):
                    self._notes.append(RANK_LOST.finding(str(error)))
            results = self._results(interrupted)
            result = self._joined(results, interrupted)
            result = replace(result, options=public_options(self._options))
            result = with_whole_snippet(result)
            self._record(result)
            findings = (*self._notes, *result.findings)
            return replace(result, findings=findings)

    def _record(self, result: Result) -> None:
        """Saves the recommendation in the Optuna study. Neither Ctrl-C nor a bad file loses the result."""
        try:
            with contextlib.suppress(KeyboardInterrupt):
                self._loaders[0].search.record(result.recommendation)
        except LoadertuneError as error:
            self._notes.append(STUDY_NOT_SAVED.finding(str(error)))

    @property
    def _loaders(self) -> list[LoaderTuning]:
        """All the loaders whose tuning has begun, grouped by the DataLoader call that builds them."""
        loaders = []
        for line in self._lines:
            loaders += line.loaders
        return loaders

    def _tune_loaders(self) -> None:
        """Builds the one loader that the user named, and checks and tunes it.

        `ScriptJob` overrides this for a script's several loaders.
        """
        tuning = self._set_up(self._options, spare_process=True)
        self._lines.append(TunedLine(loaders=[tuning]))
        run_stages(tuning)

    def _set_up(self, options: Options, spare_process: bool) -> LoaderTuning:
        """Builds a loader's dataset, and returns the state of its tuning.

        Its Optuna study is closed when the job ends. With `spare_process`, a second child process starts
        early.
        """
        tuning = set_up(options, self._listener, self._environment, spare_process)
        self._cleanup.callback(tuning.search.close)
        return tuning

    def _results(self, interrupted: bool) -> list[Result]:
        """Decides the settings for each DataLoader call, and returns one result for each loader."""
        if interrupted:
            for loader in self._loaders:
                loader.checks.judge()  # Ctrl-C may have come between taking a reading and judging it.
        results = []
        for line in self._lines:
            if not line.loaders:
                continue
            decision = line.decision()
            for loader in line.loaders:
                settings = decision.settings_for(loader)
                logger.debug("The answer is %s, because %s.", settings, decision.reason.value)
                results.append(summary.result_of(loader, decision, interrupted))
        return results

    def _joined(self, results: list[Result], interrupted: bool) -> Result:
        """Makes the job's one result from those of its loaders."""
        (result,) = results
        return result
