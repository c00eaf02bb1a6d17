"""Runs a script under `watch`, and collects what its processes recorded."""

import os
import tempfile
import time
from pathlib import Path

from loadertune import debug
from loadertune.answer.exec import launch
from loadertune.answer.watch import child, records
from loadertune.answer.watch.records import WatchPlan
from loadertune.answer.watch.summary import Run


def train(words: list[str]) -> tuple[int, Run]:
    """Runs the user's script to its end, and measures how long it waits for each DataLoader.

    `words` is the command line after `loadertune watch`. Returns the script's exit status, or minus the
    signal that ended it, and the measurements.
    """
    command = launch.command_for(words, "watch")
    # On Windows, a process that outlives the script keeps its file from being deleted.
    with tempfile.TemporaryDirectory(prefix="loadertune-watch-", ignore_cleanup_errors=True) as folder:
        plan = WatchPlan(folder, os.getcwd(), debug.is_enabled())
        environment = launch.environment_with(launch.WATCH_VARIABLE, plan)
        began = time.perf_counter()
        status = child.run(command, environment, folder)
        ended = time.perf_counter()
        stopped_at = ended if status else None
        return status, Run(ended - began, records.read_all(Path(folder), stopped_at))
