"""Runs a small training script in this process, while loadertune watches for changes to its dataset."""

import runpy
import types

import pytest
from torch.utils import data

from loadertune.script.inside import loops
from loadertune.script.inside.changes.watcher import ChangeWatcher


def finding_about(text, folder, epochs, framework_runs_loop=False):
    """Runs the script with this source, and returns the finding about its changes to its dataset, if any.

    The script must train for `EPOCHS` epochs, and call `step()` for each batch. Its loader gives three
    batches in each epoch.
    """
    path = folder / "train.py"
    used = types.SimpleNamespace(iterations=1, keeps_its_iterator=False)
    loaders = []
    watchers = []
    findings = []

    class WatchedLoader(data.DataLoader):
        """A DataLoader that gives three batches, and tells the watcher before and after making each."""

        def __iter__(self):
            loaders.append(self)
            batches = super().__iter__()
            for number in range(3):
                for watcher in watchers:
                    watcher.batch_wanted(within_an_epoch=number > 0)
                batch = next(batches)
                for watcher in watchers:
                    watcher.batch_made()
                yield batch
            watchers[0].batch_wanted(within_an_epoch=True)

    def step():
        """Stands for a training step. The first call starts the watcher, as under `loadertune run`."""
        if not watchers:
            stack = [entry for entry in loops.current_stack() if entry[0].f_code.co_filename == str(path)]
            watchers.append(ChangeWatcher(used, loaders[0], loops.loops_in(stack), framework_runs_loop))

    def keep_the_finding():
        findings.append(watchers[0].finding(str(folder), is_training=True))

    # The finding is made while the script's objects are alive, as it is under `loadertune run`.
    path.write_text(f"{text}\nkeep_the_finding()\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "DataLoader", WatchedLoader)
        given = {"step": step, "keep_the_finding": keep_the_finding, "EPOCHS": epochs}
        runpy.run_path(str(path), given, "__main__")
    return findings[0]
