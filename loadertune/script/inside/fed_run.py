"""Feeds a script's own training loop from loaders of ours, to compare settings on its real steps.

ReachFedLoader runs the script up to its loader. From then on, FeedSteps answers each of the script's fetches
with a batch from our own loader. The supervisor asks for one turn after another, and a turn is a few batches
with one of the competing settings.

All turns take place within the same pass. A plain loop therefore never sees its epoch end, and it neither
validates nor saves. A loop that counts its batches does end its epochs, and that time is left out of the
measurement.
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
_LONGEST_CRASH_REASON = 110  # This is in characters.
_LONGEST_STEP_SECONDS = 600.0  # A step that takes longer, even to compile, has hung.

BuildLoader = Callable[[Unwrapped], BuiltLoader]


def feed_steps(host: ScriptHost, build: BuildLoader) -> None:
    """Arrange for the script's own loop to get its batches from our loaders, to time settings on real steps.

    The script runs unchanged until it reads the loader being tuned. `build` is then called with that loader,
    and prepares it for being rebuilt with other settings.
    """
    runner = ScriptRunner(host)
    ReachFedLoader(runner, build).follow()


def _why_no_more_steps(stop: Stop) -> UserError:
    """Return a short error that says why the script was stopped.

    loadertune already has an answer from trials with simulated steps, so the user needs no traceback and no
    advice.
    """
    if stop.is_a_crash:
        return UserError(stop.reason[:_LONGEST_CRASH_REASON])
    return UserError(stop.reason)


class ReachFedLoader(ReachLoader):
    """The phase that runs the script up to the loader to be tuned, and then changes to FeedSteps."""

    def __init__(self, runner: ScriptRunner, build: BuildLoader) -> None:
        """`build` prepares the script's loader for being rebuilt with each of the settings to compare."""
        super().__init__(runner)
        self._build = build
        if runner.script.tuned:  # The loader to feed is not the training loader, whose index is 0.
            self.stop_at = (self.wanted.number, self.wanted.fed_from)

    def arrived(self, seen_loader: SeenLoader, iterator: Any) -> Any:
        """Begin to replace this loader's batches with those of our own loaders, and return the first.

        This is called when the script first asks the loader being tuned for a batch.
        """
        feeding = FeedSteps(self, lambda: self._build(self.unwrapped(seen_loader)))
        self.runner.events.enter(feeding, f"it has reached its loader {seen_loader}")
        self.runner.lift_the_deadline()
        descriptors.make_room_for_loaders(_MOST_LOADERS)
        if not self.wanted.learns:
            self.runner.events.progress.has_results = True
            self.runner.events.progress.devices.update(self.found.devices)
        sys.settrace(None)  # Tracing would slow the steps.
        return feeding.our_batch(seen_loader)

    def last_answer(self, stop: Stop) -> object:
        return _why_no_more_steps(stop)


