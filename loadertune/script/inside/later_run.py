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
    runner = ScriptRunner(host)
    TakeLoader(runner, serve).follow()


class ReachLoader(Phase):
    """Runs the script up to the pass that `stop_at` names, and then calls `arrived`.

    Steps run only on the way to a loader that the script builds or reads later, and no more than it takes.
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

    def arrived(self, used: SeenLoader, iterator: Any) -> Any:
        """Is called as the script wants the first batch of that pass, and returns the batch to give it."""
        raise NotImplementedError

    def follow(self) -> None:
        channel = self.runner.channel
        channel.run_folder /= (
            f"loader-{self.runner.script.tuned}"  # The data checks keep their indices there.
        )
        channel.run_folder.mkdir(exist_ok=True)
        self.runner.install()
        self.runner.events.undo_with_the_rest(internals.start_no_workers(self._is_about_to_arrive))
        self.runner.follow(self)

    def has_arrived(self, used: SeenLoader) -> bool:
        number, iteration = self.stop_at
        return used.number == number and used.iterations >= iteration

    def _is_about_to_arrive(self, loader: internals.Loader) -> bool:
        """Returns True if the pass that this loader is about to begin is the one that we wait for."""
        events = self.runner.events
        if not events.is_script_acting:
            return False
        used = events.loaders.note(loader, loader.dataset)
        number, iteration = self.stop_at
        return used.number == number and not used.is_heard_outside and used.iterations + 1 >= iteration

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if self.has_arrived(used):
            return self.arrived(used, iterator)
        progress = self.runner.events.progress
        if self._cuts.get((used.number, used.iterations)) == used.fetches_in_pass:
            progress.has_results = True
            raise PassCut
        if not self.wanted.learns and used.fetches_in_pass > 0:
            progress.has_results = progress.has_results or self._is_a_job(used)
        if self._has_trained_in_this_pass(used) and used.fetches >= self.wanted.after_batches:
            if self._epochs_ended >= self.found.epochs_ended:
                self.runner.refuse(f"did not reach its loader {self.wanted.number} again.")
            self._epochs_ended += 1
            self.runner.cut_the_epoch_short(is_last=self._epochs_ended >= (self.found.training.passes or 1))
        return fetch()

    def _is_a_job(self, used: SeenLoader) -> bool:
        return any(found.number == used.number for found in self.found.tuned)

    def _has_trained_in_this_pass(self, used: SeenLoader) -> bool:
        number, iteration = self.found.training.stop_at
        is_a_training_pass = used.number == number and used.iterations >= iteration
        has_learned = self.runner.events.progress.has_learned
        return is_a_training_pass and used.fetches_in_pass > 0 and has_learned

    def unwrapped(self, used: SeenLoader) -> Unwrapped:
        loader = used.loader()
        if loader is None:
            self.runner.refuse(f"dropped its loader {used} before it trained. Choose another with --loader.")
        site = sites.as_it_is_checked(used.site, loader, self.runner.events.loaders.reader)
        return Unwrapped(loader, self.wanted.findings, site, used.framework)


class TakeLoader(ReachLoader):
    """Stops the script at the wanted loader, and answers the supervisor's requests with that loader."""

    def __init__(self, runner: ScriptRunner, serve: Callable[[Unwrapped], None]) -> None:
        super().__init__(runner)
        self._serve = serve

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        # Waiting for the first batch would let a subclass's own iterator start its workers.
        if used.number == self.wanted.number and self.has_arrived(used) and not is_being_built(loader):
            self._take(used)

    def arrived(self, used: SeenLoader, iterator: Any) -> NoReturn:
        internals.shut_down(iterator)
        self.runner.frameworks_validation_loaders(loops.current_stack())  # The wanted one may be among them.
        loaders = self.runner.events.loaders.all
        if self.wanted.number > len(loaders):
            self.runner.refuse(f"did not build its loader {self.wanted.number} again.")
        self._take(loaders[self.wanted.number - 1])

    def learning(self, learner: Any) -> None:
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
        if stop.is_a_crash:
            cause = "Its set-up ran well the first time, so the cause may be that loadertune repeats it."
            return replace(stop.error, message=f"{stop.error.message}\n{cause}")
        return stop.error

    def _take(self, used: SeenLoader) -> NoReturn:
        unwrapped = self.unwrapped(used)
        with self.runner.taking_over(f"the trials now take its loader {used}"):
            self._serve(unwrapped)
        raise AssertionError("The process has exited.")
