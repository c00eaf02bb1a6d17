"""Watches one loader's dataset while the script steps, and rules out the workers that would miss a change."""

import contextlib
import re

from loadertune.execution.trial_process.internals import Loader
from loadertune.execution.trial_process.sample_state import SampleState
from loadertune.results import Ban, Finding
from loadertune.script import source
from loadertune.script.changes.writes import writes_to
from loadertune.script.loaders import SeenLoader
from loadertune.script.loops import Loop


class ChangeWatcher:
    def __init__(self, used: SeenLoader, loader: Loader, loops: list[Loop], has_a_trainer: bool) -> None:
        self._used, self._state = used, SampleState(loader.dataset, loader.collate_fn)
        self._has_workers = loader.num_workers > 0
        self._persists = loader.persistent_workers or (self._has_workers and used.keeps_its_iterator)
        self._writes = writes_to(self._state, loops, has_a_trainer)
        self._snapshot: dict[str, object] = {}
        self._iterations = used.iterations
        self._own = set(
            self._state.written
        )  # what the dataset changes as it loads is the data checks' concern
        self._changed: dict[str, bool] = {}  # by attribute: whether that was within an epoch

    def batch_made(self) -> None:
        self._own |= self._changed_since()

    def batch_wanted(self, within_an_epoch: bool) -> None:
        changed, restarted = self._changed_since(), self._used.iterations != self._iterations
        self._iterations = self._used.iterations
        if not (restarted and self._used.keeps_its_iterator):  # as Ultralytics does, to pass a change on
            self._changed |= {name: self._changed.get(name) or within_an_epoch for name in changed}

    def _changed_since(self) -> set[str]:
        before = self._snapshot
        with contextlib.suppress(RuntimeError):  # another thread is changing it
            self._snapshot = self._state.snapshot()
        paths = (path for path, was in before.items() if self._snapshot.get(path, was) != was)
        return {re.sub(r"\[.*?\]", "", path).rpartition(".")[2] or "dataset" for path in paths}

    def finding(self, folder: str, is_training: bool) -> Finding | None:
        writes = sorted(
            self._writes, key=lambda w: (not (w.is_certain and w.within_epochs), not w.is_certain)
        )
        changed = {name: within for name, within in sorted(self._changed.items()) if name not in self._own}
        seen = max(changed, key=changed.__getitem__, default=None)
        if seen and not changed[seen] and writes and writes[0].is_certain and writes[0].within_epochs:
            seen = None  # the stricter ban needs its own line
        write = next((w for w in writes if w.name == seen), None) if seen else next(iter(writes), None)
        name = seen or (write.name if write else None)
        if name is None:
            return None
        each_step = any(changed.values()) or any(w.is_certain and w.within_epochs for w in writes)
        is_sure = seen or (write and write.is_certain)
        place = f"{source.shortened(write.file, folder)}:{write.line}" if write else "The script"
        change = f"{place} {'changes' if is_sure else 'may change'}"
        change += f" `{name}`, which samples depend on"
        if each_step and is_training and not self._has_workers:
            message = f"{change}, within an epoch. Workers would go on with their own, older copies."
            advice = "Keep it in shared memory, or accept the delay with --allow dataset-changes."
            return Finding("dataset-changes", f"{message} {advice}", "problem", bans=(Ban(),))
        message = f"{change}. Persistent workers would keep the value that they started with."
        if self._persists and not changed:  # too little to overrule the user with
            return Finding("dataset-changes", f"{message} Yours persist already, so check that line.")
        return Finding(
            "dataset-changes", message, "problem" if is_sure else "note", bans=(Ban(persistent=True),)
        )
