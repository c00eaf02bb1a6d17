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
    def __init__(self) -> None:
        self.training: SeenLoader | None = None
        self._seen: list[tuple[float, bool]] = []
        # The script has worked this long since the last training batch, up to the time in `_since`.
        self._seconds = 0.0
        self._since: float | None = None
        self._includes_a_step = False  # A loop that counts its batches asks for none after its last step.

    def install(self) -> patches.Undo:
        return internals.time_shutdowns(self._leave_out)

    def take(self, step_seconds: float) -> tuple[float, ...]:
        """Returns the ends that were seen since the last call."""
        ends = []
        for seconds, includes_a_step in self._seen:
            ends.append(max(0.0, seconds - step_seconds) if includes_a_step else seconds)
        self._seen = []
        return tuple(ends)

    def close(self) -> None:
        """Counts an end that the script was stopped in, as far as it has come."""
        if not self._includes_a_step:
            self._record()

    def pass_starting(self, used: SeenLoader, loader: Any) -> None:
        if used is self.training:
            self._record()
        else:
            self._count_until_now()

    def fetch_ended(self, used: SeenLoader) -> None:
        if used is self.training:
            self._seconds = 0.0
            self._includes_a_step = False
        if used is self.training or self._since is not None:
            self._since = time.perf_counter()

    def batch_made(self, used: SeenLoader) -> None:
        if used is self.training:
            self._includes_a_step = True
            self._since = time.perf_counter()

    def _leave_out(self, seconds: float) -> None:
        if self._since is not None:
            self._since = min(time.perf_counter(), self._since + seconds)

    def _count_until_now(self) -> None:
        if self._since is not None:
            now = time.perf_counter()
            self._seconds += now - self._since
            self._since = now

    def _record(self) -> None:
        if self._since is not None:
            self._count_until_now()
            self._seen.append((self._seconds, self._includes_a_step))
            self._since = None
