"""The time that a tuning may take.

A budget has two limits. Optional work must fit within `seconds`. Work that settles the answer may extend
`seconds` as far as `ceiling`, where anything that still runs is stopped. With a given `--budget` the two are
the same. `--budget auto` starts at a minute, and its ceiling is a twentieth of the user's run, up to ten
minutes. Work without which there would be no answer may *insist*, and then has those ten minutes however
short the run is.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

# Optional trials leave this share of the budget for the last data check and the race.
SEARCH_RESERVE = 0.3

LONGEST_SECONDS = 600.0
_FIRST_CEILING = 150.0  # This holds until the length of the user's run can be projected.
_SHARE_OF_RUN = 1 / 20
_COST_MARGIN = 1.15  # A predicted cost is multiplied by this when the budget extends for it.
_EXTENSION_STEP = 10.0


class Budget:
    """Its clock stands still until `resume()` is called."""

    def __init__(
        self,
        seconds: float,
        clock: Callable[[], float],
        extends: bool = False,
        announce: Callable[[float, str], None] | None = None,
    ) -> None:
        self.base = seconds
        self.extends = extends
        self.reasons: list[str] = []  # Each extension adds what it was for.
        self._seconds = seconds
        self._ceiling = _FIRST_CEILING if extends else seconds
        self._raised_ceiling = 0.0  # A later measurement does not take back what a stage was promised.
        self._has_insisted = False
        self._announce = announce
        self._clock = clock
        self._spent_earlier = 0.0
        self._running_since: float | None = None

    def resume(self) -> None:
        if self._running_since is None:
            self._running_since = self._clock()

    def pause(self) -> None:
        """Stops the clock, for instance while another loader of the script is tuned."""
        self._spent_earlier = self.spent
        self._running_since = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def ceiling(self) -> float:
        return self._ceiling

    @property
    def spent(self) -> float:
        if self._running_since is None:
            return self._spent_earlier
        return self._spent_earlier + self._clock() - self._running_since

    @property
    def left(self) -> float:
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
        if self._has_insisted:
            # On a busy machine work takes far longer than predicted, and cutting it off would waste it all.
            seconds = max(seconds, LONGEST_SECONDS)
        return self._running_since + seconds - self._spent_earlier

    def fits(self, cost: float, reserve: float = 0.0) -> bool:
        """Returns True if the work fits without an extension, and leaves the share `reserve` of the base."""
        return cost + reserve * self.base < self.left

    def could_fit(self, cost: float) -> bool:
        """Returns True if the work fits once the budget has extended for it."""
        return cost < self.left_at_most

    def make_room(self, cost: float, why: str) -> None:
        """Extends as far as the cost needs and the ceiling allows. `why` continues "extending to 90 s to"."""
        needed = self.spent + _COST_MARGIN * cost
        if needed <= self._seconds or self._seconds >= self._ceiling:
            return
        rounded = _EXTENSION_STEP * math.ceil(needed / _EXTENSION_STEP)
        self._seconds = min(self._ceiling, rounded)
        self.reasons.append(why)
        if self._announce:
            self._announce(self._seconds, why)

    def could_insist(self, cost: float) -> bool:
        """Returns True if there is time for work that the answer cannot do without."""
        return self.could_fit(cost) or (self.extends and self.spent + cost < LONGEST_SECONDS)

    def insist(self, cost: float, why: str) -> bool:
        """Makes room for work that the answer cannot do without. Returns False if there can be none."""
        if not self.could_insist(cost):
            return False
        if self.extends:
            self._has_insisted = True
            self.raise_ceiling(min(_COST_MARGIN * cost + _EXTENSION_STEP, LONGEST_SECONDS - self.spent))
        self.make_room(cost, why)
        return True

    def limit_by(self, baseline_run_seconds: float) -> None:
        """Sets the ceiling of `--budget auto` from the length of the user's run."""
        if self.extends:
            affordable = min(LONGEST_SECONDS, _SHARE_OF_RUN * baseline_run_seconds)
            self._ceiling = max(self._seconds, affordable, self._raised_ceiling)

    def raise_ceiling(self, seconds: float) -> None:
        """Lets `--budget auto` extend for at least this long from now."""
        if self.extends:
            self._raised_ceiling = max(self._raised_ceiling, self.spent + seconds)
            self._ceiling = max(self._ceiling, self._raised_ceiling)

    def grant(self, seconds: float) -> None:
        """Starts the clock again, with exactly this much time left."""
        self.resume()
        self._seconds = self.spent + seconds
        self._ceiling = self._seconds
        self._raised_ceiling = 0.0
        self._has_insisted = False
