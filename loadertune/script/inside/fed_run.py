"""Feeds a script's own loop from loaders of ours, and times its real steps.

ReachFedLoader runs the script up to its loader. From then on, FeedSteps answers each of the script's fetches
with a batch from the turn that the supervisor has asked for. One turn follows another within the same pass,
so a plain loop never sees its epoch end, and it neither validates nor saves. A loop that counts its batches
does, and that time is taken off the clock.
"""

import itertools
import os
import statistics
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

from loadertune.answer.pasting import pasting
from loadertune.frameworks.base import Unwrapped
from loadertune.machine import descriptors
from loadertune.protocol.messages import Feed, UserError
from loadertune.results import Failure, Trial
from loadertune.script.inside.devices import await_devices
from loadertune.script.inside.epoch_ends import EpochEnds
from loadertune.script.inside.events import Fetch, PassCut, Phase
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.later_run import ReachLoader
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.paused_workers import PausedWorkers
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.failures import failure_of
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.peers import Peers
from loadertune.trial.server import describe
from loadertune.trial.timing.epoch_timer import Consumer, EpochEnd, EpochTimer, Stopwatch

_MOST_BATCHES_BETWEEN = 2  # Another loader that gives more than this between two steps is only validating.
_MOST_LOADERS = 5  # These are the script's own, and one of ours for each setting in the race.
_LONGEST_CRASH_REASON = 110
_LONGEST_STEP_SECONDS = 600.0  # A step that takes longer, even to compile, has hung.

BuildLoader = Callable[[Unwrapped], BuiltLoader]


def feed_steps(host: ScriptHost, build: BuildLoader) -> None:
    runner = ScriptRunner(host)
    ReachFedLoader(runner, build).follow()


def _why_no_more_steps(stop: Stop) -> UserError:
    """The supervisor already has an answer without real steps, so it needs only the reason for a stop."""
    if stop.is_a_crash:
        return UserError(stop.reason[:_LONGEST_CRASH_REASON])
    return UserError(stop.reason)


class ReachFedLoader(ReachLoader):
    def __init__(self, runner: ScriptRunner, build: BuildLoader) -> None:
        super().__init__(runner)
        self._build = build
        if runner.script.tuned:
            self.stop_at = (self.wanted.number, self.wanted.fed_from)

    def arrived(self, used: SeenLoader, iterator: Any) -> Any:
        feeding = FeedSteps(self, lambda: self._build(self.unwrapped(used)))
        self.runner.events.enter(feeding, f"it has reached its loader {used}")
        self.runner.lift_the_deadline()
        descriptors.make_room_for_loaders(_MOST_LOADERS)
        if not self.wanted.learns:
            self.runner.events.progress.has_results = True
            self.runner.events.progress.devices.update(self.found.devices)
        sys.settrace(None)  # Tracing would slow the steps.
        return feeding.our_batch(used)

    def last_answer(self, stop: Stop) -> object:
        return _why_no_more_steps(stop)


