"""A script's later runs go only as far as a loader that the first run found.

ReachLoader lets the script run until it is about to read that loader. TakeLoader, below, then stops the
script and hands the loader to the trials. fed_run.py lets the script go on instead.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from loadertune.frameworks.base import Unwrapped
from loadertune.script.inside import loops, sites
from loadertune.script.inside.events import Fetch, PassCut, Phase, is_being_built
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals


def take_loader(host: ScriptHost, serve: Callable[[Unwrapped], None]) -> None:
    """Arrange to stop the script when it reaches the loader to be tuned, and to call `serve` with it.

    `serve` then runs trials on that loader, in place of the rest of the script.
    """
    runner = ScriptRunner(host)
    TakeLoader(runner, serve).follow()


class ReachLoader(Phase):
    """The phase that runs the script until it begins to read the loader to tune, and then calls `arrived`.

    `stop_at` has the number of the loader at which to stop, and which iteration over it. The script takes
    training steps only if it builds or reads that loader later, and then as few as possible.
    """

    def __init__(self, runner: ScriptRunner) -> None:
        script = runner.script
        assert script.found
        self.runner = runner
        self.found = script.found
        if script.found.by_rank:
            self.found = script.found.by_rank[int(os.environ["RANK"])]
        self.wanted = self.found.tuned[script.tuned]
        self.stop_at = self.wanted.stop_at
        self._epochs_ended = 0
        self._cuts = dict(self.found.cuts)

    def arrived(self, seen_loader: SeenLoader, iterator: Any) -> Any:
        """Act on the script's first request for a batch at the point where this run was to stop.

        A subclass either returns the batch to give the script, or takes the process over and never returns.
        """
        raise NotImplementedError

    def follow(self) -> None:
        """Patch torch, so that we see the script reach the loader at which this run is to stop.

        That loader starts none of its own workers there, since we never use its batches.
        """
        channel = self.runner.channel
        # The data checks keep their indices in this folder, so each loader needs one of its own.
        channel.run_folder /= f"loader-{self.runner.script.tuned}"
        channel.run_folder.mkdir(exist_ok=True)
        self.runner.install()
        self.runner.events.undo_at_uninstall(internals.start_no_workers(self._is_about_to_arrive))
        self.runner.follow(self)

    def has_arrived(self, seen_loader: SeenLoader) -> bool:
        """Return True if the script has reached the point at which this run is to stop.

        `stop_at` gives that point as a loader's number, and a count of the iterations begun over it.
        """
        number, iteration = self.stop_at
        return seen_loader.number == number and seen_loader.iterations >= iteration

    def _is_about_to_arrive(self, loader: internals.Loader) -> bool:
        """Return True if the `iter(loader)` that is now beginning is the one at which this run is to stop.

        Its batches will never be used, so it need not start workers.
        """
        events = self.runner.events
        if not events.is_script_acting:
            return False
        seen_loader = events.loaders.note(loader, loader.dataset)
        number, iteration = self.stop_at
        if seen_loader.number != number or seen_loader.is_tracked_by_subclass:
            return False
        return seen_loader.iterations + 1 >= iteration

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Return the script's next batch, or call `arrived` if it has reached the point where it is to stop.

        Until then, its loops are ended early as they were in its first run, so that it gets there quickly and
        by the same path.
        """
        if self.has_arrived(seen_loader):
            return self.arrived(seen_loader, iterator)
        progress = self.runner.events.progress
        cut_after = self._cuts.get((seen_loader.number, seen_loader.iterations))
        if cut_after == seen_loader.fetches_in_pass:
            progress.has_results = True
            raise PassCut
        if not self.wanted.learns and seen_loader.fetches_in_pass > 0:
            progress.has_results = progress.has_results or self._is_to_be_tuned(seen_loader)
        if self._has_trained_in_this_pass(seen_loader) and seen_loader.fetches >= self.wanted.after_batches:
            if self._epochs_ended >= self.found.epochs_ended:
                self.runner.refuse(f"did not reach its loader {self.wanted.number} again.")
            self._epochs_ended += 1
            epochs = self.found.training.passes or 1
            self.runner.cut_the_epoch_short(is_last=self._epochs_ended >= epochs)
        return fetch()

    def _is_to_be_tuned(self, seen_loader: SeenLoader) -> bool:
        """Return True if the first run listed this loader among those to tune."""
        return any(found.number == seen_loader.number for found in self.found.tuned)

    def _has_trained_in_this_pass(self, seen_loader: SeenLoader) -> bool:
        """Return True if this is the training loader, its epoch has given a batch, and training has begun.

        The epoch may then be ended early, to reach a loader that the script reads only afterwards.
        """
        number, iteration = self.found.training.stop_at
        is_a_training_pass = seen_loader.number == number and seen_loader.iterations >= iteration
        has_learned = self.runner.events.progress.has_learned
        return is_a_training_pass and seen_loader.fetches_in_pass > 0 and has_learned

    def unwrapped(self, seen_loader: SeenLoader) -> Unwrapped:
        """Return the script's real DataLoader, bundled with what trials need to know about it.

        That is the problems which the script's first run found, and the call in the source that built it.
        """
        loader = seen_loader.loader()
        if loader is None:
            self.runner.refuse(
                f"dropped its loader {seen_loader} before it trained. Choose another with --loader."
            )
        site = sites.as_it_is_checked(seen_loader.site, loader, self.runner.events.loaders.reader)
        return Unwrapped(loader, self.wanted.findings, site, seen_loader.framework)


