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
        """Patch torch so that shutting workers down does not count as the script's work between epochs.

        Return the function that undoes that.
        """
        return internals.time_shutdowns(self._leave_out)

    def take(self, step_seconds: float) -> tuple[float, ...]:
        """Return how long the script worked between each two epochs since the last call, and forget that.

        `step_seconds`, the time of one training step, is subtracted from any figure that includes the epoch's
        last step.
        """
        ends = []
        for seconds, includes_a_step in self._recorded:
            if includes_a_step:
                seconds = max(0.0, seconds - step_seconds)
            ends.append(seconds)
        self._recorded = []
        return tuple(ends)

    def close(self) -> None:
        """Record the script's work since its last epoch ended, if it was stopped before the next began."""
        if not self._includes_a_step:
            self._record()

    def pass_starting(self, seen_loader: SeenLoader, loader: Any) -> None:
        """As a new training epoch begins, record how long the script has worked since the last one.

        If another loader begins, as for validation, only add up the time so far.
        """
        if seen_loader is self.training:
            self._record()
        else:
            self._count_until_now()

    def fetch_ended(self, seen_loader: SeenLoader) -> None:
        """Resume timing the script's own work, now that it no longer waits for a loader.

        Any request for a training batch may be the epoch's last, so the total then starts again from zero.
        """
        if seen_loader is self.training:
            self._seconds = 0.0
            self._includes_a_step = False
        if seen_loader is self.training or self._since is not None:
            self._since = time.perf_counter()

    def batch_made(self, seen_loader: SeenLoader) -> None:
        """Note that a training step follows, which must not count as work between two epochs."""
        if seen_loader is self.training:
            self._includes_a_step = True
            self._since = time.perf_counter()

    def _leave_out(self, seconds: float) -> None:
        """Exclude the seconds that workers took to shut down from the script's work between two epochs."""
        if self._since is not None:
            self._since = min(time.perf_counter(), self._since + seconds)

    def _count_until_now(self) -> None:
        """Add the time since `_since` to the script's work after its last training batch, and keep timing."""
        if self._since is not None:
            now = time.perf_counter()
            self._seconds += now - self._since
            self._since = now

    def _record(self) -> None:
        """Store the time since the last training batch as the work between two epochs, and stop timing.

        This does nothing if no such time is being measured.
        """
        if self._since is not None:
            self._count_until_now()
            self._recorded.append((self._seconds, self._includes_a_step))
            self._since = None
