"""What all of our Optuna samplers have in common.

A trial costs seconds, so a sampler must never spend one on settings that were timed already, that are ruled
out, or that the budget cannot pay for. That depends on all the parameters together. So a sampler chooses
whole settings, and this base class hands them to Optuna as one relative sample.

The study calls a sampler in this order:

1. Before each trial, it calls `prepare`. If that returns False, the search ends.
2. As the trial asks for its first parameter, Optuna calls `sample_relative`, which calls `choose`.
"""

import abc
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from loadertune.results import Settings
from loadertune.search.parameters import Parameters, parameters_for
from loadertune.search.runner import TrialRunner
from loadertune.search.space import Filter


class SettingsSampler(optuna.samplers.BaseSampler, abc.ABC):
    """An Optuna sampler that chooses whole DataLoader settings, and not one parameter at a time."""

    def __init__(self, runner: TrialRunner) -> None:
        self._runner = runner
        # These are the parameters of the next trial. `prepare` brings them up to date.
        self.parameters: Parameters = parameters_for(runner)

    @abc.abstractmethod
    def prepare(self, only: Filter) -> bool:
        """Returns True if another trial is worth its time, among the settings that pass `only`.

        It may first take short measurements, whose time then does not count towards any trial's duration.
        """

    @abc.abstractmethod
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        """Returns the settings to time next."""

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Tells Optuna that all parameters are sampled together, by `sample_relative`."""
        return self.parameters.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Chooses the next settings, and returns them to Optuna as the values of its parameters."""
        return self.parameters.values_of(self.choose(study, trial))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Raises ValueError. Optuna calls this only for a parameter that `sample_relative` did not give."""
        raise ValueError(f"{param_name} is not among the parameters that were sampled together.")
