"""The time that a tuning may take."""

import math
import time
from collections.abc import Callable

_LONGEST = 600.0
_FOR_THE_FIRST_SAMPLES = 150.0  # the ceiling until the baseline's run can be projected
_SHARE_OF_RUN = 1 / 20
_MARGIN = 1.15  # on a predicted cost
_ROUND = 10.0


class Budget:
    """A given time is a hard limit. `--budget auto` starts at a minute, and grows for work that settles the
    answer, up to a twentieth of the baseline's run or ten minutes.
    """

    def __init__(
        self,
        seconds: float,
        extends: bool = False,
        announce: Callable[[float, str], None] = lambda seconds, why: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.base = self.seconds = seconds
        self.extends = extends
        self.ceiling = _FOR_THE_FIRST_SAMPLES if extends else seconds
        self.reasons: list[str] = []
        self._announce, self._clock = announce, clock
        self._began: float | None = None

    def begin(self) -> None:
        self._began = self._clock()

    @property
    def spent(self) -> float:
        return 0.0 if self._began is None else self._clock() - self._began

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def deadline(self) -> float:
        """The time on `clock` at which whatever is still running is stopped."""
        return math.inf if self._began is None else self._began + self.ceiling

    def limit_by(self, baseline_run_seconds: float) -> None:
        if self.extends:
            self.ceiling = max(self.seconds, min(_LONGEST, _SHARE_OF_RUN * baseline_run_seconds))

    def fits(self, cost: float, reserve: float = 0.0) -> bool:
        """Without extending. `reserve` is the share of the base budget to leave for what follows."""
        return cost + reserve * self.base < self.left

    def could_fit(self, cost: float) -> bool:
        return self.spent + cost < self.ceiling

    def make_room(self, cost: float, why: str) -> None:
        """Extends as far as the cost needs and the ceiling allows. `why` continues "extending to 90 s to"."""
        needed = self.spent + _MARGIN * cost
        if needed > self.seconds < self.ceiling:
            self.seconds = min(self.ceiling, _ROUND * math.ceil(needed / _ROUND))
            self.reasons.append(why)
            self._announce(self.seconds, why)
