"""Runs a failed script again with almost no patches, and only counts how far it gets.

If it gets past the place where it failed, our patches may have caused the failure. See ../blame.py.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from loadertune.protocol.messages import Crash, UserError
from loadertune.script.files.commands import Command
from loadertune.script.files.uploads import uploader_in
from loadertune.script.inside.host import Follower, ScriptHost
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals
from loadertune.trial.tracebacks import place_of

_MOST_READ_AHEAD = 8  # A thread of the script may be so many batches ahead of the one that failed.


class Distance:
    """Counts a script's batches and optimizer steps, and changes nothing about them."""

    def __init__(self, host: ScriptHost, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called before each batch and each optimizer step, once it has been counted."""
        self.batches = 0
        self.steps = 0
        self._host = host
        self._on_progress = on_progress
        self._loader_ids: set[int] = set()
        self._thread = threading.local()

    def install(self) -> None:
        """Hook torch's loader iterators and optimizers, so that each fetch and each step is counted."""
        internals.hook_iterators(self._starting, self._fetching)
        register_optimizer_step_pre_hook(self._stepping)

    @property
    def is_loading(self) -> bool:
        """True in a child process or inside a fetch, where what happens is not the script's own doing."""
        return self._host.is_in_a_child or getattr(self._thread, "is_loading", False)

    def note_in(self, stop: Stop, error: BaseException) -> Stop:
        """Return the stop with a record of where the script crashed, and after how many steps and batches.

        A rerun with almost no patches is compared with that record, to tell whether loadertune caused the
        crash.
        """
        seconds = time.monotonic() - self._host.began
        read_several_loaders = len(self._loader_ids) > 1
        crash = Crash(place_of(error), seconds, self.steps, self.batches, read_several_loaders)
        return replace(stop, error=replace(stop.error, crash=crash))

    def _starting(self, iterator: Any, loader: internals.Loader) -> None:
        """Note which loader the script begins a pass over, to tell later whether it read several."""
        if not self.is_loading:
            self._loader_ids.add(id(loader))

    def _fetching(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        """Count a batch that the script asks for, and fetch it. Fetches inside that fetch are not counted."""
        if self.is_loading:
            return fetch()
        self.batches += 1
        self._on_progress()
        self._thread.is_loading = True
        try:
            return fetch()
        finally:
            self._thread.is_loading = False

    def _stepping(self, *_: Any) -> None:
        """Count an optimizer step, unless a child process or a dataset takes it."""
        if not self.is_loading:
            self.steps += 1
            self._on_progress()


class LeftAlone(Follower):
    """Follows a script's rerun after a crash, and stops it once it is past the point of that crash.

    It also stops the script before it could send any result over the network.
    """

    def __init__(self, host: ScriptHost, crash: Crash) -> None:
        super().__init__(host)
        self._crash = crash
        self._distance = Distance(host, self._stop_if_past_the_crash)
        self._network = _NetworkGuard(host, self._distance)

    def follow(self) -> None:
        """Start to count the script's batches and steps, and to receive its file and network events."""
        self._distance.install()
        self.host.follower = self

    @property
    def listeners(self) -> Sequence[Listener]:
        return [self._network, *self.host.listeners]

    def _stop_if_past_the_crash(self) -> None:
        """Stop the script once it has taken more steps, or clearly more batches, than when it crashed.

        This rerun has almost none of our patches, so getting further suggests that they caused the crash.
        """
        crash = self._crash
        if self._distance.steps > crash.steps:
            self._stop(got_further=True)
        is_first_batch_enough = crash.batches == 0
        if is_first_batch_enough or self._distance.batches > crash.batches + _MOST_READ_AHEAD:
            # The first run cut passes over other loaders short, so with several loaders the counts of
            # batches cannot be compared.
            self._stop(got_further=not crash.read_several_loaders)

    def _stop(self, got_further: bool) -> NoReturn:
        """Stop the script's rerun, and report whether it got further than the run in which it crashed."""
        reason = "it has been left alone for long enough"
        self.host.end(Stop(reason, UserError(reason, got_further=got_further)))

    def last_answer(self, stop: Stop) -> object:
        """Return the outcome of rerunning a crashed script, which says whether it got further this time.

        A script that ran to its end counts as having got further.
        """
        got_further = stop.error.got_further or stop.has_finished
        return replace(stop.error, got_further=got_further)


class _NetworkGuard(Listener):
    """Stops a script that uses the network after its first batch or step, since it might publish results."""

    def __init__(self, host: ScriptHost, distance: Distance) -> None:
        self._host = host
        self._distance = distance

    def connecting(self) -> None:
        """Stop the script if it has begun to train, unless the connection is made in order to load data."""
        distance = self._distance
        if (distance.batches or distance.steps) and not distance.is_loading:
            self._host.refuse("was about to use the network.")

    def command_starting(self, command: Command) -> None:
        """Treat the start of a program that uploads, such as `scp`, as a network connection."""
        if uploader_in(command):
            self.connecting()
