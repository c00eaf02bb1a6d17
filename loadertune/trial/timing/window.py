"""Decides when a trial has timed enough of an epoch."""

from loadertune.protocol.messages import TrialLength
from loadertune.results.trial_figures import steady_rate

_MOST_MARKS = 64  # With more marks than this, every second one is dropped.
_GOOD_ENOUGH = 0.05  # The time of a batch is known well enough at this relative standard error.


class Window:
    """Records the progress of one epoch, and sets `enough` once its speed is known well enough.

    A *mark* is a number of batches, and the time at which the last of them was used. Batches arrive in waves
    of `num_workers`, so marks are kept only at the ends of whole waves.
    """

    def __init__(self, length: TrialLength, wave: int, expected_batches: int) -> None:
        self.marks: list[tuple[int, float]] = []
        self.batches = 0
        self.enough = False
        self.pruned = False  # True if the trial ends early because its settings are clearly too slow.
        self._length = length
        self._stride = wave  # This many batches lie between two marks.
        self._in_flight = 2 * wave  # This many batches are prefetched, whether we stop or not.
        self._expected = expected_batches

    def count(self, seconds: float) -> None:
        """Counts a batch used this many seconds into the epoch, and decides whether enough has been timed."""
        self.batches += 1
        if self.batches % self._stride:
            return
        self.marks.append((self.batches, seconds))
        if len(self.marks) > _MOST_MARKS:
            self._thin_out_marks()
        if not self.enough:
            self.enough = self._is_enough(seconds)

    def _thin_out_marks(self) -> None:
        """Drops every second mark but the first, and takes later marks half as often, to keep the list short.

        A mark is a count of batches, and the time at which the last of them was used.
        """
        self._stride *= 2
        kept = [self.marks[0]]
        for batches, seconds in self.marks[1:]:
            if batches % self._stride == 0:
                kept.append((batches, seconds))
        self.marks = kept

    def _is_enough(self, seconds: float) -> bool:
        """Returns True if the epoch can end now, because its speed is known or is clearly too slow to win.

        `seconds` is the time since the epoch began. A mark is a count of batches with the time it was
        reached.
        """
        length = self._length
        if len(self.marks) == 1:
            return length.most == 0
        _, first_mark_at = self.marks[0]
        sampled_seconds = seconds - first_mark_at
        if sampled_seconds < length.least / 3:
            return False

        batch_seconds, relative_error = steady_rate(self.marks)
        batches_left = self._expected - self.batches
        seconds_to_finish = (batches_left - self._in_flight) * batch_seconds
        if batches_left >= 0 and seconds_to_finish < length.least / 2:
            return False  # Finishing the epoch is nearly free, and a whole epoch needs no projection.

        hopeless_seconds = length.hopeless_batch_seconds
        optimistic_seconds = batch_seconds * (1 - 2 * relative_error)
        if hopeless_seconds and len(self.marks) > 2 and optimistic_seconds > hopeless_seconds:
            self.pruned = True
            return True
        if sampled_seconds >= length.most:
            return True
        return sampled_seconds >= length.least and relative_error <= _GOOD_ENOUGH
