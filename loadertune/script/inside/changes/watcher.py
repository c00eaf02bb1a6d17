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
    name: str
    place: Place | None
    within_epochs: bool  # This is True only where the object is surely the dataset's.
    was_seen: bool = False
    is_certain: bool = True

    @property
    def weight(self) -> tuple[bool, bool, bool]:
        """The change that rules out the most is reported, and among those the one with the best evidence."""
        return self.within_epochs, self.was_seen, self.is_certain


class ChangeWatcher:
    def __init__(
        self, used: SeenLoader, loader: Loader, loops: list[Loop], framework_runs_loop: bool
    ) -> None:
        self._used = used
        self.state = UsedState(loader.dataset, loader.collate_fn)
        self._has_workers = loader.num_workers > 0
        self._persists = loader.persistent_workers or (self._has_workers and used.keeps_its_iterator)
        self._writes = writes_to(self.state, loops, framework_runs_loop)
        self._snapshot: dict[str, object] = {}
        self._weights: dict[str, object] = {}
        self._iterations = used.iterations
        self._optimizer_step: Place | None = None
        # What the dataset itself changes as it loads is for the data checks to judge.
        self._changed_by_loading = set(self.state.state.written)
        # For each attribute that the script has changed, True if it did so within an epoch.
        self._changed: dict[str, bool] = {}

    def learning(self, learner: Any) -> None:
        if self._optimizer_step is None and is_optimizer(learner):
            frame = next(filter(source.is_theirs, source.frames()), None)
            self._optimizer_step = (frame.f_code.co_filename, frame.f_lineno) if frame else None

    def batch_made(self) -> None:
        self._changed_by_loading |= self._changed_since_last_time()

    def batch_wanted(self, within_an_epoch: bool) -> None:
        changed = self._changed_since_last_time()
        has_restarted = self._used.iterations != self._iterations
        self._iterations = self._used.iterations
        if has_restarted and self._used.keeps_its_iterator:
            return  # The script restarted its workers to pass the change on, as Ultralytics does.
        for name in changed:
            self._changed[name] = self._changed.get(name) or within_an_epoch

    def _changed_since_last_time(self) -> set[str]:
        snapshot_before = self._snapshot
        weights_before = self._weights
        with contextlib.suppress(RuntimeError):  # Another thread may be changing the dataset just now.
            self._snapshot = self.state.state.snapshot()
            self._weights = models.fingerprints(self.state)
        paths = _differing(snapshot_before, self._snapshot) + _differing(weights_before, self._weights)
        return {attribute_names_in(path)[-1] or "dataset" for path in paths}

    def finding(self, folder: str, is_training: bool, spares_own_workers: bool = True) -> Finding | None:
        """Names the change that rules out the most, if there is any.

        A tuning takes it that the user lives with the workers that they have. A check asks about just those.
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
        changes = []
        trained = models.in_an_optimizer(self.state)
        if trained is not None:
            changes.append(
                _Change(trained or "dataset", self._optimizer_step, within_epochs=True, was_seen=True)
            )
        writes = sorted(map(_change_by, self._writes), key=lambda change: change.weight, reverse=True)
        for name, within_an_epoch in sorted(self._changed.items()):
            if name not in self._changed_by_loading:
                place = next((write.place for write in writes if write.name == name), None)
                changes.append(_Change(name, place, within_an_epoch, was_seen=True))
        return changes + writes

    def _described(self, change: _Change, folder: str) -> str:
        verb = "changes" if change.is_certain else "may change"
        if change.place:
            return f"{_shown(change.place, folder)} {verb} `{change.name}`, which samples depend on"
        reading = self.state.place_of_reading(change.name)
        where = f" at {_shown(reading, folder)}" if reading else ""
        return f"The script {verb} `{change.name}`, which samples depend on{where}"


def _change_by(write: Write) -> _Change:
    within_epochs = write.within_epochs and write.is_certain
    is_certain = write.is_certain and not write.is_computed
    return _Change(write.name, (write.file, write.line), within_epochs, is_certain=is_certain)


def _differing(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path, old in before.items() if after.get(path, old) != old]


def _shown(place: Place, folder: str) -> str:
    file, line = place
    return f"{source.shortened(file, folder)}:{line}"
