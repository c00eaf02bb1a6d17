"""Tunes each of a script's loaders, line by line, and settles each line's answer on the script's own steps.

Each loader is searched alone, with its own share of the budget, and only one has trial processes at a time.
The loaders that one line builds then get one answer, since they take the same keywords. That answer is
confirmed in a race, which times it against the user's own settings, in turns, in the script's own loop.
"""

import contextlib
import functools
import itertools
import logging
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from loadertune.answer import call_names
from loadertune.answer.reach.survey import Survey
from loadertune.checks.judging import memory
from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.findings.script import UNSUPPORTED
from loadertune.options import Options
from loadertune.privacy import scrub
from loadertune.protocol.found import FoundLoader
from loadertune.results import Result, Settings
from loadertune.script.own_flags import script_flags
from loadertune.script.real_steps import race_on_real_steps
from loadertune.script.whole_run import seconds_outside, whole_run
from loadertune.search.backend import Listener
from loadertune.search.budget import Budget
from loadertune.search.racing.schedule import FEWEST_REAL_STEPS
from loadertune.supervisor.challenger import (
    best_keywords_of,
    check_the_shared_challenger,
    may_stay,
)
from loadertune.supervisor.decide import decide
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.job import Job, TunedLine
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import RankLost
from loadertune.supervisor.result import summary
from loadertune.supervisor.stages import run_stages
from loadertune.target import Script

logger = logging.getLogger(__name__)

# Of a given --budget, the training loader gets this many times the share of any other.
_TRAINING_WEIGHT = 2.0
_SEARCH_SHARE = 0.65  # Where a race on real steps follows, the search gets this part of its loader's share.
_LEAST_SECONDS = 1.0


