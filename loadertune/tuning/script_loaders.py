"""Tunes each of a script's loaders, line by line, and settles each answer on the script's own steps."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, replace

from loadertune.diagnose import memory
from loadertune.errors import DeviceBusy, LoadertuneError
from loadertune.execution.supervisor.launcher import RankLost
from loadertune.model.found import FoundLoader
from loadertune.model.options import Options
from loadertune.model.privacy import scrub
from loadertune.model.target import Script
from loadertune.results import RANK_LOST, Finding, Result, Settings
from loadertune.search.bench import Listener
from loadertune.search.gain import LEAST_GAIN, wins
from loadertune.search.real_race import RealRace
from loadertune.snippet import with_whole_snippet
from loadertune.tuning import shared_line
from loadertune.tuning.answer import best_so_far, recommend
from loadertune.tuning.environment import Environment
from loadertune.tuning.pipeline import Tuning, check_the_study, even_if_the_device_is_busy
from loadertune.tuning.real_steps import race_on_real_steps
from loadertune.tuning.setup import Tools, set_up
from loadertune.tuning.shortcut import shortcuts

_FEWEST_REAL_STEPS = 24  # with fewer, the stand-in step is raced instead
_STAND_INS_ERROR = 1.5  # it has promised 1.38 times where real steps gave 0.94
_NOISE = 1.1  # in a sum over several loaders, which has no interval
# How a given --budget is divided:
_TRAINING_SHARE, _OTHER_SHARE = 2.0, 1.0
_LEAST_SECONDS = 1.0
_SEARCH_SHARE = 0.65  # of a loader's, where a race on real steps follows


@dataclass
class _Member:
    loader: FoundLoader
    tools: Tools
    tuning: Tuning
    seconds: float | None  # its share of a given budget
    answer: Settings | None = None  # once settled
    race: RealRace | None = None

    @property
    def baseline(self) -> Settings:
        return self.tools.runner.log.workload.baseline

    def footprint(self, settings: Settings | None = None) -> memory.Footprint:
        """What its workers add to the training process's."""
        log, rules = self.tools.runner.log, self.tools.runner.space.platform
        own = settings or self.answer or self.baseline
        return memory.footprint(own, log.workload, log.trials, rules).less(
            memory.footprint(Settings(), log.workload, log.trials, rules)
        )


def tune_loaders(options: Options, listener: Listener, environment: Environment) -> Result:
    check_the_study(options)
    return even_if_the_device_is_busy(
        lambda given: _ScriptTuning(given, listener, environment).run(), options
    )


