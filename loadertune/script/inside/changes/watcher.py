"""Watches one loader's dataset while the script steps, and rules out the workers that would miss a change.

There are three kinds of evidence. Snapshots of the dataset before and after each step show the changes that
really happened. The optimizers show whether it holds a model that is being trained, even while the learning
rate is still zero. The search of the source shows the changes that may come later, with their lines.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from loadertune.findings.script import DATASET_CHANGES
from loadertune.results import Ban, Finding
from loadertune.results.finding import Level
from loadertune.script.inside import source
from loadertune.script.inside.changes.training_code import writes_to
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.loops import Loop
from loadertune.script.inside.progress import is_optimizer
from loadertune.trial.changes import models
from loadertune.trial.changes.blocks import Place
from loadertune.trial.changes.used_state import UsedState
from loadertune.trial.changes.writes import Write
from loadertune.trial.inspecting.sample_state import attribute_names_in
from loadertune.trial.internals import Loader


@dataclass(frozen=True)
class _Change:
    """A change to the attribute or variable `name`, which the dataset's samples depend on."""

    name: str
    place: Place | None
    within_epochs: bool  # This is True only where the object is surely the dataset's.
    was_seen: bool = False  # True if it really happened, and False if it was only found in the source.
    is_certain: bool = True

    @property
    def weight(self) -> tuple[bool, bool, bool]:
        """A sort key that prefers the change that rules out the most, and then the best evidence."""
        return self.within_epochs, self.was_seen, self.is_certain


class ChangeWatcher:
    """Finds the changes that a script makes to one loader's dataset, which its workers would not see."""

    def __init__(
        self, seen_loader: SeenLoader, loader: Loader, loops: list[Loop], framework_runs_loop: bool
    ) -> None:
        self._seen_loader = seen_loader
        self.state = UsedState(loader.dataset, loader.collate_fn)
        self._has_workers = loader.num_workers > 0
        self._persists = loader.persistent_workers or (self._has_workers and seen_loader.keeps_its_iterator)
        self._writes = writes_to(self.state, loops, framework_runs_loop)
        self._snapshot: dict[str, object] = {}
        self._weights: dict[str, object] = {}
        self._iterations = seen_loader.iterations
        self._optimizer_step: Place | None = None
        # What the dataset itself changes as it loads is for the data checks to judge.
        self._changed_by_loading = set(self.state.state.written)
        # For each attribute that the script has changed, True if it did so within an epoch.
        self._changed: dict[str, bool] = {}

    def learning(self, optimizer_or_loss: Any) -> None:
        """Remember the user's line that first steps an optimizer, in case the dataset holds the model."""
        if self._optimizer_step is not None or not is_optimizer(optimizer_or_loss):
            return
        for frame in source.frames():
            if source.is_users_code(frame):
                self._optimizer_step = (frame.f_code.co_filename, frame.f_lineno)
                return

    def batch_made(self) -> None:
        """Note which of the dataset's attributes changed while the latest batch was being loaded.

        The dataset made those changes itself, so they are not blamed on the script later.
        """
        self._changed_by_loading |= self._changed_since_last_time()

    def batch_wanted(self, within_an_epoch: bool) -> None:
        """Note what the script has changed in the dataset since it got its last batch."""
        changed = self._changed_since_last_time()
        has_restarted = self._seen_loader.iterations != self._iterations
        self._iterations = self._seen_loader.iterations
        if has_restarted and self._seen_loader.keeps_its_iterator:
            return  # The script restarted its workers to pass the change on, as Ultralytics does.
        for name in changed:
            self._changed[name] = self._changed.get(name) or within_an_epoch

    def _changed_since_last_time(self) -> set[str]:
        """Take a new snapshot of the dataset, and return the attributes that differ from the last one."""
        snapshot_before = self._snapshot
        weights_before = self._weights
        with contextlib.suppress(RuntimeError):  # Another thread may be changing the dataset just now.
            self._snapshot = self.state.state.snapshot()
            self._weights = models.fingerprints(self.state)
        paths = _differing(snapshot_before, self._snapshot) + _differing(weights_before, self._weights)
        names = set()
        for path in paths:
            last_attribute = attribute_names_in(path)[-1]
            names.add(last_attribute or "dataset")
        return names

    def finding(self, folder: str, is_training: bool, spares_own_workers: bool = True) -> Finding | None:
        """Return a finding about the most serious change to the dataset, or None if there is no change.

        A change within an epoch bans all workers, and any other change bans persistent ones. With
        `spares_own_workers`, as in tuning, we assume that the user accepts the workers that they already
        have. `loadertune check` passes False, since those workers are what it checks.
        """
        changes = self._changes()
        if not changes:
            return None
        change = max(changes, key=lambda change: change.weight)
        what = self._described(change, folder)
        keeps_workers = self._has_workers and spares_own_workers
        if change.within_epochs and is_training and not keeps_workers:
            message = (
                f"{what}, within an epoch. Workers would go on with their own, older copies."
                " Keep it in shared memory, or accept the delay with --allow dataset-changes."
            )
            return DATASET_CHANGES.finding(message, bans=[Ban()])
        message = f"{what}. Persistent workers would keep the value that they started with."
        if self._persists and spares_own_workers and not any(change.was_seen for change in changes):
            # The source alone is too little evidence to overrule the user.
            message += " Yours persist already, so check that line."
            return DATASET_CHANGES.finding(message, level="note")
        message += " To let them persist, keep that value in a shared tensor."
        level: Level = "problem" if change.is_certain else "note"
        return DATASET_CHANGES.finding(message, bans=[Ban(persistent=True)], level=level)

    def _changes(self) -> list[_Change]:
        """Return all known changes: a model being trained, changes that we saw, and writes in the source."""
        changes = []
        trained = models.in_an_optimizer(self.state)
        if trained is not None:
            name = trained or "dataset"
            changes.append(_Change(name, self._optimizer_step, within_epochs=True, was_seen=True))

        writes = [_change_by(write) for write in self._writes]
        writes.sort(key=lambda change: change.weight, reverse=True)
        for name, within_an_epoch in sorted(self._changed.items()):
            if name in self._changed_by_loading:
                continue
            places = [write.place for write in writes if write.name == name]
            place = places[0] if places else None
            changes.append(_Change(name, place, within_an_epoch, was_seen=True))
        return changes + writes

    def _described(self, change: _Change, folder: str) -> str:
        """Return the start of the user's message, which says what is changed and, if that is known, where."""
        verb = "changes" if change.is_certain else "may change"
        if change.place:
            return f"{_shown(change.place, folder)} {verb} `{change.name}`, which samples depend on"
        reading = self.state.place_of_reading(change.name)
        message = f"The script {verb} `{change.name}`, which samples depend on"
        if reading:
            message += f" at {_shown(reading, folder)}"
        return message


def _change_by(write: Write) -> _Change:
    """Convert an assignment that was found in the user's source into a possible change to the dataset.

    It counts as a change in the middle of an epoch only if the assigned object is surely the dataset's.
    """
    within_epochs = write.within_epochs and write.is_certain
    is_certain = write.is_certain and not write.is_computed
    return _Change(write.name, (write.file, write.line), within_epochs, is_certain=is_certain)


def _differing(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return the keys that are in both snapshots, and whose values differ."""
    return [path for path, old in before.items() if after.get(path, old) != old]


def _shown(place: Place, folder: str) -> str:
    """Return a file and a line as text for the user, such as "train.py:12"."""
    file, line = place
    return f"{source.shortened(file, folder)}:{line}"
