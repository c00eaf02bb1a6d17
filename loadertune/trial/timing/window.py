"""Decides when a trial has timed enough of an epoch."""

from loadertune.protocol.messages import TrialLength
from loadertune.results.trial_figures import steady_rate

_MOST_MARKS = 64
_GOOD_ENOUGH = 0.05  # relative standard error


class Window:
    """Batches arrive in waves of `num_workers`, so marks are kept at the ends of whole waves."""

    def __init__(self, length: TrialLength, wave: int, expected_batches: int) -> None:
        self.marks: list[tuple[int, float]] = []
        self.batches = 0
        self.enough = False
        self.pruned = False
        self._length = length
        self._stride = wave
        self._in_flight = 2 * wave  # these get loaded whether we stop or not
        self._expected = expected_batches

    def count(self, seconds: float) -> None:
        """One more batch has been used, `seconds` into the epoch."""
        self.batches += 1
        if self.batches % self._stride:
            return
        self.marks.append((self.batches, seconds))
        if len(self.marks) > _MOST_MARKS:
            self._stride *= 2
            self.marks = [self.marks[0], *(mark for mark in self.marks[1:] if mark[0] % self._stride == 0)]
        self.enough = self.enough or self._is_enough(seconds)

    def _is_enough(self, seconds: float) -> bool:
        length = self._length
        sampled = seconds - self.marks[0][1]
        if len(self.marks) == 1:
            return length.most == 0
        if sampled < length.least / 3:
            return False
        rate, error = steady_rate(self.marks)
        left = self._expected - self.batches
        if left >= 0 and (left - self._in_flight) * rate < length.least / 2:
            return False  # finishing is nearly free, and needs no projection
        hopeless = length.hopeless_batch_seconds
        if hopeless and len(self.marks) > 2 and rate * (1 - 2 * error) > hopeless:
            self.pruned = True
            return True
        return sampled >= length.most or (sampled >= length.least and error <= _GOOD_ENOUGH)
