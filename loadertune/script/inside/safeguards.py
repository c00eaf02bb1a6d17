"""Listeners that stop a script in any run, before it does harm or goes where we cannot follow."""

from collections.abc import Callable
from typing import Any, NoReturn

from loadertune.findings.script import NO_MAIN_GUARD
from loadertune.results import PICKLING
from loadertune.script.files.commands import Command
from loadertune.script.files.uploads import uploader_in
from loadertune.script.inside import source
from loadertune.script.inside.events import ScriptEvents
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.trial import internals

Refuse = Callable[[str], NoReturn]
ABOUT_TO_FINISH = "was about to finish training."
_MOST_STEPS_WITHOUT_A_LOADER = 16  # A warm-up on made-up batches takes fewer.


class UploadGuard(Listener):
    """Keeps the script off the network once it has a changed model or partial results to send."""

    def __init__(self, events: ScriptEvents, refuse: Refuse) -> None:
        self._events = events
        self._refuse = refuse

    def connecting(self) -> None:
        self._stop_if_trained("use the network, where it might publish its model or its results")

    def command_starting(self, command: Command) -> None:
        """Stop a script that has results before it starts a program which could upload them."""
        uploader = uploader_in(command)
        if uploader:
            self._stop_if_trained(f"use the network through `{uploader}`, which might publish its model")

    def _stop_if_trained(self, action: str) -> None:
        """Stop the script before `action`, if it has a changed model or results that it might send.

        A dataset may still use the network, since that happens inside a loader or a worker.
        """
        if self._events.progress.has_results and self._events.is_script_acting:
            self._refuse(f"was about to {action}.")


class FinishGuard(Listener):
    """Stops a script that has left its training loop, since what follows saves and publishes the model."""

    def __init__(self, events: ScriptEvents, refuse: Refuse) -> None:
        self._events = events
        self._refuse = refuse

    def writing(self, path: str, anew: bool) -> None:
        self._stop_unless_training_goes_on()

    def command_starting(self, command: Command) -> None:
        self._stop_unless_training_goes_on()

    def tick(self) -> None:
        """Stop the script if it has left its training loop."""
        loop = self._events.progress.training_loop
        if loop and loop.has_ended():
            self._refuse(ABOUT_TO_FINISH)

    def _stop_unless_training_goes_on(self) -> None:
        """Stop the script if its last epoch or its loop is over, before it saves or starts anything."""
        progress = self._events.progress
        if progress.training_loop is None or not self._events.is_script_acting:
            return
        if progress.is_past_the_last_epoch or progress.training_loop.has_ended():
            self._refuse(ABOUT_TO_FINISH)


class MainGuardCheck(Listener):
    """Stops a script whose spawned workers would each train, for want of `if __name__ == "__main__":`."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """Stop the script if this pass spawns workers from a line outside `if __name__ == "__main__":`."""
        workers_import_the_script = internals.settings_of(loader).multiprocessing_context in PICKLING
        if workers_import_the_script and source.runs_again_in_workers():
            self._refuse(
                f"was stopped: the workers of its loader at {seen_loader.site.place} would each run the whole"
                f" script again ({NO_MAIN_GUARD.code}). Put the training under"
                ' `if __name__ == "__main__":`.'
            )


class DataLoaderCheck(Listener):
    """Stops a script that trains without a DataLoader."""

    def __init__(self, events: ScriptEvents, refuse: Refuse, may_take_steps: bool) -> None:
        self._progress = events.progress
        self._refuse = refuse
        self._steps_left = _MOST_STEPS_WITHOUT_A_LOADER if may_take_steps else 0

    def learning(self, optimizer_or_loss: Any) -> None:
        """Count an update made before any DataLoader gave a batch, and stop the script after too many."""
        if self._progress.live_loader:
            return
        self._steps_left -= 1
        if self._steps_left < 0:
            self._refuse(
                "is unsupported: it trains on batches that do not come from torch's DataLoader, which is"
                " what loadertune tunes."
            )
