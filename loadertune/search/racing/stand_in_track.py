"""Runs a race as ordinary trials, in which a stand-in takes the place of the training step."""

import logging

from loadertune.results import Settings, Trial
from loadertune.search.racing import gain as gains
from loadertune.search.racing.race import Race
from loadertune.search.runner import TrialRunner

logger = logging.getLogger(__name__)

_COSTLY_SHARE = 0.25  # A race that takes more than this share of the tuning is left out if the gain is clear.
# A gain above this ratio that is not yet sure would be dropped without a race. So the budget may pass its
# usual ceiling for that race.
_WORTH_SETTLING = 1.1


def race_on_the_stand_in(race: Race) -> None:
    """Times the search's best settings and the user's own in turns, with a simulated training step.

    This race confirms a gain that may have been luck in a single trial. It is left out if the time budget
    cannot pay for it, or if it is costly and the gain is already clear.
    """
    runner = race.runner
    budget = runner.budget
    sides = [race.challenger, runner.log.workload.baseline]
    if not all(runner.log.finished_trials(settings) for settings in sides):
        logger.debug("There is no race, because the search did not time both sides.")
        return

    expected = race.expected_gain()
    rounds = gains.fewest_pairs(expected)
    if gains.is_clear(expected):
        rounds -= 1  # The search's own two trials make up one pair.
    track = _StandInTrack(runner, sides)
    cost = rounds * track.round_seconds()
    why = f"race {race.challenger} against your own settings"
    if expected.low <= 1 and expected.ratio > _WORTH_SETTLING:
        budget.extend_for_essential_work(cost, why)
    if not budget.could_fit(cost):
        logger.debug("There is no race, because the budget cannot spare its %.0f s.", cost)
        return
    if gains.is_clear(expected) and cost > _COSTLY_SHARE * max(budget.base, budget.spent):
        logger.debug("There is no race, because the gain is clear and a race would take %.0f s.", cost)
        return
    budget.make_room(cost, why)
    race.run(track, rounds)


class _StandInTrack:
    """Takes each turn of a race as an ordinary trial, with a simulated training step."""

    def __init__(self, runner: TrialRunner, sides: list[Settings]) -> None:
        self._runner = runner
        self._sides = sides

    def round_seconds(self) -> float:
        """Returns the expected time for one trial of each of the two settings that are compared."""
        return sum(self._runner.cost(settings) for settings in self._sides)

    def take_turn(self, settings: Settings) -> Trial | None:
        """Times these settings once. Returns None if the budget has no time for that, or the trial fails."""
        if not self._runner.budget.could_fit(self._runner.cost(settings)):
            return None
        trial = self._runner.measure(settings, "race")
        if not trial.ok:
            return None
        return trial

    def may_continue(self, sides: list[Settings], is_extra: bool) -> bool:
        """Returns True if timing both settings once more would be fair, as far as caches go.

        A round beyond the plan (`is_extra`) must also fit in the time budget without extending it.
        """
        if is_extra and not self._runner.budget.fits(self.round_seconds()):
            return False
        return not self._only_one_side_would_read_cold()

    def _only_one_side_would_read_cold(self) -> bool:
        """Returns True if the uncached samples would run out before both settings were timed once more.

        One would then be served by a cache, such as the page cache, which would be unfair to the other.
        """
        runner = self._runner
        workload = runner.log.workload
        if not workload.shared_cache or workload.stream:
            return False
        batches = 0
        for settings in self._sides:
            batches += runner.length(settings).most_batches or workload.batches
        one_would_read_cold = any(runner.reads_cold(settings) for settings in self._sides)
        return one_would_read_cold and batches > runner.log.unread_batches