class ScriptJob(Job):
    """Tunes all of a script's loaders, one source line at a time, and joins their results into one."""

    def __init__(self, options: Options, listener: Listener, environment: Environment) -> None:
        """Prepare to tune a script whose loaders have been found already, by a first run of it."""
        super().__init__(options, listener, environment)
        assert isinstance(options.target, Script)
        assert options.target.found
        self._script = options.target
        self._found = options.target.found.tuned
        self._found_as: dict[LoaderTuning, FoundLoader] = {}
        # Each loader has a budget of its own. This one is the whole job's, and has no limit under `auto`.
        self._budget = Budget(options.budget or math.inf, environment.clock)
        self._kept_for_the_race = 0.0

    def _tune_loaders(self) -> None:
        """Group the script's loaders by the source line that builds them, and tune each group."""
        self._budget.resume()
        found_by_place = defaultdict(list)
        for found in self._found:
            found_by_place[found.site.place].append(found)
        for on_one_line in found_by_place.values():
            line = TunedLine(is_complete=len(on_one_line) == 1)
            self._lines.append(line)
            self._tune_line(line, on_one_line)

    def _tune_line(self, line: TunedLine, on_one_line: list[FoundLoader]) -> None:
        """Tune each loader that one DataLoader call of the script builds, and confirm one setting for all.

        `on_one_line` has those loaders, and their tunings are added to `line`. An error in the script's
        training loader ends the tuning. An error in any other loader is reported in the result, and ends only
        the work on this call.
        """
        self._kept_for_the_race = 0.0
        for found in on_one_line:
            try:
                self._search(found, line)
            except (RankLost, DeviceBusy):
                raise
            except LoadertuneError as error:
                if found is self._found[0]:
                    raise
                self._give_up_on(found, line, str(error))
                return
        # The line's loaders get the same settings, so the workers of all must fit on the machine together.
        for loader, other in itertools.permutations(line.loaders, 2):
            loader.runner.constraints.beside.append(functools.partial(_added_footprint, other))
        line.is_complete = True
        try:
            self._settle(line)
        finally:
            for loader in line.loaders:
                loader.pool.close()
                loader.runner.budget.pause()

    def _search(self, found: FoundLoader, line: TunedLine) -> None:
        """Check one loader's data and search its settings, and add its tuning to `line`.

        Raise an error if none of its settings may be used. Its processes are stopped afterwards, so that they
        do not disturb the timing of the next loader. `line` collects the loaders of the same DataLoader call.
        """
        if found is not self._found[0]:
            self._listener.doing(f"Turning to loader {found.number}, at {found.site.place}")
        awaits_real_steps = not line.loaders and found.most_real_steps >= FEWEST_REAL_STEPS
        options = self._options_for(found, self._seconds_for_a_search(awaits_real_steps))
        with self._budget.paused():  # As with a TARGET, a first build is not on the budget.
            tuning = self._set_up(options, spare_process=False)
        tuning.awaits_real_steps = awaits_real_steps
        for earlier_line in self._lines[:-1]:
            self._make_room_for(earlier_line, tuning)
        self._found_as[tuning] = found
        line.loaders.append(tuning)
        self._update_other_seconds()
        try:
            run_stages(tuning)
            summary.require_eligible(tuning, decide([tuning]).settings_for(tuning))
        finally:
            tuning.pool.close()
            tuning.runner.budget.pause()

    def _make_room_for(self, line: TunedLine, tuning: LoaderTuning) -> None:
        """Count the memory and open files of already tuned loaders' workers against `tuning`'s limits.

        `line` has the loaders of an earlier DataLoader call. In real training, the workers of both will be
        alive at the same time.
        """
        for other in line.loaders:
            footprint = _added_footprint(other, line.decision().settings_for(other))
            tuning.runner.constraints.settled_beside.append(footprint)

    def _options_for(self, found: FoundLoader, seconds: float | None) -> Options:
        """Return the options for tuning one of the script's loaders, with a budget of `seconds`."""
        options = replace(
            self._options,
            target=replace(self._script, tuned=self._found.index(found)),
            budget=seconds,
            epochs=self._passes_of(found),
        )
        if found is self._found[0]:
            return replace(options, batches=options.batches or found.batches)
        # The user's --batches, --step-time and --study are meant for the training loader only.
        return replace(options, batches=found.batches, step_time=0.0, study=None)

    def _passes_of(self, found: FoundLoader) -> int:
        """Return how many times the run to optimise for goes through this loader.

        For the training loader, that is the script's number of epochs or --epochs. Any other loader's passes
        are scaled by the same ratio as the epochs.
        """
        script_epochs = self._found[0].passes
        epochs = self._options.epochs
        if script_epochs and self._script.reads_epochs:
            epochs = script_epochs
        if found is self._found[0]:
            return epochs
        passes = (found.passes or 1) * epochs / (script_epochs or 1)
        return max(1, round(passes))

    @property
    def _loaders_to_come(self) -> int:
        """The number of the script's loaders whose search has not begun."""
        return len(self._found) - len(self._loaders)

    def _seconds_for_a_search(self, awaits_real_steps: bool) -> float | None:
        """Return the next loader's share of --budget for its search, or None under `--budget auto`.

        The training loader comes first and gets a double share, and the others split what is left. Part of
        each share is set aside for the final timing against the user's own settings. If that will be in the
        script's own training loop (`awaits_real_steps`), the search gets only the rest.
        """
        if self._options.budget is None:
            return None
        if not self._loaders:
            share = self._options.budget * _TRAINING_WEIGHT / (_TRAINING_WEIGHT + len(self._found) - 1)
        else:
            left = self._budget.left
            share = max(left - self._kept_for_the_race, left / 2) / self._loaders_to_come
            if share < _LEAST_SECONDS:
                raise LoadertuneError("The budget had no time left for it. Raise --budget.")
        self._kept_for_the_race += (1 - _SEARCH_SHARE) * share
        if awaits_real_steps:
            return _SEARCH_SHARE * share
        return share

    def _give_up_on(self, found: FoundLoader, line: TunedLine, why: str) -> None:
        """Drop a loader that could not be tuned, and record why for the result.

        `line` has the loaders that the same DataLoader call builds. If some of those were tuned, this is
        reported as a problem, since they then cannot get their new settings either.
        """
        line.loaders = [loader for loader in line.loaders if self._found_as[loader] is not found]
        first_line, *more_lines = scrub(why, self._loaders[0].secrets).splitlines()
        cause = " ".join([first_line, *more_lines[-1:]])
        message = f"Loader {found.number} at {found.site.place} was not tuned"
        if line.loaders:
            outcome = "stays as it is" if may_stay(line.loaders) else "gets no workers"
            message += f", so the line that builds it {outcome}. {cause}"
            self._notes.append(UNSUPPORTED.finding(message, level="problem"))
        else:
            self._notes.append(UNSUPPORTED.finding(f"{message}. {cause}", level="note"))

    def _settle(self, line: TunedLine) -> None:
        """Take the last measurements for the loaders of one DataLoader call, once all are searched.

        Each loader gets more time. If there are several, the best settings for them all are checked on each
        one's data. Then the best settings and the user's own are timed in turns, in the script's training
        loop.
        """
        is_shared = len(line.loaders) > 1
        for loader in line.loaders:
            budget = loader.runner.budget
            if not budget.extends:
                budget.grant(self._budget.left / (1 + self._loaders_to_come))
            elif is_shared:
                budget.grant(max(budget.base, budget.left_at_most))
            else:
                budget.resume()
        self._update_other_seconds()
        if is_shared:
            check_the_shared_challenger(line.loaders)

        found = self._found_as[line.loaders[0]]
        race_on_real_steps(line.loaders, found, self._script.measures_step, self._environment.launcher)

    def _update_other_seconds(self) -> None:
        """Tell each loader how long the script's run takes, apart from the loaders of its DataLoader call.

        Extra code is recommended only if it shortens the whole run enough, so each decision needs that
        figure.
        """
        assert self._script.found
        training = self._loaders[0]
        turns = []
        if training.race:
            turns = training.race.real_turns
        outside = seconds_outside(turns, training.workload.epochs, self._script.found)
        lines = [line for line in self._lines if line.loaders]
        runs = {}
        for line in lines:
            runs.update(_runs_without_code(line))
        for line in lines:
            also_trains = any(loader.workload.also_trains for loader in line.loaders)
            seconds = outside
            for other, run_seconds in runs.items():
                if other in line.loaders:
                    continue
                # Loaders that feed the same steps add only their waits to each other's runs.
                shares_the_steps = other.workload.also_trains or (also_trains and other is training)
                added_seconds = run_seconds
                if shares_the_steps:
                    added_seconds -= other.workload.training_seconds
                seconds += max(0.0, added_seconds)
            for loader in line.loaders:
                loader.other_seconds = seconds

    def _results(self, interrupted: bool) -> list[Result]:
        """Return each loader's result, decided with the latest times for the rest of the script's run."""
        self._update_other_seconds()
        return super()._results(interrupted)

    def _joined(self, results: list[Result], interrupted: bool) -> Result:
        """Merge the loaders' results into one, which is the training loader's with the others attached.

        It adds the time of the whole script, and any of its own flags that would give the recommended
        settings.
        """
        pairs = zip(self._loaders, results, strict=True)
        results = [self._with_the_whole_site(loader, result) for loader, result in pairs]
        if not interrupted and not self._has_unseen_loaders():
            results = self._with_script_flags(results)
        training, *others = results
        result = replace(training, other_loaders=tuple(others), tuning_seconds=self._budget.spent)
        assert self._script.found
        return replace(result, whole_run=whole_run(results, self._script.found))

    def _with_the_whole_site(self, loader: LoaderTuning, result: Result) -> Result:
        """Return the result with a complete record of the script's call that builds its loader.

        It adds the dataset code that each rank checked, and facts from the script's source: a hash of the
        code that sets the dataset up, whether the call takes keywords, and whether it may build other loaders
        or get another `worker_init_fn`. `exec` and `apply` use that record to tell whether the answer still
        fits the script.
        """
        assert self._script.found
        assert result.workload.site
        site = result.workload.site
        position = self._found.index(self._found_as[loader])
        for rank in self._script.found.by_rank:
            theirs = rank.tuned[position].site.checked
            if site.checked and theirs:
                site = replace(site, checked=site.checked.joined(theirs))
        site = Survey(site, Path.cwd()).completed()
        if call_names.changed_files([site], Path.cwd()):
            site = replace(site, set_up="")  # It was edited during the tuning, so `apply` will refuse.
        return replace(result, workload=result.workload.but(site=site))

    def _has_unseen_loaders(self) -> bool:
        """Return True if a flag of the script, such as `--workers`, may reach a loader that we never saw.

        Such a loader's data was not checked, so the flags must not be suggested.
        """
        assert self._script.found
        if not self._script.found.flags:
            return False
        sites = [found.site for found in self._found]
        places = [built.place for built in self._script.found.built]
        for site in sites:
            survey = Survey(site, Path.cwd())
            if survey.has_unseen_uses(sites):
                logger.debug(
                    "No flag is offered, since %s also builds a loader that was not seen.", site.place
                )
                return True
            for place in survey.unseen_calls_with_a_count(places):
                logger.debug(
                    "No flag is offered, since it may reach the loader at %s, which was not seen.", place
                )
                return True
        return False

    def _with_script_flags(self, results: list[Result]) -> list[Result]:
        """Return the results, each with the settings that flags such as `--workers 4` would give its loader.

        Those are the script's own flags, which spare the user an edit. The result is complete without them,
        so an error or Ctrl-C here only leaves them out.
        """
        by_number = {}
        for loader, result in zip(self._loaders, results, strict=True):
            by_number[self._found_as[loader].number] = loader, result
            budget = loader.runner.budget
            # The settings that the flags give will need time for a data check.
            if budget.extends:
                budget.grant(budget.base)
            else:
                budget.grant(self._budget.left)
        shortcuts = {}
        with contextlib.suppress(KeyboardInterrupt, LoadertuneError):
            shortcuts = script_flags(self._script, by_number, self._environment.launcher, self._listener)
        return [replace(result, shortcut=shortcuts.get(number)) for number, (_, result) in by_number.items()]


def _runs_without_code(line: TunedLine) -> dict[LoaderTuning, float]:
    """Return the run time of each loader of one DataLoader call, with the best keywords and no extra code.

    The script's other calls judge against these times whether their own extra code gains enough. Using the
    final answers would make each call's decision depend on the others'.
    """
    first = line.loaders[0]
    on_real_steps = first.race.real_estimates() if first.race else {}
    keywords = best_keywords_of(line.loaders)
    runs = {}
    for loader in line.loaders:
        forecast = loader.runner.forecast
        if forecast is None:
            continue
        settings = keywords or loader.baseline
        if loader is first and settings in on_real_steps:
            runs[loader] = on_real_steps[settings].projected_seconds
        else:
            runs[loader] = forecast.estimate(settings).projected_seconds
    return runs


def _added_footprint(loader: LoaderTuning, settings: Settings) -> memory.Footprint:
    """Return the memory and open files that this loader's workers would add to the training process's."""
    trials = loader.runner.log.trials
    platform = loader.runner.space.platform
    with_workers = memory.footprint(settings, loader.workload, trials, platform)
    without_workers = memory.footprint(Settings(), loader.workload, trials, platform)
    return with_workers.less(without_workers)