class _ScriptTuning:
    def __init__(self, options: Options, listener: Listener, environment: Environment) -> None:
        assert isinstance(options.target, Script) and options.target.found
        self._options, self._script, self._listener, self._environment = (
            options,
            options.target,
            listener,
            environment,
        )
        self._loaders = options.target.found.tuned
        self._members: list[_Member] = []
        self._notes: list[Finding] = []
        self._began = self._environment.clock()

    def run(self) -> Result:
        interrupted = False
        try:
            for place in dict.fromkeys(loader.site.place for loader in self._loaders):
                self._tune_line([loader for loader in self._loaders if loader.site.place == place])
        except (KeyboardInterrupt, RankLost) as error:
            if not self._members:
                raise
            interrupted = True
            self._notes += [Finding(RANK_LOST, str(error), "problem")] if isinstance(error, RankLost) else []
        finally:
            for member in self._members:
                member.tools.pool.close()
        results = [self._result_of(member, interrupted) for member in self._members]
        training, *others = results if interrupted else self._with_shortcuts(results)
        result = replace(training, findings=(*self._notes, *training.findings), other_loaders=tuple(others))
        return with_whole_snippet(replace(result, tuning_seconds=self._environment.clock() - self._began))

    def _with_shortcuts(self, results: list[Result]) -> list[Result]:
        """The answer is complete without them, so Ctrl-C loses nothing here."""
        members = {m.loader.number: (m.tools, r) for m, r in zip(self._members, results, strict=True)}
        found = {}
        for member in self._members:  # for a data check, since its clock ran on meanwhile
            budget = member.tools.runner.budget
            budget.seconds = budget.ceiling = budget.spent + (budget.base if budget.extends else self._left())
        with contextlib.suppress(KeyboardInterrupt, LoadertuneError):
            found = shortcuts(self._script, members, self._environment.launcher, self._listener)
        return [replace(result, shortcut=found.get(number)) for number, (_, result) in members.items()]

    def _result_of(self, member: _Member, interrupted: bool) -> Result:
        is_alone = sum(loader.site.place == member.loader.site.place for loader in self._loaders) == 1
        is_allowed = member.tools.runner.constraints.allows(member.baseline)
        answer = member.answer or (member.baseline if is_allowed and not is_alone else None)
        return member.tuning.result(interrupted, answer, member.race)

    def _tune_line(self, loaders: list[FoundLoader]) -> None:
        line: list[_Member] = []
        for loader in loaders:
            try:
                line.append(self._search(loader, is_first=not line))
            except (RankLost, DeviceBusy):
                raise
            except LoadertuneError as error:
                if loader is self._loaders[0]:
                    raise
                self._members = [member for member in self._members if member.loader is not loader]
                self._give_up_on(loader, line, str(error))
                return
        for member, other in itertools.permutations(line, 2):
            member.tools.runner.constraints.beside.append(other.footprint)
        self._settle(line)

    def _give_up_on(self, loader: FoundLoader, line: list[_Member], why: str) -> None:
        stays = ", so the line that builds it stays as it is" if line else ""
        first, *rest = scrub(why, self._members[0].tools.secrets).splitlines()
        message = " ".join(
            [f"Loader {loader.number} at {loader.site.place} was not tuned{stays}.", first, *rest[-1:]]
        )
        self._notes.append(Finding("unsupported", message, "problem" if line else "note"))
        for member in line:
            member.answer = member.baseline if shared_line.may_stay([member.tools]) else Settings()

    def _search(self, loader: FoundLoader, is_first: bool) -> _Member:
        place = self._loaders.index(loader)
        races_for_real = is_first and loader.most_real_steps >= _FEWEST_REAL_STEPS
        seconds = self._share_of_the_budget(loader)
        given = self._options
        options = replace(
            given,
            target=replace(self._script, tuned=place),
            budget=seconds and seconds * (_SEARCH_SHARE if races_for_real else 1),
            batches=(None if place else given.batches) or loader.batches,
            epochs=self._passes_of(loader),
            step_time=0.0 if place else given.step_time,
            study=None if place else given.study,
        )
        if place:
            self._listener.doing(f"Turning to loader {loader.number}, at {loader.site.place}")
        began = self._environment.clock()
        tools = set_up(options, self._listener, self._environment, spare_process=False)
        self._began += (
            self._environment.clock() - began
        )  # as with a TARGET, a first build is not on the budget
        for other in self._members:
            if other.loader.site.place != loader.site.place:
                tools.runner.constraints.beside.append(functools.partial(lambda o, _: o.footprint(), other))
        member = _Member(loader, tools, Tuning(options, tools), seconds)
        self._members.append(member)
        try:
            member.tuning.run_stages(races=not races_for_real)
            member.tuning.result(interrupted=False)  # raises if nothing loads
        finally:
            tools.pool.close()
        return member

    def _passes_of(self, loader: FoundLoader) -> int:
        """A given --epochs scales the other loaders' passes too."""
        script_epochs = self._loaders[0].passes
        epochs = script_epochs if script_epochs and self._script.reads_epochs else self._options.epochs
        if loader is self._loaders[0]:
            return epochs
        return max(1, round((loader.passes or 1) * epochs / (script_epochs or 1)))

    def _share_of_the_budget(self, loader: FoundLoader) -> float | None:
        if self._options.budget is None:
            return None
        waiting = len(self._loaders) - len(self._members)
        if not self._members:
            return self._options.budget * _TRAINING_SHARE / (_TRAINING_SHARE + _OTHER_SHARE * (waiting - 1))
        unraced = sum((m.seconds or 0) * (1 - _SEARCH_SHARE) for m in self._members if m.answer is None)
        if (share := max(self._left() - unraced, self._left() / 2) / waiting) < _LEAST_SECONDS:
            raise LoadertuneError("The budget had no time left for it. Raise --budget.")
        return share

    def _left(self) -> float:
        return (self._options.budget or 0.0) - (self._environment.clock() - self._began)

    def _settle(self, line: list[_Member]) -> None:
        first, members = line[0], [member.tools for member in line]
        for member in line:  # its clock ran on while the others were tuned
            budget, waiting = member.tools.runner.budget, len(self._loaders) - len(self._members)
            if not budget.extends:
                budget.seconds = budget.ceiling = budget.spent + self._left() / (1 + waiting)
            elif line[1:]:
                budget.seconds = budget.ceiling = max(budget.ceiling, budget.spent + budget.base)
        runner, evidence = first.tools.runner, first.tools.checks.evidence
        challenger = shared_line.best_for_all(members) if line[1:] else best_so_far(runner, evidence)
        answer = challenger if line[1:] else recommend(runner, evidence)
        baseline_may_run = runner.constraints.allows(first.baseline)
        is_promising = challenger and shared_line.seconds_with(
            challenger, members
        ) * LEAST_GAIN < shared_line.seconds_with(None, members)
        if challenger and challenger != first.baseline and baseline_may_run and is_promising:
            first.race = race = RealRace(challenger, why_not="the script has too few steps to spare")
            if not self._script.measures_step:
                race.why_not = "--step-time runs none"
            elif first.loader.most_real_steps >= _FEWEST_REAL_STEPS:
                race_on_real_steps(race, first.loader, first.tools, self._environment.launcher)
            if race.gain and shared_line.may_stay(members):
                answer = challenger if _has_won(race, line) else None
            elif shared_line.may_stay(members) and _is_within_the_stand_ins_error(challenger, members):
                answer = None
        for member in line:
            member.answer = answer or member.baseline


def _has_won(race: RealRace, line: list[_Member]) -> bool:
    assert race.gain
    baseline, others = race.estimates[line[0].baseline], [member.tools for member in line[1:]]
    if not others:
        return wins(race.gain, baseline)
    at_worst = baseline.projected_seconds / race.gain.low + shared_line.seconds_with(race.challenger, others)
    return at_worst < baseline.projected_seconds + shared_line.seconds_with(None, others)


def _is_within_the_stand_ins_error(challenger: Settings, members: list[Tools]) -> bool:
    """Where the step and the loader compete for the cores, only real steps show what that costs."""
    runner = members[0].runner
    assert runner.forecast
    cost, step_cores = runner.forecast.model.costs.cold, runner.log.workload.step_cores
    compete = (
        cost.cpu > cost.seconds / 2
        and step_cores + challenger.num_workers > runner.space.cpus
        and step_cores > 0.5
    )
    gain = shared_line.seconds_with(None, members) / shared_line.seconds_with(challenger, members)
    return gain < (_STAND_INS_ERROR if compete else _NOISE if members[1:] else 1.0)
