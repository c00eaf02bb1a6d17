"""The time that a tuning may take.

A budget has two limits. Optional work must fit within `seconds`. Work that settles the answer may extend
`seconds` as far as `ceiling`, where anything that still runs is stopped. With a given `--budget` the two are
the same. `--budget auto` starts at a minute, and its ceiling is a twentieth of the user's run, up to ten
minutes. Work without which there would be no answer is *essential*, and may use those ten minutes however
short the run is.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

# Optional trials leave this share of the budget for the last data check and the final comparison (the race).
SEARCH_RESERVE = 0.3

LONGEST_SECONDS = 600.0
# `--budget auto` may extend to this many seconds until the length of the user's run is known.
_FIRST_CEILING = 150.0
_SHARE_OF_RUN = 1 / 20
_COST_MARGIN = 1.15  # A predicted cost is multiplied by this when the budget extends for it.
# An extended budget is rounded up to a multiple of this many seconds.
_EXTENSION_STEP = 10.0


class Budget:
    """Tracks how much time a tuning has spent, and how much more it may take.

    Time counts only once `resume()` has been called. Every `cost` argument is a duration in seconds.
    """

    def __init__(
        self,
        seconds: float,
        clock: Callable[[], float],
        extends: bool = False,
        announce: Callable[[float, str], None] | None = None,
    ) -> None:
        self.base = seconds
        self.extends = extends
        self.reasons: list[str] = []  # This lists the purpose of each extension.
        self._seconds = seconds
        self._ceiling = _FIRST_CEILING if extends else seconds
        # `limit_by` never lowers the ceiling below this, which `raise_ceiling` has promised to a stage.
        self._raised_ceiling = 0.0
        self._has_essential_work = False
        self._announce = announce
        self._clock = clock
        self._spent_earlier = 0.0
        self._running_since: float | None = None

    def resume(self) -> None:
        """Starts counting time against the budget, unless it is being counted already."""
        if self._running_since is None:
            self._running_since = self._clock()

    def pause(self) -> None:
        """Stops counting time against the budget, as while another loader of the script is tuned."""
        self._spent_earlier = self.spent
        self._running_since = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time inside the `with` block out of the budget."""
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @property
    def seconds(self) -> float:
        """The present length of the budget, with any extensions so far."""
        return self._seconds

    @property
    def ceiling(self) -> float:
        """The length in seconds up to which the budget may be extended."""
        return self._ceiling

    @property
    def spent(self) -> float:
        """The seconds that have been used so far, not counting pauses."""
        if self._running_since is None:
            return self._spent_earlier
        return self._spent_earlier + self._clock() - self._running_since

    @property
    def left(self) -> float:
        """The seconds that remain without a further extension."""
        return self._seconds - self.spent

    @property
    def left_at_most(self) -> float:
        """The time that is left if the budget extends as far as it can."""
        return self._ceiling - self.spent

    def deadline(self) -> float:
        """Returns the time on the clock at which whatever is still running is stopped."""
        if self._running_since is None:
            return math.inf
        seconds = self._ceiling
        if self._has_essential_work:
            # On a busy machine work takes far longer than predicted, and cutting it off would waste it all.
            seconds = max(seconds, LONGEST_SECONDS)
        return self._running_since + seconds - self._spent_earlier

    def fits(self, cost: float, reserve: float = 0.0) -> bool:
        """Returns True if `cost` seconds of work fit in the budget without extending it.

        The fraction `reserve` of the budget's original length must be left over afterwards.
        """
        return cost + reserve * self.base < self.left

    def could_fit(self, cost: float) -> bool:
        """Returns True if `cost` seconds of work fit once the budget has extended as far as it may."""
        return cost < self.left_at_most

    def make_room(self, cost: float, why: str) -> None:
        """Extends the budget so that `cost` more seconds fit, but not beyond its upper limit, `ceiling`.

        `why` names the work for the user. It completes the sentence "Extending the budget to 90 s, to ...".
        """
        needed = self.spent + _COST_MARGIN * cost
        if needed <= self._seconds or self._seconds >= self._ceiling:
            return
        rounded = _EXTENSION_STEP * math.ceil(needed / _EXTENSION_STEP)
        self._seconds = min(self._ceiling, rounded)
        self.reasons.append(why)
        if self._announce:
            self._announce(self._seconds, why)

    def fits_if_essential(self, cost: float) -> bool:
        """Returns True if there is time for `cost` seconds of work that the tuning cannot do without.

        For such work, `--budget auto` may pass its usual limit, up to `LONGEST_SECONDS`.
        """
        return self.could_fit(cost) or (self.extends and self.spent + cost < LONGEST_SECONDS)

    def extend_for_essential_work(self, cost: float, why: str) -> bool:
        """Extends the budget for essential work, if need be beyond the usual limit of `--budget auto`.

        Work is essential if the tuning would have no answer without it. Returns False if it cannot fit.
        """
        if not self.fits_if_essential(cost):
            return False
        if self.extends:
            self._has_essential_work = True
            wanted_seconds = _COST_MARGIN * cost + _EXTENSION_STEP
            available_seconds = LONGEST_SECONDS - self.spent
            self.raise_ceiling(min(wanted_seconds, available_seconds))
        self.make_room(cost, why)
        return True

    def limit_by(self, baseline_run_seconds: float) -> None:
        """Sets how far `--budget auto` may extend, from the length of the user's own training run.

        A short run does not repay a long tuning.
        """
        if self.extends:
            affordable = min(LONGEST_SECONDS, _SHARE_OF_RUN * baseline_run_seconds)
            self._ceiling = max(self._seconds, affordable, self._raised_ceiling)

    def raise_ceiling(self, seconds: float) -> None:
        """Lets `--budget auto` extend to at least `seconds` from now. A fixed budget does not change."""
        if self.extends:
            self._raised_ceiling = max(self._raised_ceiling, self.spent + seconds)
            self._ceiling = max(self._ceiling, self._raised_ceiling)

    def grant(self, seconds: float) -> None:
        """Resumes counting time with exactly `seconds` left, and drops any allowance to extend further."""
        self.resume()
        self._seconds = self.spent + seconds
        self._ceiling = self._seconds
        self._raised_ceiling = 0.0
        self._has_essential_work = False
