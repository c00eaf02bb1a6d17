"""A script's later runs go as far as one of its loaders, and hand that to the trials."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.channel import Channel
from loadertune.frameworks.base import Unwrapped
from loadertune.model.target import Script
from loadertune.script import loops
from loadertune.script.hooks import Fetch, PassCut, is_being_built
from loadertune.script.intercept import Interception
from loadertune.script.loaders import SeenLoader


class LaterRun(Interception):
    """Steps run only on the way to a loader that the script builds after an epoch."""

    def __init__(self, script: Script, channel: Channel) -> None:
        super().__init__(script, channel)
        assert script.found
        by_rank = script.found.by_rank
        self.found = by_rank[int(os.environ["RANK"])] if by_rank else script.found
        self.wanted = self.found.tuned[script.tuned]
        self.stop_at = self.wanted.stop_at
        self._epochs_ended = 0
        channel.run_folder /= f"loader-{script.tuned}"  # the data checks keep their indices there
        channel.run_folder.mkdir(exist_ok=True)

    def arrived(self, used: SeenLoader, iterator: Any) -> Any:
        """At the first batch of `stop_at`, and at each one after it."""
        raise NotImplementedError

    def hook(self) -> None:
        super().hook()
        self._undo.callback(internals.start_no_workers(self._is_next_pass_the_stop))

    def _is_next_pass_the_stop(self, loader: internals.Loader) -> bool:
        if not self._is_heard():
            return False
        used = self.loaders.note(loader, loader.dataset)
        is_the_one = used.number == self.stop_at[0] and not used.is_heard_outside
        return is_the_one and used.iterations + 1 >= self.stop_at[1]

    def has_arrived(self, used: SeenLoader) -> bool:
        return used.number == self.stop_at[0] and used.iterations >= self.stop_at[1]

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if self.has_arrived(used):
            return self.arrived(used, iterator)
        number, iteration = self.found.training.stop_at
        if self.devices and used.number == number and used.iterations >= iteration and used.fetches_in_pass:
            if self._epochs_ended >= self.found.epochs_ended:
                self.refuse(f"did not reach its loader {self.wanted.number} again.")
            self._epochs_ended += 1
            self.is_past_the_last_epoch = self._epochs_ended >= (self.found.training.passes or 1)
            self.stop_as_the_loop_ends()
            raise PassCut
        return fetch()

    def unwrapped(self, used: SeenLoader) -> Unwrapped:
        if (loader := used.loader()) is None:
            self.refuse(f"dropped its loader {used} before it trained. Choose another with --loader.")
        return Unwrapped(loader, self.wanted.findings, used.site, used.framework)


class RunForTrials(LaterRun):
    def __init__(self, script: Script, channel: Channel, serve: Callable[[Unwrapped], None]) -> None:
        super().__init__(script, channel)
        self._serve = serve

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        is_wanted = used.number == self.wanted.number
        if is_wanted and self.has_arrived(used) and not is_being_built(loader):
            self._take(used)  # before a subclass's own iterator starts any worker

    def arrived(self, used: SeenLoader, iterator: Any) -> NoReturn:
        internals.shut_down(iterator)
        self.frameworks_validation_loaders(loops.current_stack())
        if self.wanted.number > len(self.loaders.all):
            self.refuse(f"did not build its loader {self.wanted.number} again.")
        self._take(self.loaders.all[self.wanted.number - 1])

    def learning(self, learner: Any) -> None:
        super().learning(learner)
        if (
            self.live and self.stop_at == self.found.training.stop_at
        ):  # it took another path than the first run
            if self.script.loader or self.script.tuned:
                self.refuse(f"was stopped: it would train before it reached its loader {self.wanted.number}.")
            self._take(self.live)

    def failed(self, what: str) -> NoReturn:
        super().failed(f"{what}\nIts set-up ran well the first time.")

    def _take(self, used: SeenLoader) -> NoReturn:
        found = self.unwrapped(used)
        with self.leaving():
            sys.settrace(None)
            self.unhook()
            self._serve(found)
        raise AssertionError
