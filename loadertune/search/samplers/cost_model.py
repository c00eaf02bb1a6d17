"""The default sampler. It follows the planner, which predicts first and then confirms."""

import logging

import optuna
from optuna.trial import FrozenTrial

from loadertune.results import Settings
from loadertune.search import calibrating
from loadertune.search.budget import SEARCH_RESERVE
from loadertune.search.parameters import parameters_for
from loadertune.search.planning import planner
from loadertune.search.planning.proposal import Proposal
from loadertune.search.runner import TrialRunner
from loadertune.search.samplers.base import SettingsSampler
from loadertune.search.space import Filter
from loadertune.units import format_seconds

logger = logging.getLogger(__name__)

_MOST_MEASUREMENTS = 48  # A search that needs more than this is only following noise.


class CostModelSampler(SettingsSampler):
    """Proposes the setting that the cost model expects to win, and ends the search when none could."""

    def __init__(self, runner: TrialRunner) -> None:
        super().__init__(runner)
        self._next = Settings()
        self._measurements = 0

    def prepare(self, only: Filter) -> bool:
        """Picks the most promising untried settings that fit in the time budget as the next trial.

        Where a cheap measurement could show that trial to be needless, it is taken first, and the choice is
        made again. Only settings that pass `only` are picked. Returns False if nothing is left to try.
        """
        while self._measurements < _MOST_MEASUREMENTS:
            proposal = self._first_affordable(only)
            if proposal is None:
                break
            self._measurements += 1
            if self._calibrate_for(proposal.settings):
                continue  # What the calibration showed may change the plan.
            logger.debug("Trying %s, because %s.", proposal.settings, proposal.reason)
            self._next = proposal.settings
            self.parameters = parameters_for(self._runner, proposal.settings)
            return True
        self._measurements = 0
        return False

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        """Returns the settings that `prepare` picked."""
        return self._next

    def _first_affordable(self, only: Filter) -> Proposal | None:
        """Returns the most promising untried settings that pass `only` and fit in the budget, or None.

        The time budget is extended for a trial without which the best settings would stay in doubt. If
        nothing is left, the search is over, and this logs why each other setting was left out.
        """
        budget = self._runner.budget
        skipped: dict[Settings, str] = {}
        for step in planner.plan(self._runner):
            if not isinstance(step, Proposal):
                skipped.setdefault(step.settings, step.reason)
                continue
            if not only(step.settings):
                skipped[step.settings] = "it needs the dataset built again, which this stage avoids"
                continue
            seconds = self._cost_of_the_next_measurement(step.settings)
            if step.needed_to and budget.could_fit(seconds):
                budget.make_room(seconds, step.needed_to)
                return step
            if budget.fits(seconds, SEARCH_RESERVE):
                return step
            skipped[step.settings] = f"the budget cannot spare the {format_seconds(seconds)} that it takes"
        for settings, reason in skipped.items():
            logger.debug("Skipping %s, because %s.", settings, reason)
        return None

    def _cost_of_the_next_measurement(self, settings: Settings) -> float:
        """Returns the seconds of any quick test that these settings need first, or else of their trial."""
        if self._needs_its_start_measured(settings):
            return calibrating.start_cost(self._runner, settings)
        seconds = self._small_batches_cost(settings)
        if seconds is not None:
            return seconds
        return self._runner.cost(settings)

    def _calibrate_for(self, settings: Settings) -> bool:
        """Runs a quick test that may make a full trial of these settings needless, if one is due.

        It times one worker's start, or runs all the workers on small batches. Returns True if it ran a test.
        """
        if self._needs_its_start_measured(settings):
            logger.debug("Before trying %s, one such worker is started, since its cost is a guess.", settings)
            calibrating.measure_a_start(self._runner, settings)
            return True
        if self._small_batches_cost(settings) is not None:
            logger.debug("Before trying %s, small batches show whether the workers scale.", settings)
            calibrating.measure_small_batches(self._runner, settings)
            return True
        return False

    def _needs_its_start_measured(self, settings: Settings) -> bool:
        """Returns True if the start of one such worker should be timed before a full trial."""
        if self._is_timed_in_any_case(settings):
            return False
        return calibrating.needs_its_start_measured(self._runner, settings)

    def _small_batches_cost(self, settings: Settings) -> float | None:
        """Returns the seconds for a test of these workers on small batches, or None if none is due."""
        if self._is_timed_in_any_case(settings):
            return None
        return calibrating.small_batches_cost(self._runner, settings)

    def _is_timed_in_any_case(self, settings: Settings) -> bool:
        """Returns True if these settings must be timed, however slow they are predicted to be.

        That holds for the user's own settings, and for any settings while no measurement has succeeded.
        """
        return settings == self._runner.log.workload.baseline or self._runner.forecast is None
