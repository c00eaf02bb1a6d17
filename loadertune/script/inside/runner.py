"""Follows a script's loaders and steps, from the moment at which it has imported torch.

Every kind of run uses this runner, with its own first phase: first_run.py, later_run.py and fed_run.py.
The script itself is run, guarded and stopped by host.py.
"""

import contextlib
import logging
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import NoReturn

from loadertune import frameworks
from loadertune.script.files import file_guard
from loadertune.script.inside import loops, safeguards
from loadertune.script.inside.events import PassCut, Phase, ScriptEvents
from loadertune.script.inside.host import Follower, ScriptHost
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loader_failures import LoaderFailures
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.run_length import framework_loop_in
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals, peers
from loadertune.trial.building import own_iterator
from loadertune.units import listed

logger = logging.getLogger(__name__)


class ScriptRunner(Follower):
    """Connects the ScriptHost to the phases and listeners that follow the script's loaders and steps."""

    def __init__(self, host: ScriptHost) -> None:
        super().__init__(host)
        self.script = host.script
        self.channel = host.channel
        self.guard = host.guard
        self.events = ScriptEvents(host.folder)
        self._made_for_validation: list[internals.Loader] = []  # Nothing else keeps these alive.
        self._failures = LoaderFailures()

    def install(self) -> None:
        """Make the patches, and add the listeners that every kind of run needs."""
        events = self.events
        events.undo_at_uninstall(self.host.launch_guard.uninstall)
        own_iterator.record_constructor_calls()
        events.install()
        self.host.explainers.append(self._blame_a_loader)
        events.add(
            self._failures,
            safeguards.UploadGuard(events, self.refuse),
            safeguards.FinishGuard(events, self.refuse),
            safeguards.MainGuardCheck(self.refuse),
            safeguards.DataLoaderCheck(events, self.refuse, may_take_steps=self.script.measures_step),
            *self.host.listeners,
        )

    def follow(self, first_phase: Phase) -> None:
        """Start to pass the script's events to `first_phase`, which decides what batches it gets.

        From now on, this runner also handles the periodic checks, and the result when the script is stopped.
        """
        self.events.enter(first_phase, f"{self.script.name} has imported torch")
        self.host.follower = self

    def stop(self, reason: str) -> NoReturn:
        """Stop the script for good, since we have seen enough of it. `reason` follows the word "because"."""
        self.host.end(Stop.planned(reason))

    def refuse(self, what: str, see_output: bool = False) -> NoReturn:
        """Stop the script because of what it did. `what` follows the script's name in a message."""
        self.host.refuse(what, see_output)

    @contextlib.contextmanager
    def taking_over(self, reason: str) -> Iterator[None]:
        """Stop the script, undo our patches of torch, and run the block instead. The process then exits."""
        with self.host.leaving_the_script(reason):
            sys.settrace(None)
            self.events.uninstall()
            # The file guard stays, since a dataset may write too.
            self.events.listeners = (self.guard,)
            self.guard.stop = file_guard.deny
            yield

    def cut_the_epoch_short(self, is_last: bool) -> NoReturn:
        """Make the loader seem exhausted, so that the script goes on to what follows an epoch.

        This raises a StopIteration in place of the batch that the script wants. `is_last` says that this was
        its last epoch, after which it must be stopped before it saves anything.
        """
        progress = self.events.progress
        progress.is_past_the_last_epoch = is_last
        if progress.training_loop:
            # Short epochs may set off early stopping. Tracing sees that at once, but would slow timed steps.
            progress.training_loop.trace(lambda: self.refuse(safeguards.ABOUT_TO_FINISH))
        logger.debug("Cut an epoch short, so that the script goes on to what follows it.")
        raise PassCut

    def lift_the_deadline(self) -> None:
        self.host.lift_the_deadline()

    def frameworks_validation_loaders(self, stack: loops.Stack) -> list[SeenLoader]:
        """Return the validation loaders of the framework that runs the loop, or none if no framework does.

        The framework is asked to build them now, since by itself it may do so only much later.
        """
        running = framework_loop_in(stack)
        if not running:
            return []
        framework, loop = running
        found = []
        for made in framework.validation_loaders(loop):
            owner = frameworks.owner_of(made) or frameworks.PLAIN
            if owner.loads_on_one_rank(made):
                continue
            loader = owner.unwrap(made, "").data
            if internals.is_loader(loader):
                self._made_for_validation.append(loader)
                seen_loader = self.events.loaders.note(loader, loader.dataset)
                seen_loader.loader = weakref.ref(loader)
                found.append(seen_loader)
        return found

    def loader_advice(self) -> str:
        """Return sentences, after a space, that list the script's loaders and say how to choose one."""
        loaders = self.events.loaders.all
        if not loaders:
            return super().loader_advice()
        names = listed([str(seen_loader) for seen_loader in loaders], most=8)
        return f" Its loaders are {names}. Choose one with --loader N."

    def awaited_event(self) -> str:
        """Return what we are waiting for, worded to end the sentence "The script ended before ..."."""
        if self.script.loader:
            return f"it used --loader {self.script.loader}"
        if self.events.loaders.all:
            return "it trained with a DataLoader"
        return super().awaited_event()

    @property
    def listeners(self) -> Sequence[Listener]:
        return self.events.listeners

    def report_write(self, path: str, anew: bool) -> None:
        self.events.report_write(path, anew)

    def tick(self) -> None:
        """Give the listeners their periodic call. Stop the script if another rank ended or a loader hangs."""
        self.events.report_tick()
        if peers.has_another_ended():
            self.refuse("was stopped, because another rank was.")
        silent = self._failures.loader_silent_for(self.script.patience_seconds)
        if silent:
            what = f"was stopped, because its loader at {silent.place} hung: {silent.failure.message}."
            stop = Stop.refusal(self.script.name, what)
            self.host.end(stop.blaming(silent))

    def _blame_a_loader(self, stop: Stop, error: BaseException) -> Stop:
        """Return the stop, with the loader that raised the script's error added if a loader did."""
        if not isinstance(error, Exception):
            return stop
        failed_loader = self._failures.loader_that_raised(error)
        return stop.blaming(failed_loader)

    def leaving(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which our own use of loaders and tensors is not reported as the script's."""
        return self.events.loading()

    def last_answer(self, stop: Stop) -> object:
        """Return the stopped script's result or error, and tell the other ranks that this one ends."""
        answer = self.events.phase.last_answer(stop)
        peers.announce_exit()
        return answer