class FeedSteps(Phase):
    def __init__(self, reached: ReachLoader, build: Callable[[], BuiltLoader]) -> None:
        self._loader_failure: Failure | None = None  # This is set if the loader failed, and not the script.
        self._runner = reached.runner
        self._wanted = reached.wanted
        self._is_fed = reached.has_arrived
        self._feeds_the_training_loader = reached.runner.script.tuned == 0
        self._batches = self._serve_turns(build)
        self._turn: ScriptSteps | None = None
        self._steps = 0
        self._most_steps = reached.wanted.most_real_steps
        self._epochs_ended = 0
        self._batches_between = 0
        self._epoch_ends = EpochEnds()
        self._runner.events.undo_with_the_rest(self._epoch_ends.install())
        self._runner.events.add(self._epoch_ends)

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if self._is_fed(used):
            return self.our_batch(used)
        self._batches_between += 1
        if self._batches_between > _MOST_BATCHES_BETWEEN * self._wanted.cycle and used.length:
            self._batches_between = 0
            self._note_more_than_a_step()
            raise PassCut
        return fetch()

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        self._note_more_than_a_step()

    def tick(self) -> None:
        if self._turn:
            self._turn.keep_alive()

    def learning(self, learner: Any) -> None:
        self._batches_between = 0
        if not self._feeds_the_training_loader:
            self._runner.stop("its pass ended by itself")

    def last_answer(self, stop: Stop) -> object:
        return self._loader_failure or _why_no_more_steps(stop)

    def our_batch(self, used: SeenLoader) -> Any:
        self._epoch_ends.training = used
        if not used.fetches_in_pass:
            self._note_more_than_a_step()
            if self._steps > 1 and self._feeds_the_training_loader:
                self._allow_for_short_epochs()
        if not self._wanted.learns:
            self._batches_between = 0
        self._steps += 1
        if self._steps > self._most_steps:
            self._runner.stop("it would have finished training")
        with self._runner.events.loading():
            return next(self._batches)

    def _note_more_than_a_step(self) -> None:
        if self._turn:
            self._turn.note_more_than_a_step()

    def _allow_for_short_epochs(self) -> None:
        """The script has ended an epoch by itself, so it may finish sooner than its loader's length says."""
        self._epochs_ended += 1
        steps_an_epoch = self._steps // self._epochs_ended
        steps_in_all = steps_an_epoch * (self._wanted.passes or 1)
        self._most_steps = min(self._most_steps, steps_in_all - 1)

    def _serve_turns(self, build: Callable[[], BuiltLoader]) -> Iterator[Any]:
        """Yields the batches of one turn after another. In between, the script waits for the supervisor."""
        built = build()
        channel = self._runner.channel
        sys.path.append(str(channel.folder))  # The snippets are saved there.
        answer: object = describe(built)
        while True:
            try:
                channel.send(answer)
                request = channel.receive()
            except (EOFError, BrokenPipeError):
                os._exit(0)  # The supervisor is gone, and nothing may unwind into the script.
            assert isinstance(request, Feed)
            try:
                answer = yield from self._take_turn(built, request)
            except Exception as error:
                self._loader_failure = failure_of(error, built.loader)
                self._runner.stop(f"{request.settings} failed there ({self._loader_failure.message})")

    def _take_turn(self, built: BuiltLoader, request: Feed) -> Generator[Any, None, Trial]:
        channel = self._runner.channel
        devices = self._runner.events.progress.devices
        indices = built.indices.starting_at(request.offset, built.workload.drifts)
        factory = LoaderFactory(built.loader, pasting(request.snippet, channel.folder), built.rebuild)
        await_devices(devices)
        Peers().any(True)  # All ranks start together.
        clock = Stopwatch()
        loader = factory.real(lambda: itertools.islice(indices, request.epoch_batches))
        setup_seconds = clock.read()

        self._turn = ScriptSteps(request, devices)
        timer = EpochTimer(loader, self._turn, channel.heartbeat)
        epoch = yield from timer.hand_out_batches()

        internals.SlowExitCounter(known=True).watch(timer.iterator)  # No slow exit is waited out.
        internals.shut_down(timer.iterator)
        internals.stop_forkserver()
        return Trial(
            request.settings,
            "race",
            (epoch,),
            setup_seconds,
            kept_workers=True,
            real_steps=True,
            real_step_seconds=self._turn.usual_step_seconds,
            compile_seconds=self._turn.compile_seconds,
            epoch_ends=self._epoch_ends.take(self._turn.usual_step_seconds),
        )


class ScriptSteps(Consumer):
    """Accounts for the steps that the script takes with the batches of one turn.

    A step in which it also validated, ended an epoch or compiled counts as a usual one.
    """

    def __init__(self, request: Feed, devices: set[str]) -> None:
        self.compile_seconds = 0.0
        self._request = request
        self._devices = devices
        self._workers = PausedWorkers()
        self._stepping_in: EpochTimer | None = None  # This is set while the script has a batch of ours.
        self._handed_at = 0.0
        self._graphs_compiled = 0
        self._did_more_than_a_step = False
        self._settling_steps: list[float] = []
        self._steady_steps: list[float] = []
        self._settled_at: float | None = None

    @property
    def usual_step_seconds(self) -> float:
        return statistics.fmean(self._steady_steps or self._settling_steps or [0.0])

    def note_more_than_a_step(self) -> None:
        """Pauses the workers, which would otherwise fill their queue in time that is off the clock."""
        timer = self._stepping_in
        if timer and not self._did_more_than_a_step:
            self._did_more_than_a_step = True
            self._workers.pause(timer.iterator)

    def keep_alive(self) -> None:
        """Is called from another thread. However long a step compiles, the loader has not hung."""
        self._workers.resume_if_overdue()
        timer = self._stepping_in
        if timer and timer.clock.read() - self._handed_at < _LONGEST_STEP_SECONDS:
            timer.repeat_the_heartbeat()

    def receive(self, batch: Any, timer: EpochTimer) -> None:
        self._handed_at = timer.clock.read()
        self._graphs_compiled = internals.graphs_compiled()
        self._did_more_than_a_step = False
        self._stepping_in = timer

    def step(self, timer: EpochTimer) -> bool:
        self._stepping_in = None
        self._workers.resume()
        seconds = timer.clock.read() - self._handed_at
        has_compiled = internals.graphs_compiled() != self._graphs_compiled
        if has_compiled:
            self.compile_seconds += seconds
        if has_compiled or self._did_more_than_a_step:
            timer.clock.rewind_to(self._handed_at + self.usual_step_seconds)
        elif timer.batches > self._request.settling:
            self._steady_steps.append(seconds)
        else:
            self._settling_steps.append(seconds)
        if timer.batches == self._request.settling:
            await_devices(self._devices)
            self._settled_at = timer.clock.read()
        return timer.batches < self._request.batches

    def finish(self, timer: EpochTimer) -> EpochEnd:
        await_devices(self._devices)
        seconds = timer.clock.read()
        marks = []
        if self._settled_at is not None and self._request.settling < timer.batches:
            marks.append((self._request.settling, self._settled_at))
        marks.append((timer.batches, seconds))
        ran_out = timer.batches < self._request.batches
        return EpochEnd(
            tuple(marks), seconds, complete=ran_out or timer.batches == self._request.epoch_batches
        )
