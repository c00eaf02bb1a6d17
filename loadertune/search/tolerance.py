"""Says how close two run times must be to count as the same.

Every such threshold in the search comes from two figures: the least gain that is worth printing, and the
noise between repeats of one setting. Each threshold is the ratio of a slower run to a faster one.
"""

import math
from dataclasses import dataclass

# Nobody should edit their code for less than this share of the run, or for less than these seconds.
LEAST_SHARE = 0.03
LEAST_SECONDS = 0.02
# The relative spread between repeats is taken to be this, until repeats have shown otherwise.
ASSUMED_NOISE = 0.05
# A prediction misses by about this share of the time that is not spent in training steps.
PREDICTION_ERROR = 0.12

LEAST_GAIN = 1 + LEAST_SHARE
# Code costs its reader more than a keyword does, so each remedy must save this share of the run.
LEAST_CODE_SHARE = 0.1
LEAST_REMEDY_GAIN = 1 + LEAST_CODE_SHARE
REMEDY_PRICE = LEAST_CODE_SHARE / LEAST_SHARE
# Two predictions share their errors, so a part of the least gain is enough to tell them apart.
SAME_PREDICTION = 1 + LEAST_SHARE / 3
# A cost this far below the least gain is not worth any thought.
FREE = 1 + LEAST_SHARE / 10


@dataclass(frozen=True)
class Tolerance:
    """The thresholds for comparing run times that widen with `noise`, the relative spread of repeats."""

    noise: float = ASSUMED_NOISE

    @property
    def _between_two_trials(self) -> float:
        """The standard error of the ratio of two single trials."""
        return math.sqrt(2) * self.noise

    @property
    def visible_gain(self) -> float:
        """The smallest speed-up ratio that one trial of each of two settings could show despite the noise."""
        return max(LEAST_GAIN, 1 + self._between_two_trials)

    @property
    def timed_tie(self) -> float:
        """The ratio below which two timed runs tie: the least worthwhile gain, plus their noise."""
        return LEAST_GAIN + self._between_two_trials

    @property
    def predicted_tie(self) -> float:
        """The ratio below which a predicted run ties with a timed one.

        It is the least worthwhile gain, plus the prediction's error or the noise, whichever is larger.
        """
        return LEAST_GAIN + max(PREDICTION_ERROR, self._between_two_trials)
