"""Times a script's steps, by measuring the time between its batches.

A step begins as the script gets a batch, and ends as it asks the same loader for the next. Any loading, and
any work of ours, in between is left out.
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
from loadertune.script.inside.steps import StepTiming
from loadertune.trial import internals


class _StepStart(NamedTuple):
    """The clocks and counters at the start of a step, and how long the script had waited for its batch."""

    seconds: float
    cpu_seconds: float
    updates: int
    waited: float
    graphs_compiled: int


class StepTimer(Listener):
    """Measures the step after each batch, and appends a StepTiming to the record of that batch's loader."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        # This has the id of each optimizer that stepped, and None for each backward pass.
        self._updates: list[int | None] = []
        self._started: dict[SeenLoader, _StepStart] = {}
        self._seconds_off = 0.0
        self._cpu_seconds_off = 0.0
        self._workers = PausedWorkers()

    @property
    def updates(self) -> int:
        """The number of optimizer steps and backward passes so far."""
        return len(self._updates)

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        self.discard_timing(seen_loader)  # What the script does between two passes is not a step.

    def batch_wanted(self, seen_loader: SeenLoader, iterator: Any) -> None:
        """End the step that followed this loader's last batch, since the script now wants another."""
        self.finish_timing(seen_loader)

    def learning(self, optimizer_or_loss: Any) -> None:
        """Record an optimizer step or a backward pass, so that the running step's timing can list it."""
        self._updates.append(id(optimizer_or_loss) if is_optimizer(optimizer_or_loss) else None)

    def tick(self) -> None:
        self._workers.resume_if_overdue()

    def fetch(self, seen_loader: SeenLoader, fetch: Fetch, iterator_to_pause: Any = None) -> Any:
        """Fetch a batch, and start to time the step that follows it.

        The workers of `iterator_to_pause` are suspended during that step, so that the step has the cores to
        itself.
        """
        self.resume_workers()
        began = time.perf_counter()
        with self.off_the_clock():
            batch = fetch()
            longest_step = max((timing.seconds for timing in seen_loader.timings), default=0.0)
            self._workers.pause(iterator_to_pause, longest_step)
        waited = time.perf_counter() - began
        graphs = internals.graphs_compiled()
        self._started[seen_loader] = _StepStart(
            self._seconds(), self._cpu_seconds(), self.updates, waited, graphs
        )
        return batch

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leave the wall-clock time and the CPU time of the block out of every step that is being timed."""
        began = time.perf_counter()
        cpu_began = time.process_time()
        yield
        self._seconds_off += time.perf_counter() - began
        self._cpu_seconds_off += time.process_time() - cpu_began

    def finish_timing(self, seen_loader: SeenLoader) -> None:
        """End the step that followed this loader's last batch, if one is running, and record its timing."""
        start = self._started.pop(seen_loader, None)
        if start is None:
            return
        cpu_seconds = self._cpu_seconds() - start.cpu_seconds
        # Without this wait, a device's part of the step would hide in the wait for the next batch.
        overlap_seconds = await_devices(self._progress.devices)
        seconds = self._seconds() - start.seconds
        updates = self._updates[start.updates :]
        stepped = frozenset(update for update in updates if update is not None)
        timing = StepTiming(
            seconds=max(0, seconds),
            cpu_seconds=max(0, cpu_seconds),
            stepped=stepped,
            learned=bool(updates),
            waited=start.waited,
            compiled=internals.graphs_compiled() != start.graphs_compiled,
            overlap_seconds=overlap_seconds,
        )
        seen_loader.timings.append(timing)

    def discard_timing(self, seen_loader: SeenLoader) -> None:
        """Stop timing the step that followed this loader's last batch, without recording it."""
        self._started.pop(seen_loader, None)

    def resume_workers(self) -> None:
        self._workers.resume()

    def _seconds(self) -> float:
        """Return a wall-clock time for timing steps, which leaves out loading and loadertune's own work."""
        return time.perf_counter() - self._seconds_off

    def _cpu_seconds(self) -> float:
        """Return this process's CPU time, without what loading and loadertune's own work have used."""
        return time.process_time() - self._cpu_seconds_off
