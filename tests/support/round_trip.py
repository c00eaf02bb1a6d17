"""From `run` to the end of training, by each way of using the answer."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import COMMAND, ROOT, cli, environment, tuned


def assert_every_way_keeps_the_promise(folder, scratch, script, *arguments, flags=(), same_sums=True):
    """Returns the result."""
    _, result = tuned(scratch, "run", *flags, script, *arguments, cwd=folder)
    saved, loaders = scratch / "result.json", (result, *result.other_loaders)
    assert result.recommendation.settings != result.baseline.settings

    def train(name, prefix=(sys.executable,), more=()):
        copy, log = scratch / name, scratch / f"{name}.json"
        if not copy.exists():
            shutil.copytree(folder, copy)
        spied = environment(SPY=str(log))
        spied["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests' / 'spy'}"
        command = [*prefix, script, *arguments, *more]
        done = subprocess.run(command, cwd=copy, env=spied, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(log.read_text()), done.stderr

    def check(seen, choices):
        for loader, choice in zip(loaders, choices, strict=True):
            samples, settings = str(loader.workload.samples), choice.settings
            for workers, context, persists in seen[samples]["settings"]:
                assert (workers, (context or "fork") if workers else None) == (
                    settings.num_workers,
                    settings.multiprocessing_context,
                )
                assert persists == settings.persistent_workers or loader.workload.workers_persist
            assert seen[samples]["batches"] == plain[samples]["batches"]
            assert not same_sums or seen[samples]["sum"] == pytest.approx(plain[samples]["sum"])

    plain, _ = train("plain")
    seen, said = train("exec", (*COMMAND, "exec", saved))
    check(seen, [loader.recommendation for loader in loaders])
    assert said.count("loadertune: training waited") == 1
    words = result.shortcut.arguments if result.shortcut else ()
    if words:
        check(train("flag", more=words)[0], [loader.shortcut or loader.baseline for loader in loaders])
    done = cli("apply", saved, "--write", cwd=shutil.copytree(folder, scratch / "apply"))
    assert done.returncode == 0, done.stderr
    check(
        train("apply", more=words * ("Give the script" in done.stderr))[0],
        [own.recommendation for own in loaders],
    )
    assert cli("apply", saved, "--write", cwd=scratch / "apply").stdout == ""
    return result
