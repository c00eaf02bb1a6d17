"""`--sampler tpe` lets Optuna's TPE choose among the points of the grid.

Left alone, TPE repeats settings and learns nothing from those that are ruled out. So each of its draws is
moved to the nearest grid point that is untried, eligible and affordable.
"""

import logging
import math

import optuna
from optuna.trial import FrozenTrial

from loadertune.results import Settings
from loadertune.search.runner import TrialRunner
from loadertune.search.samplers.grid import GridSampler

logger = logging.getLogger(__name__)

_RANDOM_TRIALS = 6  # TPE needs some trials to learn from.


class TpeSampler(GridSampler):
    """Lets Optuna's TPE steer which of the grid's points is timed next."""

    def __init__(self, runner: TrialRunner) -> None:
        super().__init__(runner)
        self._tpe = optuna.samplers.TPESampler(seed=0, n_startup_trials=0)

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        """Returns the available grid point that is nearest to a draw of TPE.

        The first few trials follow the grid's random order instead, so that TPE has something to learn from.
        """
        if len(self._runner.log.trials) < _RANDOM_TRIALS or self._next_point in self._references():
            return super().choose(study, trial)
        values = {}
        for name, distribution in self.parameters.distributions.items():
            if distribution.single():
                values[name] = self.parameters.values_of(self._next_point)[name]
            else:
                values[name] = self._tpe.sample_independent(study, trial, name, distribution)
        drawn = self.parameters.settings_of(values)
        nearest_first = sorted(self._points, key=lambda point: _distance(point, drawn))
        settings = next(filter(self._may_be_timed, nearest_first), self._next_point)
        logger.debug("Trying %s, because it is the open point nearest to TPE's draw (%s).", settings, drawn)
        return settings


def _distance(one: Settings, other: Settings) -> float:
    """Returns how different two settings are.

    Twice the workers, twice the `prefetch_factor`, and each other keyword or remedy count as 1 each.
    """
    steps = abs(math.log2((one.num_workers + 1) / (other.num_workers + 1)))
    steps += abs(math.log2(one.prefetch_factor / other.prefetch_factor))
    for name in ("multiprocessing_context", "persistent_workers", "pin_memory", "in_order"):
        if getattr(one, name) != getattr(other, name):
            steps += 1
    return steps + len(set(one.remedies) ^ set(other.remedies))
