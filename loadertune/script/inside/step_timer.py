"""Times the gaps between a script's batches, which are its steps.

A gap opens as the script gets a batch, and closes as it asks the same loader for the next. Any loading and
any work of ours in between is taken off the clock.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from loadertune.script.inside.devices import await_devices
from loadertune.script.inside.events import Fetch
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.paused_workers import PausedWorkers
from loadertune.script.inside.progress import Progress, is_optimizer
from loadertune.script.inside.steps import Gap
from loadertune.trial import internals


class _OpenGap(NamedTuple):
    """The clocks as a batch came, and how long the script had waited for it."""

    seconds: float
    cpu_seconds: float
    updates: int
    waited: float
    graphs_compiled: int


class StepTimer(Listener):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        # This has the id of each optimizer that stepped, and None for each backward pass.
        self._updates: list[int | None] = []
        self._open: dict[SeenLoader, _OpenGap] = {}
        self._seconds_off = 0.0
        self._cpu_seconds_off = 0.0
        self._workers = PausedWorkers()

    @property
    def updates(self) -> int:
        """The number of optimizer steps and backward passes so far."""
        return len(self._updates)

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        self.drop_gap(used)  # What the script does between two passes is not a step.

    def batch_wanted(self, used: SeenLoader, iterator: Any) -> None:
        self.close_gap(used)

    def learning(self, learner: Any) -> None:
        self._updates.append(id(learner) if is_optimizer(learner) else None)

    def tick(self) -> None:
        self._workers.resume_if_overdue()

    def fetch(self, used: SeenLoader, fetch: Fetch, iterator_to_pause: Any = None) -> Any:
        """Fetches a batch and opens a gap. Pausing the iterator's workers leaves the cores to the step."""
        self.resume_workers()
        began = time.perf_counter()
        with self.off_the_clock():
            batch = fetch()
            longest_step = max((gap.seconds for gap in used.gaps), default=0.0)
            self._workers.pause(iterator_to_pause, longest_step)
        waited = time.perf_counter() - began
        graphs = internals.graphs_compiled()
        self._open[used] = _OpenGap(self._seconds(), self._cpu_seconds(), self.updates, waited, graphs)
        return batch

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = time.perf_counter()
        cpu_began = time.process_time()
        yield
        self._seconds_off += time.perf_counter() - began
        self._cpu_seconds_off += time.process_time() - cpu_began

    def close_gap(self, used: SeenLoader) -> None:
        opened = self._open.pop(used, None)
        if opened is None:
            return
        cpu_seconds = self._cpu_seconds() - opened.cpu_seconds
        # Without this wait, a device's part of the step would hide in the wait for the next batch.
        overlap_seconds = await_devices(self._progress.devices)
        seconds = self._seconds() - opened.seconds
        updates = self._updates[opened.updates :]
        stepped = frozenset(update for update in updates if update is not None)
        gap = Gap(
            seconds=max(0, seconds),
            cpu_seconds=max(0, cpu_seconds),
            stepped=stepped,
            learned=bool(updates),
            waited=opened.waited,
            compiled=internals.graphs_compiled() != opened.graphs_compiled,
            overlap_seconds=overlap_seconds,
        )
        used.gaps.append(gap)

    def drop_gap(self, used: SeenLoader) -> None:
        self._open.pop(used, None)

    def resume_workers(self) -> None:
        self._workers.resume()

    def _seconds(self) -> float:
        return time.perf_counter() - self._seconds_off

    def _cpu_seconds(self) -> float:
        return time.process_time() - self._cpu_seconds_off
