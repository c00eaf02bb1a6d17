"""Helpers that many tests share, mostly to run loadertune, scripts and trial processes for real."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from loadertune.machine.processes import is_running
from loadertune.options import Options
from loadertune.report import files
from loadertune.report.progress import Progress
from loadertune.results import Workload
from loadertune.script.command import find_loaders
from loadertune.script.launcher import ScriptLauncher
from loadertune.search.calibrating import measure_a_sample
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.setup import set_up
from loadertune.target import Script, parse_target

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
FIXTURES = ROOT / "tests" / "fixtures"
DEVICES = ROOT / "tests" / "devices"
SUPPORT = ROOT / "tests" / "support"
COMMAND = [sys.executable, "-m", "loadertune"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, SIGTERM cannot be caught either.

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the known answers are for Linux")


def environment(**extra):
    """Returns the environment in which a child process can import the test cases and these helpers."""
    return {
        **os.environ,
        "PYTHONPATH": f"{CASES}{os.pathsep}{SUPPORT}",
        "PYTHONIOENCODING": "utf-8",
        **extra,
    }


def imitating(kind, **variables):
    """Returns the environment variables that give a command an imitated `cuda` or `mps` device.

    imitated_devices describes the device, and the further `variables` that shape it.
    """
    path = os.pathsep.join(map(str, (DEVICES, CASES, SUPPORT)))
    texts = {name: str(value) for name, value in variables.items()}
    return {"PYTHONPATH": path, "IMITATED_DEVICE": kind, **texts}


def cli(*arguments, cwd=None, prefix=(), **extra):
    """Runs the loadertune command with these arguments, and returns the finished process.

    `prefix` is a command to run it under. `extra` holds further environment variables.
    """
    words = [str(argument) for argument in arguments]
    names_a_script = any(word.endswith(".py") for word in words)
    if sys.platform == "win32" and names_a_script and words[0] in ("run", "check"):
        # Windows cannot deny a script's writes, so loadertune would ask first, and a test cannot answer.
        words.insert(1, "--no-isolation")
    command = [*prefix, *COMMAND, *words]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, encoding="utf-8")


def tuned(folder, *arguments, **more):
    """Runs a tuning command that must succeed. Returns the process, and the result saved in `folder`."""
    saved = folder / "result.json"
    # --output comes early, because everything after a script's name would go to the script.
    done = cli(*arguments[:1], "--output", saved, *arguments[1:], **more)
    assert done.returncode == 0, done.stderr
    return done, files.load(saved)


def workload_with(epochs=1, batches=1, **facts):
    """Returns a Workload for a made-up target, with these facts and defaults for the rest."""
    return Workload("a:b", epochs, batches, **facts)


def codes(result):
    """Returns the codes of a result's findings, except "busy-machine", which other tests may cause."""
    return {finding.code for finding in result.findings} - {"busy-machine"}


def assert_nothing_is_left(folder, family):
    """Asserts that within 30 s the folder is empty, and these processes and their shared memory are gone."""

    def leftovers():
        found = [process for process in family if is_running(process)]
        for process in family:
            found += Path("/dev/shm").glob(f"torch_{process.pid}_*")
        found += folder.iterdir()
        return found

    deadline = time.monotonic() + 30
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert leftovers() == []


def run_pasted(snippet, body, folder, **extra):
    """Pastes a snippet into a script, as a user would, and returns what the script prints."""
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    script = folder / "pasted.py"
    script.write_text(f"import torch\n{snippet}\nif __name__ == '__main__':\n{indented}")
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=folder, env=environment(**extra), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def paste_into(script, snippet, old):
    """Edits a script as a user would: the snippet goes on top, and `**loader_kwargs` replaces `old`."""
    text = script.read_text()
    assert old in text
    script.write_text(snippet + text.replace(old, "**loader_kwargs"))


def run_script(script, *arguments):
    """Runs a Python script in its own folder, asserts that it succeeded, and returns what it printed."""
    command = [sys.executable, script.name, *arguments]
    done = subprocess.run(command, cwd=script.parent, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Live:
    """A tuning with real trial processes, whose stages a test runs one at a time."""

    def __init__(self, tuning):
        self.tuning = tuning
        self.runner = tuning.runner
        self.checks = tuning.checks
        self.log = tuning.runner.log
        self.measure = tuning.runner.measure
        self.allows = tuning.runner.constraints.allows
        # A busy test machine must not change a verdict.
        tuning.runner.budget.grant(600)
        tuning.pool.weigh_builds_against(math.inf)

    @property
    def findings(self):
        return self.runner.constraints.findings

    def calibrate(self):
        """Times a few small batches in the trial process, as a tuning does before its search."""
        return measure_a_sample(self.runner, self.runner.constraints.nodes[0].machine)


@contextlib.contextmanager
def live(target, **options):
    """Yields a Live tuning of a TARGET or a Script, with one real trial process at a time."""
    if isinstance(target, str):
        target = parse_target(target)
    tuning_options = Options(target, **options)
    launcher = ScriptLauncher(target, None) if isinstance(target, Script) else LocalLauncher(None)
    with contextlib.closing(launcher):
        tuning = set_up(tuning_options, Progress(None), Environment(launcher), spare_process=False)
        yield Live(tuning)


def surveyed(run):
    """Runs the first data checks of a Live tuning, with and without workers, and returns the findings."""
    run.checks.check_first_start_method()
    if not run.checks.evidence.references:
        run.checks.take_reference()
    return run.findings


def first_run(name="train.py", **fields):
    """Runs a script in the current folder as `loadertune run` first does, and returns the loaders found."""
    script = Script(name, **fields)
    with contextlib.closing(ScriptLauncher(script, None)) as launcher:
        return find_loaders(script, Progress(None), launcher)


def long(*values):
    """Returns a set of test parameters that is marked `long`, so that only `./dev test-long` runs it."""
    return pytest.param(*values, marks=pytest.mark.long)


def contents(folder):
    """Returns a snapshot of everything under a folder except `__pycache__`, to compare with a later one.

    It maps each link to its target, each folder to True, and each file to its bytes.
    """
    snapshot = {}
    for path in folder.rglob("*"):
        if "__pycache__" in path.parts:
            continue
        if path.is_symlink():
            snapshot[path] = os.readlink(path)
        elif path.is_dir():
            snapshot[path] = True
        else:
            snapshot[path] = path.read_bytes()
    return snapshot
