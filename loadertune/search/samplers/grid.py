"""`--sampler grid` times every point of a grid in a random order, until the budget ends.

Optuna's own GridSampler takes the full product of the parameters. Most of that product is no loader at all,
such as a start method without workers, and it could not leave out the points that a finding rules out.
"""

import itertools
import logging
import random
from collections import defaultdict
from collections.abc import Iterator

import optuna
from optuna.trial import FrozenTrial

from loadertune import remedies
from loadertune.remedies.base import Remedy
from loadertune.results import Settings
from loadertune.search.budget import SEARCH_RESERVE
from loadertune.search.parameters import most_workers, parameters_for, remedies_in_play
from loadertune.search.runner import TrialRunner
from loadertune.search.samplers.base import SettingsSampler
from loadertune.search.space import Filter, anything
from loadertune.units import format_seconds

logger = logging.getLogger(__name__)

_QUEUE_DEPTHS = (2, 4, 8)
# A grid can have thousands of points, and pricing each takes time. So the search ends at this many that the
# budget cannot pay for.
_MOST_UNAFFORDABLE = 100


class GridSampler(SettingsSampler):
    """Times the user's settings, loading without workers, and then a grid's points in a random order."""

    def __init__(self, runner: TrialRunner) -> None:
        super().__init__(runner)
        self._points: list[Settings] = []
        self._remedies: list[Remedy] | None = None
        self._skipped: set[Settings] = set()
        self._unaffordable = 0
        self._only: Filter = anything
        self._next_point = Settings()

    def prepare(self, only: Filter) -> bool:
        """Finds the next grid point that is untried, allowed and within the budget, or returns False."""
        self._only = only
        self._unaffordable = 0
        self.parameters = parameters_for(self._runner)
        in_play = remedies_in_play(self._runner)
        if in_play != self._remedies:  # A trial may have shown another remedy's symptom.
            self._remedies = in_play
            self._points = _grid(self._runner, in_play)
            random.Random(0).shuffle(self._points)
        for settings in (*self._references(), *self._points):
            if self._may_be_timed(settings):
                self._next_point = settings
                return True
        return False

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        """Returns the point that `prepare` found, and logs why it is timed."""
        reason = "it is next among the grid's points, which come in random order"
        if self._next_point in self._references():
            reason = "every other setting is compared with it"
        logger.debug("Trying %s, because %s.", self._next_point, reason)
        return self._next_point

    def _references(self) -> tuple[Settings, Settings]:
        """Returns the settings that all others are compared with: the user's own, and no workers."""
        return self._runner.log.workload.baseline, Settings()

    def _may_be_timed(self, settings: Settings) -> bool:
        """Returns True if these settings are untried, not ruled out, and within the time budget.

        They must also pass the filter that `prepare` was given. Settings that are ruled out or too costly are
        remembered, and are not considered again.
        """
        if self._unaffordable >= _MOST_UNAFFORDABLE or settings in self._skipped:
            return False
        if self._runner.log.was_searched(settings):
            return False
        objection = self._runner.constraints.objection_to(settings)
        if objection is None and not self._is_affordable(settings):
            cost = format_seconds(self._runner.cost(settings))
            objection = f"the budget cannot spare the {cost} that it takes"
            self._unaffordable += 1
        if objection:
            logger.debug("Skipping %s, because %s.", settings, objection)
            self._skipped.add(settings)
            return False
        return self._only(settings)

    def _is_affordable(self, settings: Settings) -> bool:
        """Returns True if a trial of these settings fits in the time budget.

        Only the user's own settings, and loading without workers, may use the time kept for after the search.
        """
        reserve = SEARCH_RESERVE
        if settings in self._references():
            reserve = 0.0
        return self._runner.budget.fits(self._runner.cost(settings), reserve)


def _grid(runner: TrialRunner, in_play: list[Remedy]) -> list[Settings]:
    """Returns every grid point: each combination of DataLoader keywords, with each set of extra code.

    The pieces of extra code (remedies) are those from `in_play` that are usable with the keywords.
    """
    points = []
    for keywords in _keyword_points(runner):
        # Each remedy's parameter is off, which "" stands for, or has one of its strengths.
        forms: dict[str, list[str]] = defaultdict(lambda: [""])
        for remedy in in_play:
            if remedies.usable(remedy.name, keywords, runner.log.workload, runner.space.platform):
                forms[remedy.parameter].append(remedy.name)
        for combination in itertools.product(*forms.values()):
            names = tuple(name for name in combination if name)
            points.append(keywords.but(remedies=names))
    return points


def _keyword_points(runner: TrialRunner) -> Iterator[Settings]:
    """Yields every combination of DataLoader keywords in the grid, without any extra code."""
    space = runner.space
    pinning = [False]
    if space.can_pin:
        pinning.append(True)
    orders = [True]
    if runner.log.workload.own_out_of_order:
        orders = [False]
    elif space.out_of_order:
        orders = [True, False]

    for pin_memory in pinning:
        yield Settings(pin_memory=pin_memory)
    product = itertools.product(
        _counts(runner), space.contexts, (False, True), pinning, _QUEUE_DEPTHS, orders
    )
    for workers, context, persistent, pin_memory, depth, in_order in product:
        yield Settings(workers, context, persistent, pin_memory, depth, in_order)


def _counts(runner: TrialRunner) -> list[int]:
    """Returns the grid's worker counts: the rounded powers of the square root of 2, and the core count."""
    most = most_workers(runner)
    counts = {round(2 ** (rung / 2)) for rung in range(2 * most.bit_length())}
    counts.add(round(runner.space.cpus))
    return sorted(count for count in counts if 1 <= count <= most)
