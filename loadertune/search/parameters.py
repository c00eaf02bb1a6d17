"""Translates between settings and the parameters of an Optuna trial. Every sampler uses these.

A trial has the DataLoader keywords, and one parameter for each remedy that is in play for this dataset.
Optuna does not let a parameter's name or its choices change within a study, so those stay as released. Only
the bounds of the counts depend on the run.
"""

from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from loadertune import remedies
from loadertune.remedies.base import Remedy
from loadertune.results import KEYWORDS, Context, Settings
from loadertune.search.runner import TrialRunner
from loadertune.search.space import DEEPEST_QUEUE, DEEPEST_QUEUE_OF_A_STREAM

_SWITCH = CategoricalDistribution((False, True))


@dataclass(frozen=True)
class Parameters:
    """The Optuna parameters of the next trial, with the conversions between their values and `Settings`."""

    distributions: dict[str, BaseDistribution]
    default_context: Context

    def values_of(self, settings: Settings) -> dict[str, Any]:
        """Returns the value that each parameter has in these settings."""
        strengths = {remedy.parameter: remedy.strength for remedy in remedies.used_by(settings)}
        keywords = {keyword.name: getattr(settings, keyword.name) for keyword in KEYWORDS}
        values = {}
        for name, distribution in self.distributions.items():
            if name in keywords:
                values[name] = keywords[name]
            elif distribution == _SWITCH:
                values[name] = name in strengths  # The remedy is either on or off.
            else:
                values[name] = strengths.get(name, 0)
        return values

    def settings_of(self, values: dict[str, Any]) -> Settings:
        """Returns the settings that these values of the Optuna parameters stand for."""
        keywords = {}
        for keyword in KEYWORDS:
            if keyword.name in values:
                keywords[keyword.name] = values[keyword.name]
        if keywords["multiprocessing_context"] is None:
            keywords["multiprocessing_context"] = self.default_context
        # A remedy's weaker forms are listed first, so the strongest form that the value reaches is kept.
        used = {}
        for remedy in remedies.REMEDIES.values():
            if values.get(remedy.parameter, 0) >= remedy.strength:
                used[remedy.parameter] = remedy.name
        return Settings(**keywords, remedies=tuple(used.values()))

    def suggest(self, trial: optuna.Trial) -> Settings:
        """Asks the Optuna trial for a value of every parameter, and returns the resulting settings."""
        values: dict[str, Any] = {}
        for name, distribution in self.distributions.items():
            if isinstance(distribution, IntDistribution):
                values[name] = trial.suggest_int(name, distribution.low, distribution.high)
            else:
                assert isinstance(distribution, CategoricalDistribution)
                values[name] = trial.suggest_categorical(name, distribution.choices)
        return self.settings_of(values)


def parameters_for(runner: TrialRunner, *needed: Settings) -> Parameters:
    """Returns the Optuna parameters of this tuning, with ranges wide enough for the settings `needed`."""
    workload = runner.log.workload
    examples = [workload.baseline, *needed]
    deepest_queue = DEEPEST_QUEUE_OF_A_STREAM if workload.stream else DEEPEST_QUEUE
    highest = {"num_workers": most_workers(runner), "prefetch_factor": deepest_queue}

    distributions: dict[str, BaseDistribution] = {}
    for keyword in KEYWORDS:
        if isinstance(keyword.values, range):
            counts = [getattr(settings, keyword.name) for settings in examples]
            high = max(highest[keyword.name], *counts)
            distributions[keyword.name] = IntDistribution(keyword.values.start, high)
        else:
            distributions[keyword.name] = CategoricalDistribution(keyword.values)
    if not runner.constraints.may_reorder and all(settings.in_order for settings in examples):
        del distributions["in_order"]

    in_play = remedies_in_play(runner)
    for settings in needed:
        in_play += remedies.used_by(settings)
    for remedy in in_play:
        distributions[remedy.parameter] = _distribution_of(remedy)
    return Parameters(distributions, runner.space.contexts[0])


def most_workers(runner: TrialRunner) -> int:
    """Returns the highest worker count to search. A map-style dataset needs at most one for each batch."""
    workload = runner.log.workload
    if workload.stream:
        return runner.space.max_workers
    return min(runner.space.max_workers, workload.batches)


def _distribution_of(remedy: Remedy) -> BaseDistribution:
    """Returns the Optuna distribution of the parameter that turns a remedy (extra code) on.

    Most remedies are either on or off. One with several strengths, such as thread counts, is an integer,
    where 0 means off.
    """
    if remedy.strength is True:
        return _SWITCH
    forms = [form for form in remedies.REMEDIES.values() if form.parameter == remedy.parameter]
    return IntDistribution(0, max(form.strength for form in forms))


def remedies_in_play(runner: TrialRunner) -> list[Remedy]:
    """Returns the remedies (pieces of extra code) that get a parameter in the Optuna study.

    They are those that were already timed, and those that could help this dataset.
    """
    if not runner.space.remedies:
        return []
    in_play = []
    for remedy in remedies.REMEDIES.values():
        was_timed = any(remedy.name in trial.settings.remedies for trial in runner.log.trials)
        if was_timed or _could_help(remedy, runner):
            in_play.append(remedy)
    return in_play


def _could_help(remedy: Remedy, runner: TrialRunner) -> bool:
    """Returns True if this remedy (extra code) is usable here, and is worth trying.

    One that only speeds loading up always is. For any other, the problem that it fixes must have been seen.
    """
    workload = runner.log.workload
    loaders = [Settings()]
    for context in runner.space.contexts:
        loaders.append(Settings(1, context))
    for settings in loaders:
        if not remedies.usable(remedy.name, settings, workload, runner.space.platform):
            continue
        if remedy.is_speed_up:
            return True
        if runner.forecast and remedy.is_needed(workload, runner.forecast.model.start_cost(settings)):
            return True
        if _is_shown_by_a_trial(remedy, runner):
            return True
    return False


def _is_shown_by_a_trial(remedy: Remedy, runner: TrialRunner) -> bool:
    """Returns True if a successful trial with workers shows the problem that this extra code fixes."""
    in_process_trial = runner.log.first_trial(Settings())
    for trial in runner.log.trials:
        if trial.ok and trial.settings.num_workers > 0 and remedy.symptom_shows_in(trial, in_process_trial):
            return True
    return False