class TakeLoader(ReachLoader):
    """The phase that stops the script at the loader to be tuned, and runs trials on that loader instead."""

    def __init__(self, runner: ScriptRunner, serve: Callable[[Unwrapped], None]) -> None:
        super().__init__(runner)
        self._serve = serve

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """Stop the script and begin the trials, if this is the `iter(loader)` that we have waited for."""
        # Waiting for the first batch would let a subclass's own iterator start its workers.
        if (
            seen_loader.number == self.wanted.number
            and self.has_arrived(seen_loader)
            and not is_being_built(loader)
        ):
            self._take(seen_loader)

    def arrived(self, seen_loader: SeenLoader, iterator: Any) -> NoReturn:
        """Shut down this iterator's workers, stop the script, and run trials on the loader to be tuned.

        That may be another loader than the one being read, such as a validation loader that is already built.
        """
        internals.shut_down(iterator)
        self.runner.frameworks_validation_loaders(loops.current_stack())  # The wanted one may be among them.
        loaders = self.runner.events.loaders.all
        if self.wanted.number > len(loaders):
            self.runner.refuse(f"did not build its loader {self.wanted.number} again.")
        self._take(loaders[self.wanted.number - 1])

    def learning(self, optimizer_or_loss: Any) -> None:
        """Handle a script that begins to train before the point at which its first run said to stop it.

        Trials then run on the loader that it is training on. If they were meant for a particular loader,
        named by `--loader` or other than the training loader, the script is stopped with an error.
        """
        live = self.runner.events.progress.live_loader
        if live is None or self.stop_at != self.found.training.stop_at:
            return
        # We should have arrived before any step, so the script took another path than in its first run.
        if self.runner.script.loader or self.runner.script.tuned:
            self.runner.refuse(
                f"was stopped: it would train before it reached its loader {self.wanted.number}."
            )
        self._take(live)

    def last_answer(self, stop: Stop) -> object:
        """Return the stop's error. For a crash, add that running the set-up again may be the cause."""
        if stop.is_a_crash:
            cause = "Its set-up ran well the first time, so the cause may be that loadertune repeats it."
            return replace(stop.error, message=f"{stop.error.message}\n{cause}")
        return stop.error

    def _take(self, seen_loader: SeenLoader) -> NoReturn:
        """Stop the script, and run trials on this loader until loadertune's main process ends this one."""
        unwrapped = self.unwrapped(seen_loader)
        with self.runner.taking_over(f"the trials now take its loader {seen_loader}"):
            self._serve(unwrapped)
        raise AssertionError("The process has exited.")
