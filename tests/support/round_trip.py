"""Tunes a script with `run`, and then trains it with the answer by each way: `exec`, a flag and `apply`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import COMMAND, ROOT, cli, environment, tuned


def assert_every_way_keeps_the_promise(folder, scratch, script, *arguments, flags=(), same_sums=True):
    """Tunes the script in `folder`, checks each way of using the answer, and returns the tuning's result.

    With `exec`, with the script's own flags and with `apply`, every loader must get the promised settings and
    deliver as many batches as in the untuned script. With `same_sums`, their values must add up to the same
    too. Each way trains in its own copy of the folder, under `scratch`. `flags` go to `loadertune run`.
    """
    _, result = tuned(scratch, "run", *flags, script, *arguments, cwd=folder)
    assert result.recommendation.settings != result.baseline.settings
    saved = scratch / "result.json"
    loaders = (result, *result.other_loaders)
    script_command = [script, *arguments]

    def copy_of_folder(name):
        return shutil.copytree(folder, scratch / name)

    untuned, _ = _train(copy_of_folder("plain"), [sys.executable, *script_command])

    def assert_loader_got(choice, loader, records):
        key = str(loader.workload.samples)
        _assert_settings(records[key], choice.settings, loader.workload)
        assert records[key]["batches"] == untuned[key]["batches"]
        if same_sums:
            assert records[key]["sum"] == pytest.approx(untuned[key]["sum"])

    records, stderr = _train(copy_of_folder("exec"), [*COMMAND, "exec", saved, *script_command])
    for loader in loaders:
        assert_loader_got(loader.recommendation, loader, records)
    assert stderr.count("loadertune: training waited") == 1

    own_flags = result.shortcut.arguments if result.shortcut else ()
    if own_flags:
        records, _ = _train(copy_of_folder("flag"), [sys.executable, *script_command, *own_flags])
        for loader in loaders:
            assert_loader_got(loader.shortcut or loader.baseline, loader, records)

    edited = copy_of_folder("apply")
    applying = cli("apply", saved, "--write", cwd=edited)
    assert applying.returncode == 0, applying.stderr
    command = [sys.executable, *script_command]
    if "Give the script" in applying.stderr:
        command += own_flags
    records, _ = _train(edited, command)
    for loader in loaders:
        assert_loader_got(loader.recommendation, loader, records)

    applying_again = cli("apply", saved, "--write", cwd=edited)
    assert applying_again.stdout == ""
    return result


def _train(folder, command):
    """Runs a training command under tests/spy. Returns the spy's record of each loader, and the stderr."""
    log = folder.with_suffix(".json")
    variables = environment(SPY=str(log))
    variables["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "spy")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(log.read_text()), done.stderr


def _assert_settings(record, settings, workload):
    """Asserts that a loader had these settings whenever it was read, according to the spy's record of it."""
    for workers, named_start_method, is_persistent in record["settings"]:
        start_method = None
        if workers:
            start_method = named_start_method or "fork"
        assert workers == settings.num_workers
        assert start_method == settings.multiprocessing_context
        if not workload.workers_persist:
            assert is_persistent == settings.persistent_workers
