"""Real processes, as tests need them."""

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
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, that cannot be caught either

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the known answers are for Linux")


def environment(**extra):
    return {
        **os.environ,
        "PYTHONPATH": f"{CASES}{os.pathsep}{SUPPORT}",
        "PYTHONIOENCODING": "utf-8",
        **extra,
    }


def imitating(kind, **variables):
    """Returns the variables that give a command an imitated `cuda` or `mps`. See imitated_devices."""
    path = os.pathsep.join(map(str, (DEVICES, CASES, SUPPORT)))
    texts = {name: str(value) for name, value in variables.items()}
    return {"PYTHONPATH": path, "IMITATED_DEVICE": kind, **texts}


def cli(*arguments, cwd=None, prefix=(), **extra):
    runs_a_script = arguments[:1] in (("run",), ("check",)) and any(
        str(word).endswith(".py") for word in arguments
    )
    if sys.platform == "win32" and runs_a_script:  # Windows has no fence, and a test has nobody to ask.
        arguments = (arguments[0], "--no-isolation", *arguments[1:])
    command = [*prefix, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, encoding="utf-8")


def tuned(folder, *arguments, **more):
    done = cli(*arguments[:1], "--output", folder / "result.json", *arguments[1:], **more)
    assert done.returncode == 0, done.stderr
    return done, files.load(folder / "result.json")


def workload_with(epochs=1, batches=1, **facts):
    return Workload("a:b", epochs, batches, **facts)


def codes(result):
    """Tests run side by side, so the machine may or may not be busy."""
    return {finding.code for finding in result.findings} - {"busy-machine"}


def assert_nothing_is_left(folder, family):
    def left():
        alive = [process for process in family if is_running(process)]
        shared = [path for process in family for path in Path("/dev/shm").glob(f"torch_{process.pid}_*")]
        return [*alive, *shared, *folder.iterdir()]

    deadline = time.monotonic() + 30
    while left() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left(), left()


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
    """Does what the screen says: the snippet at the top level, and `**loader_kwargs` in place of `old`."""
    text = script.read_text()
    assert old in text
    script.write_text(snippet + text.replace(old, "**loader_kwargs"))


def run_script(script, *arguments):
    command = [sys.executable, script.name, *arguments]
    done = subprocess.run(command, cwd=script.parent, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Live:
    def __init__(self, tuning):
        self.tuning = tuning
        self.runner, self.checks, self.log = tuning.runner, tuning.checks, tuning.runner.log
        self.measure, self.allows = tuning.runner.measure, tuning.runner.constraints.allows
        # A busy test machine must not change a verdict.
        tuning.runner.budget.grant(600)
        tuning.pool.weigh_builds_against(math.inf)

    @property
    def findings(self):
        return self.runner.constraints.findings

    def calibrate(self):
        return measure_a_sample(self.runner, self.runner.constraints.nodes[0].machine)


@contextlib.contextmanager
def live(target, **options):
    """A trial runner and its checks, on one real trial process at a time."""
    chosen = Options(parse_target(target) if isinstance(target, str) else target, **options)
    launcher = ScriptLauncher(target, None) if isinstance(target, Script) else LocalLauncher(None)
    with contextlib.closing(launcher):
        yield Live(set_up(chosen, Progress(None), Environment(launcher), spare_process=False))


def surveyed(run):
    run.checks.check_first_start_method()
    if not run.checks.evidence.references:
        run.checks.take_reference()
    return run.findings


def first_run(name="train.py", **fields):
    """The loaders that a script in the current folder has."""
    script = Script(name, **fields)
    with contextlib.closing(ScriptLauncher(script, None)) as launcher:
        return find_loaders(script, Progress(None), launcher)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def contents(folder):
    """Every name, link and byte, but for compiled Python."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {p: os.readlink(p) if p.is_symlink() else p.is_dir() or p.read_bytes() for p in paths}
