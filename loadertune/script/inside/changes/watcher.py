"""Watches one loader's dataset while the script steps, and rules out the workers that would miss a change.

There are two kinds of evidence. Snapshots of the dataset before and after each step show the changes that
really happened. The search of the source in writes.py shows those that may come later, with their lines.
"""

import contextlib

from loadertune.findings.script import DATASET_CHANGES
from loadertune.results import Ban, Finding
from loadertune.results.finding import Level
from loadertune.script.inside import source
from loadertune.script.inside.changes.writes import Write, writes_to
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.loops import Loop
from loadertune.trial.inspecting.sample_state import SampleState, attribute_names_in
from loadertune.trial.internals import Loader


class ChangeWatcher:
    def __init__(
        self, used: SeenLoader, loader: Loader, loops: list[Loop], framework_runs_loop: bool
    ) -> None:
        self._used = used
        self._state = SampleState(loader.dataset, loader.collate_fn)
        self._has_workers = loader.num_workers > 0
        self._persists = loader.persistent_workers or (self._has_workers and used.keeps_its_iterator)
        self._writes = writes_to(self._state, loops, framework_runs_loop)
        self._snapshot: dict[str, object] = {}
        self._iterations = used.iterations
        # What the dataset itself changes as it loads is for the data checks to judge.
        self._changed_by_loading = set(self._state.written)
        # For each attribute that the script has changed, True if it did so within an epoch.
        self._changed: dict[str, bool] = {}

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
        before = self._snapshot
        with contextlib.suppress(RuntimeError):  # Another thread may be changing the dataset just now.
            self._snapshot = self._state.snapshot()
        names = set()
        for path, old in before.items():
            if self._snapshot.get(path, old) != old:
                names.add(attribute_names_in(path)[-1] or "dataset")
        return names

    def finding(self, folder: str, is_training: bool) -> Finding | None:
        """Names the change that rules out the most, if there is any."""
        seen = {}
        for name, within_an_epoch in sorted(self._changed.items()):
            if name not in self._changed_by_loading:
                seen[name] = within_an_epoch
        writes = sorted(self._writes, key=_strictness, reverse=True)
        is_seen_each_step = any(seen.values())
        is_written_each_step = any(write.is_certain and write.within_epochs for write in writes)

        # A change that was seen is the better evidence, unless only the source explains the stricter ban.
        if seen and (is_seen_each_step or not is_written_each_step):
            name = max(seen, key=lambda name: seen[name])
            write = next((write for write in writes if write.name == name), None)
            is_certain = True
        elif writes:
            write = writes[0]
            name = write.name
            is_certain = write.is_certain
        else:
            return None

        place = f"{source.shortened(write.file, folder)}:{write.line}" if write else "The script"
        verb = "changes" if is_certain else "may change"
        change = f"{place} {verb} `{name}`, which samples depend on"
        if (is_seen_each_step or is_written_each_step) and is_training and not self._has_workers:
            message = (
                f"{change}, within an epoch. Workers would go on with their own, older copies."
                " Keep it in shared memory, or accept the delay with --allow dataset-changes."
            )
            return DATASET_CHANGES.finding(message, bans=[Ban()])
        message = f"{change}. Persistent workers would keep the value that they started with."
        if self._persists and not seen:  # The source alone is too little evidence to overrule the user.
            message += " Yours persist already, so check that line."
            return DATASET_CHANGES.finding(message, level="note")
        level: Level = "problem" if is_certain else "note"
        return DATASET_CHANGES.finding(message, bans=[Ban(persistent=True)], level=level)


def _strictness(write: Write) -> tuple[bool, bool]:
    return write.is_certain, write.is_certain and write.within_epochs
