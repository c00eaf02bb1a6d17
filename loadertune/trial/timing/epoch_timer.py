"""Times one pass over a loader, whatever uses its batches.

A trial uses them in a stand-in step, and a fed script uses them in its own. The two figures are compared, so
one timer starts the clock, finds the workers, tells the supervisor that we are alive, and counts the batches.
A consumer does the rest.
"""

import time
from collections.abc import Generator
from typing import Any, NamedTuple

from loadertune.protocol.messages import Heartbeat, SendHeartbeat
from loadertune.results import Epoch
from loadertune.trial import internals


class Stopwatch:
    """A clock that can be set back, so that our own bookkeeping is left out of a timing."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def read(self) -> float:
        """Returns the seconds on the clock."""
        return time.perf_counter() - self._began

    def rewind_to(self, seconds: float) -> None:
        """Sets the clock to this reading, from which it runs on."""
        self._began = time.perf_counter() - seconds


class EpochEnd(NamedTuple):
    """The fields of an `Epoch` that depend on the consumer."""

    marks: tuple[tuple[int, float], ...]
    seconds: float
    complete: bool
    shutdown: float = 0.0
    replayed: bool = False


class Consumer:
    """Uses the batches of one epoch. The timer calls these methods in this order, with the clock running."""

    def begin(self, timer: "EpochTimer") -> None:
        """The timer calls this once, when `iter(loader)` has returned."""

    def receive(self, batch: Any, timer: "EpochTimer") -> None:
        """The timer calls this for each batch, which counts as having arrived only when this returns."""

    def inspect_first(self, batch: Any, timer: "EpochTimer") -> None:
        """The timer calls this for the first batch only, and leaves this one call out of the timing."""

    def step(self, timer: "EpochTimer") -> bool:
        """Simulates a training step, or records a real one just taken. Returns False to end the epoch."""
        raise NotImplementedError

    def finish(self, timer: "EpochTimer") -> EpochEnd:
        """The timer calls this once, after the last step. It returns the consumer's part of the timings."""
        raise NotImplementedError


class EpochTimer:
    """Iterates over a loader once, gives each batch to a consumer, and records the times as an `Epoch`."""

    def __init__(self, loader: internals.Loader, consumer: Consumer, send_heartbeat: SendHeartbeat) -> None:
        self.loader = loader
        self.clock = Stopwatch()
        self.start_seconds = 0.0  # How long `iter(loader)` took.
        self.batches = 0  # How many have arrived so far.
        self.iterator: Any = None  # This is torch's own iterator, if it has workers.
        self.heartbeat = Heartbeat(starting=True)
        self._consumer = consumer
        self._send_heartbeat = send_heartbeat

    def run(self) -> Epoch:
        """Times one pass over the loader, in which the consumer takes a simulated step for each batch."""
        batches = self.hand_out_batches()
        try:
            while True:
                next(batches)
        except StopIteration as end:
            epoch: Epoch = end.value
            return epoch

    def hand_out_batches(self) -> Generator[Any, None, Epoch]:
        """Yields the loader's batches for the caller to train on, and returns the timings of the pass.

        The consumer's `receive` runs before each batch is yielded, and its `step` afterwards.
        """
        consumer = self._consumer
        self._send_heartbeat(self.heartbeat)
        self.clock.rewind_to(0.0)
        batches = iter(self.loader)
        self.start_seconds = self.clock.read()
        self._find_workers(batches, starting=True)
        consumer.begin(self)

        first_batch_at = 0.0
        for batch in batches:
            consumer.receive(batch, self)
            self.batches += 1
            if self.batches == 1:
                first_batch_at = self.clock.read()
                self._find_workers(batches, starting=False)  # A subclass's generator starts them only now.
                consumer.inspect_first(batch, self)
                self.clock.rewind_to(first_batch_at)
            self._send_heartbeat(self.heartbeat)
            yield batch
            if not consumer.step(self):
                break

        end = consumer.finish(self)
        return Epoch(
            start=self.start_seconds,
            first_batch=first_batch_at,
            marks=end.marks,
            batches=self.batches,
            seconds=end.seconds,
            shutdown=end.shutdown,
            complete=end.complete,
            replayed=end.replayed,
        )

    def repeat_the_heartbeat(self) -> None:
        """Tells the supervising process again that we are alive, so that a long step is not taken to hang."""
        self._send_heartbeat(self.heartbeat)

    def _find_workers(self, batches: object, starting: bool) -> None:
        """Finds torch's iterator behind `batches`, and sends its workers' process ids to the supervisor."""
        self.iterator = internals.live_iterator(self.loader, batches)
        self.heartbeat = Heartbeat(internals.worker_pids(self.iterator), starting)
        self._send_heartbeat(self.heartbeat)
