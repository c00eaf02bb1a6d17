"""Feeds a script's own loop from loaders of ours, one turn at a time, and times its real steps."""

import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.failures import failure_of
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.execution.trial_process.peers import Peers
from loadertune.execution.trial_process.server import describe
from loadertune.execution.trial_process.timing import Stopwatch
from loadertune.frameworks.base import Unwrapped
from loadertune.model.messages import Feed, Heartbeat, UserError
from loadertune.model.pasting import pasting
from loadertune.model.target import Script
from loadertune.results import Epoch, Trial
from loadertune.script.devices import await_devices
from loadertune.script.hooks import Fetch, PassCut
from loadertune.script.later_run import LaterRun
from loadertune.script.loaders import SeenLoader

_MOST_BATCHES_BETWEEN = 2  # of another loader that is only validating, between two of ours


class FedRun(LaterRun):
    """A plain loop never sees its epoch end, so it neither validates nor saves. One that counts its batches
    does, and that time is taken off the clock.
    """

    def __init__(self, script: Script, channel: Channel, build: Callable[[Unwrapped], BuiltLoader]) -> None:
        super().__init__(script, channel)
        self.stop_at = (self.wanted.number, self.wanted.fed_from) if script.tuned else self.wanted.stop_at
        self._build = build
        self._batches: Iterator[Any] | None = None
        self._epoch_ended = False
        self._steps = self._batches_between = 0
        self._epochs_begun, self._most_steps = 1, self.wanted.most_real_steps

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if self._batches is None or self.has_arrived(used):
            return super().fetching(used, iterator, fetch)
        self._batches_between += 1
        if self._batches_between > _MOST_BATCHES_BETWEEN * self.wanted.cycle and used.length:
            self._epoch_ended, self._batches_between = True, 0
            raise PassCut
        return fetch()

    def learning(self, learner: Any) -> None:
        super().learning(learner)
        self._batches_between = 0
        if self.script.tuned and self._batches is not None:
            self.ending("its pass ended by itself")

    def arrived(self, used: SeenLoader, iterator: Any) -> Any:
        self._epoch_ended |= not used.fetches_in_pass
        self._steps += 1
        if not used.fetches_in_pass and self._steps > 2 and not self.script.tuned:
            self._epochs_begun += 1  # and they may be shorter than the loader
            in_all = (self._steps - 1) // (self._epochs_begun - 1) * (self.wanted.passes or 1)
            self._most_steps = min(self._most_steps, in_all - 1)
        if self._steps > self._most_steps:
            self.ending("it would have finished training")
        with self.loading():
            if self._batches is None:
                self.deadline = math.inf
                sys.settrace(None)
                self._batches = self._turns(self._build(self.unwrapped(used)))
            return next(self._batches)

    def _turns(self, built: BuiltLoader) -> Iterator[Any]:
        sys.path.append(str(self.channel.folder))  # where snippets are saved
        answer: object = describe(built)
        while True:
            try:
                self.channel.send(answer)
                request = self.channel.receive()
            except (EOFError, BrokenPipeError):
                os._exit(0)  # the supervisor is gone, and nothing may unwind into the script
            assert isinstance(request, Feed)
            try:
                answer = yield from self._turn(built, request)
            except Exception as error:
                self.ending(f"{request.settings} failed there ({failure_of(error, built.loader).message})")

    def _turn(self, built: BuiltLoader, request: Feed) -> Any:
        source = built.indices.starting_at(request.offset, built.workload.drifts)
        factory = LoaderFactory(built.loader, pasting(request.snippet, self.channel.folder), built.rebuild)
        await_devices(self.devices)
        Peers().any(True)  # all ranks start together
        clock = Stopwatch()
        loader = factory.real(lambda: itertools.islice(source, request.epoch_batches))
        setup_seconds, clock = clock.read(), Stopwatch()
        self.channel.heartbeat(Heartbeat(starting=True))
        batches = iter(loader)
        start, first_batch, iterator = clock.read(), 0.0, internals.live_iterator(loader, batches)
        heartbeat, marks, steps, count = Heartbeat(internals.worker_pids(iterator)), [], [0.0], 0
        for count, batch in enumerate(itertools.islice(batches, request.batches), 1):
            self.channel.heartbeat(heartbeat)
            handed_at, self._epoch_ended = clock.read(), False
            first_batch = first_batch or handed_at
            yield batch
            if self._epoch_ended:
                clock.rewind_to(handed_at + statistics.fmean(steps[1:] or steps))
            steps.append(clock.read() - handed_at)
            if count == request.settling:
                await_devices(self.devices)
                marks.append((count, clock.read()))
        await_devices(self.devices)
        seconds = clock.read()
        stalls = internals.SlowExitCounter(known=True)
        stalls.watch(iterator)
        internals.shut_down(iterator)
        internals.stop_forkserver()
        is_whole = count < request.batches or count == request.epoch_batches
        marks = [*(mark for mark in marks if mark[0] < count), (count, seconds)]
        epoch = Epoch(start, first_batch, tuple(marks), count, seconds, 0.0, is_whole)
        return Trial(request.settings, "race", (epoch,), setup_seconds, kept_workers=True, real_steps=True)

    def ending(self, why: str) -> None:
        self.reply(UserError(why))

    def failed(self, what: str) -> NoReturn:
        self.reply(UserError(f"it raised {what.rpartition(chr(10))[2]:.100}"))
