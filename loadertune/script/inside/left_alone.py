"""Runs a script that has failed once more, and only counts how far it gets. ../blame.py says why."""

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

    def __init__(self, host: ScriptHost, moved: Callable[[], None] = lambda: None) -> None:
        self.batches = 0
        self.steps = 0
        self._host = host
        self._moved = moved
        self._loader_ids: set[int] = set()
        self._thread = threading.local()

    def install(self) -> None:
        internals.hook_iterators(self._starting, self._fetching)
        register_optimizer_step_pre_hook(self._stepping)

    @property
    def is_loading(self) -> bool:
        return self._host.is_in_a_child or getattr(self._thread, "is_loading", False)

    def note_in(self, stop: Stop, error: BaseException) -> Stop:
        """Adds to a failure how far the script had got."""
        seconds = time.monotonic() - self._host.began
        crash = Crash(place_of(error), seconds, self.steps, self.batches, len(self._loader_ids) > 1)
        return replace(stop, error=replace(stop.error, crash=crash))

    def _starting(self, iterator: Any, loader: internals.Loader) -> None:
        if not self.is_loading:
            self._loader_ids.add(id(loader))

    def _fetching(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        if self.is_loading:
            return fetch()
        self.batches += 1
        self._moved()
        self._thread.is_loading = True
        try:
            return fetch()
        finally:
            self._thread.is_loading = False

    def _stepping(self, *_: Any) -> None:
        if not self.is_loading:
            self.steps += 1
            self._moved()


class LeftAlone(Follower):
    """Stops the script just past the crash, or before it could send anything that it has worked out."""

    def __init__(self, host: ScriptHost, crash: Crash) -> None:
        super().__init__(host)
        self._crash = crash
        self._distance = Distance(host, self._stop_if_past_the_crash)
        self._network = _NetworkGuard(host, self._distance)

    def follow(self) -> None:
        self._distance.install()
        self.host.follower = self

    @property
    def listeners(self) -> Sequence[Listener]:
        return [self._network, *self.host.listeners]

    def _stop_if_past_the_crash(self) -> None:
        crash = self._crash
        if self._distance.steps > crash.steps:
            self._stop(got_further=True)
        is_first_batch_enough = crash.batches == 0
        if is_first_batch_enough or self._distance.batches > crash.batches + _MOST_READ_AHEAD:
            # We cut the passes over other loaders short, so the batches of several cannot be compared.
            self._stop(got_further=not crash.read_several_loaders)

    def _stop(self, got_further: bool) -> NoReturn:
        reason = "it has been left alone for long enough"
        self.host.end(Stop(reason, UserError(reason, got_further=got_further)))

    def last_answer(self, stop: Stop) -> object:
        return replace(stop.error, got_further=stop.error.got_further or stop.has_finished)


class _NetworkGuard(Listener):
    def __init__(self, host: ScriptHost, distance: Distance) -> None:
        self._host = host
        self._distance = distance

    def connecting(self) -> None:
        distance = self._distance
        if (distance.batches or distance.steps) and not distance.is_loading:
            self._host.refuse("was about to use the network.")

    def command_starting(self, command: Command) -> None:
        if uploader_in(command):
            self.connecting()
