"""Times what a script does between two epochs, such as saving, logging or plotting.

No loader shortens that work, so it lessens the gain of the whole run. It lasts from the training loader's
last fetch to the start of its next pass. Passes over other loaders and the shutdown of workers are left out,
since each loader's own figure has them.
"""

import time
from typing import Any

from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.trial import internals, patches


class EpochEnds(Listener):
    """Measures the script's own work between the last batch of one epoch and the start of the next."""

    def __init__(self) -> None:
        self.training: SeenLoader | None = None
        # For each epoch's end, this holds its seconds, and whether they include the last training step.
        self._recorded: list[tuple[float, bool]] = []
        # The script has worked this long since the last training batch, up to the time in `_since`.
        self._seconds = 0.0
        self._since: float | None = None
        self._includes_a_step = False  # A loop that counts its batches asks for none after its last step.

    def install(self) -> patches.Undo:
        """Patch torch so that the shutdown of workers is not counted.

        Return the function that undoes that.
        """
        return internals.time_shutdowns(self._leave_out)

    def take(self, step_seconds: float) -> tuple[float, ...]:
        """Return the seconds of each epoch's end that was recorded since the last call, and forget them.

        `step_seconds` is subtracted from any that includes the epoch's last training step.
        """
        ends = []
        for seconds, includes_a_step in self._recorded:
            if includes_a_step:
                seconds = max(0.0, seconds - step_seconds)
            ends.append(seconds)
        self._recorded = []
        return tuple(ends)

    def close(self) -> None:
        """Record the time so far, if the script was stopped between two epochs."""
        if not self._includes_a_step:
            self._record()

    def pass_starting(self, seen_loader: SeenLoader, loader: Any) -> None:
        """Record the epoch's end if a training pass begins.

        For another loader, only add up the time so far.
        """
        if seen_loader is self.training:
            self._record()
        else:
            self._count_until_now()

    def fetch_ended(self, seen_loader: SeenLoader) -> None:
        """Restart the clock after a fetch.

        Any training fetch may be the epoch's last, so it resets the total.
        """
        if seen_loader is self.training:
            self._seconds = 0.0
            self._includes_a_step = False
        if seen_loader is self.training or self._since is not None:
            self._since = time.perf_counter()

    def batch_made(self, seen_loader: SeenLoader) -> None:
        """Note that a training step follows, whose time must later be subtracted from the epoch's end."""
        if seen_loader is self.training:
            self._includes_a_step = True
            self._since = time.perf_counter()

    def _leave_out(self, seconds: float) -> None:
        """Exclude this many seconds from the measurement, by moving its start forward."""
        if self._since is not None:
            self._since = min(time.perf_counter(), self._since + seconds)

    def _count_until_now(self) -> None:
        """Add the time since the clock last started to the total, and restart the clock."""
        if self._since is not None:
            now = time.perf_counter()
            self._seconds += now - self._since
            self._since = now

    def _record(self) -> None:
        """Store the total as one epoch's end, and stop the clock. Do nothing if the clock is not running."""
        if self._since is not None:
            self._count_until_now()
            self._recorded.append((self._seconds, self._includes_a_step))
            self._since = None
