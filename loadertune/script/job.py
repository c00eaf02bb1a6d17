"""Tunes each of a script's loaders, line by line, and settles each line's answer on the script's own steps.

Each loader is searched alone, with its own share of the budget, and only one has trial processes at a time.
The loaders that one line builds then get one answer, since they take the same keywords.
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

_FEWEST_REAL_STEPS = 24  # With fewer to spare, the race uses the stand-in step.
# Of a given --budget, the training loader gets this many times the share of any other.
_TRAINING_WEIGHT = 2.0
_SEARCH_SHARE = 0.65  # Where a race on real steps follows, the search gets this part of its loader's share.
_LEAST_SECONDS = 1.0


class ScriptJob(Job):
    def __init__(self, options: Options, listener: Listener, environment: Environment) -> None:
        super().__init__(options, listener, environment)
        assert isinstance(options.target, Script) and options.target.found
        self._script = options.target
        self._found = options.target.found.tuned
        self._found_as: dict[LoaderTuning, FoundLoader] = {}
        # Each loader has a budget of its own. This one is the whole job's, and has no limit under `auto`.
        self._budget = Budget(options.budget or math.inf, environment.clock)
        self._kept_for_the_race = 0.0

    def _tune_loaders(self) -> None:
        self._budget.resume()
        found_by_place = defaultdict(list)
        for found in self._found:
            found_by_place[found.site.place].append(found)
        for on_one_line in found_by_place.values():
            line = TunedLine(is_complete=len(on_one_line) == 1)
            self._lines.append(line)
            self._tune_line(line, on_one_line)

    def _tune_line(self, line: TunedLine, on_one_line: list[FoundLoader]) -> None:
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
        if found is not self._found[0]:
            self._listener.doing(f"Turning to loader {found.number}, at {found.site.place}")
        awaits_real_steps = not line.loaders and found.most_real_steps >= _FEWEST_REAL_STEPS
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
        """In training, the workers of a line that is settled will run beside this loader's."""
        for other in line.loaders:
            footprint = _added_footprint(other, line.decision().settings_for(other))
            tuning.runner.constraints.settled_beside.append(footprint)

    def _options_for(self, found: FoundLoader, seconds: float | None) -> Options:
        options = replace(
            self._options,
            target=replace(self._script, tuned=self._found.index(found)),
            budget=seconds,
            epochs=self._passes_of(found),
        )
        if found is self._found[0]:
            return replace(options, batches=options.batches or found.batches)
        # These options describe the training loader.
        return replace(options, batches=found.batches, step_time=0.0, study=None)

    def _passes_of(self, found: FoundLoader) -> int:
        """A given --epochs scales the passes of the other loaders too."""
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
        return len(self._found) - len(self._loaders)

    def _seconds_for_a_search(self, awaits_real_steps: bool) -> float | None:
        """Returns the next search's part of a given budget, or None under `--budget auto`."""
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
        return _SEARCH_SHARE * share if awaits_real_steps else share

    def _give_up_on(self, found: FoundLoader, line: TunedLine, why: str) -> None:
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
        """Takes the measurements that the line's decision still needs."""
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
        """Tells each loader how long the rest of the script's run is, since code must shorten the whole."""
        assert self._script.found
        training = self._loaders[0]
        turns = training.race.real_turns if training.race else []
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
                steps_seconds = other.workload.training_seconds if shares_the_steps else 0.0
                seconds += max(0.0, run_seconds - steps_seconds)
            for loader in line.loaders:
                loader.other_seconds = seconds

    def _results(self, interrupted: bool) -> list[Result]:
        self._update_other_seconds()
        return super()._results(interrupted)

    def _joined(self, results: list[Result], interrupted: bool) -> Result:
        results = [
            self._with_the_whole_site(loader, result)
            for loader, result in zip(self._loaders, results, strict=True)
        ]
        if not interrupted and not self._has_unseen_loaders():
            results = self._with_script_flags(results)
        training, *others = results
        result = replace(training, other_loaders=tuple(others), tuning_seconds=self._budget.spent)
        assert self._script.found
        return replace(result, whole_run=whole_run(results, self._script.found))

    def _with_the_whole_site(self, loader: LoaderTuning, result: Result) -> Result:
        """Adds to the call's site what the source shows, and the code that the other ranks had."""
        assert self._script.found and result.workload.site
        site = result.workload.site
        place = self._found.index(self._found_as[loader])
        for rank in self._script.found.by_rank:
            theirs = rank.tuned[place].site.checked
            if site.checked and theirs:
                site = replace(site, checked=site.checked.joined(theirs))
        site = Survey(site, Path.cwd()).completed()
        if call_names.changed_files([site], Path.cwd()):
            site = replace(site, set_up="")  # It was edited during the tuning, so `apply` will refuse.
        return replace(result, workload=result.workload.but(site=site))

    def _has_unseen_loaders(self) -> bool:
        """Returns True if a flag of the script's may also reach a loader that it builds only later."""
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
        """Adds what the script's own flags would give. The answer is complete without that."""
        by_number = {}
        for loader, result in zip(self._loaders, results, strict=True):
            by_number[self._found_as[loader].number] = loader, result
            budget = loader.runner.budget
            budget.grant(budget.base if budget.extends else self._budget.left)  # The flags need data checks.
        found = {}
        with contextlib.suppress(KeyboardInterrupt, LoadertuneError):
            found = script_flags(self._script, by_number, self._environment.launcher, self._listener)
        return [replace(result, shortcut=found.get(number)) for number, (_, result) in by_number.items()]


def _runs_without_code(line: TunedLine) -> dict[LoaderTuning, float]:
    """Returns each loader's run with the best keywords, so that no line's decision depends on another's."""
    first = line.loaders[0]
    on_real_steps = first.race.real_estimates() if first.race else {}
    keywords = best_keywords_of(line.loaders)
    runs = {}
    for loader in line.loaders:
        forecast = loader.runner.forecast
        if forecast is None:
            continue
        settings = keywords or loader.baseline
        estimate = on_real_steps.get(settings) if loader is first else None
        runs[loader] = (estimate or forecast.estimate(settings)).projected_seconds
    return runs


def _added_footprint(loader: LoaderTuning, settings: Settings) -> memory.Footprint:
    """Returns what this loader's workers would add to the training process's own footprint."""
    trials = loader.runner.log.trials
    platform = loader.runner.space.platform
    with_workers = memory.footprint(settings, loader.workload, trials, platform)
    return with_workers.less(memory.footprint(Settings(), loader.workload, trials, platform))