class FeedSteps(Phase):
    """The phase that gives the script batches from our own loaders, to time settings on its real steps.

    The supervisor, which is loadertune's main process, names the settings for each few batches.
    """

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
        self._other_batches_since_step = 0
        self._epoch_ends = EpochEnds()
        self._runner.events.undo_at_uninstall(self._epoch_ends.install())
        self._runner.events.add(self._epoch_ends)

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Return a batch of ours for the loader being tuned, and the script's own batch for any other.

        A pass over another loader that gives many batches between two steps is a validation, and is cut
        short.
        """
        if self._is_fed(seen_loader):
            return self.our_batch(seen_loader)
        self._other_batches_since_step += 1
        most_batches = _MOST_BATCHES_BETWEEN * self._wanted.cycle
        if self._other_batches_since_step > most_batches and seen_loader.length:
            self._other_batches_since_step = 0
            self._note_more_than_a_step()
            raise PassCut
        return fetch()

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """Note that the current step includes the start of a pass, whose time must not count."""
        self._note_more_than_a_step()

    def tick(self) -> None:
        """Send a heartbeat, so that loadertune's main process does not take a long step for a hang."""
        if self._turn:
            self._turn.keep_alive()

    def learning(self, optimizer_or_loss: Any) -> None:
        """Note a backward pass or an optimizer step, which shows that the script is not validating.

        If our batches were replacing those of a validation loader, its pass is over, so stop the script.
        """
        self._other_batches_since_step = 0
        if not self._feeds_the_training_loader:
            self._runner.stop("its pass ended by itself")

    def last_answer(self, stop: Stop) -> object:
        """Return our loader's failure if it failed, and otherwise the reason why the script was stopped."""
        return self._loader_failure or _why_no_more_steps(stop)

    def our_batch(self, seen_loader: SeenLoader) -> Any:
        """Return a batch from our loader with the settings now being timed, in place of the script's own.

        The script is stopped instead if another step could finish its training, after which it would save.
        """
        self._epoch_ends.training = seen_loader
        if not seen_loader.fetches_in_pass:
            self._note_more_than_a_step()
            if self._steps > 1 and self._feeds_the_training_loader:
                self._allow_for_short_epochs()
        if not self._wanted.learns:
            self._other_batches_since_step = 0
        self._steps += 1
        if self._steps > self._most_steps:
            self._runner.stop("it would have finished training")
        with self._runner.events.loading():
            return next(self._batches)

    def _note_more_than_a_step(self) -> None:
        """Note that the script does extra work in this step, such as validating, which must not be timed."""
        if self._turn:
            self._turn.note_more_than_a_step()

    def _allow_for_short_epochs(self) -> None:
        """Lower the limit on steps that keeps the script from finishing, now that it has ended an epoch.

        Its epochs may be shorter than its loader's length says, so it may finish training sooner than
        expected.
        """
        self._epochs_ended += 1
        steps_an_epoch = self._steps // self._epochs_ended
        steps_in_all = steps_an_epoch * (self._wanted.passes or 1)
        self._most_steps = min(self._most_steps, steps_in_all - 1)

    def _serve_turns(self, build: Callable[[], BuiltLoader]) -> Iterator[Any]:
        """Yield batches for the script, loaded with whichever settings loadertune's main process requests.

        Each request is a turn: a few batches with one of the competing settings, whose timings are then sent
        back. Between two turns, the script is blocked while we wait for the next request.
        """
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
        """Build a loader with the requested settings, yield its batches, and return the timed Trial.

        The script takes a real training step on each batch, so the Trial measures loading and training
        together.
        """
        channel = self._runner.channel
        devices = self._runner.events.progress.devices
        indices = built.indices.starting_at(request.offset, built.workload.drifts)
        paste = pasting(request.snippet, channel.folder)
        factory = LoaderFactory(built.loader, paste, built.rebuild)
        await_devices(devices)
        Peers().any(True)  # All ranks start together.
        clock = Stopwatch()
        loader = factory.real(lambda: itertools.islice(indices, request.epoch_batches))
        setup_seconds = clock.read()

        self._turn = ScriptSteps(request, devices)
        timer = EpochTimer(loader, self._turn, channel.heartbeat)
        epoch = yield from timer.hand_out_batches()

        exit_counter = internals.SlowExitCounter(known=True)  # With this, no slow exit is waited out.
        exit_counter.watch(timer.iterator)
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
    """Times the script's real steps on a few batches from one of our loaders.

    A step in which the script also validated, ended an epoch or compiled is counted with the usual step's
    time.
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
        """The mean time of the steps after the first few, which only warm the loader up.

        Until there is such a step, it is the mean of the warm-up steps.
        """
        steps = self._steady_steps or self._settling_steps
        if not steps:
            return 0.0
        return statistics.fmean(steps)

    def note_more_than_a_step(self) -> None:
        """Note that the current step includes other work, such as a validation, whose time will not count.

        The workers are paused, since they would otherwise fill their queue during that uncounted time.
        """
        timer = self._stepping_in
        if timer and not self._did_more_than_a_step:
            self._did_more_than_a_step = True
            self._workers.pause(timer.iterator)

    def keep_alive(self) -> None:
        """Send a heartbeat during a long step, so that loadertune does not take compiling for a hang.

        This is called from another thread. It also resumes workers that have been paused for too long.
        """
        self._workers.resume_if_overdue()
        timer = self._stepping_in
        if timer and timer.clock.read() - self._handed_at < _LONGEST_STEP_SECONDS:
            timer.repeat_the_heartbeat()

    def receive(self, batch: Any, timer: EpochTimer) -> None:
        """Note the start of a step, just before the script gets its batch."""
        self._handed_at = timer.clock.read()
        self._graphs_compiled = internals.graphs_compiled()
        self._did_more_than_a_step = False
        self._stepping_in = timer

    def step(self, timer: EpochTimer) -> bool:
        """Record the step that the script has just finished. Return True if more batches are to be timed.

        If the step compiled or did other work, the clock is set back as if it had taken the usual time.
        """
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
        """Return the elapsed time at the end of the warm-up batches, and at the last batch.

        The GPU's queued work is waited for first. The two marks let the caller tell the loader's start from
        its steady pace.
        """
        await_devices(self._devices)
        seconds = timer.clock.read()
        marks = []
        if self._settled_at is not None and self._request.settling < timer.batches:
            marks.append((self._request.settling, self._settled_at))
        marks.append((timer.batches, seconds))
        ran_out = timer.batches < self._request.batches
        is_complete = ran_out or timer.batches == self._request.epoch_batches
        return EpochEnd(tuple(marks), seconds, complete=is_complete)
