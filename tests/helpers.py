"""Real processes, as tests need them."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from loadertune.model.options import Options
from loadertune.model.target import parse_target
from loadertune.report.progress import Progress
from loadertune.tuning.bench import LiveBench
from loadertune.tuning.checks import Checks
from loadertune.tuning.pipeline import open_bench

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "loadertune"]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the known answers are for Linux")


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(CASES), "PYTHONIOENCODING": "utf-8", **extra}


def cli(*arguments, cwd=None, prefix=(), **extra):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, encoding="utf-8")


def run_pasted(snippet, body, folder):
    """Pastes a snippet into a script, as a user would, and returns what the script prints."""
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    script = folder / "pasted.py"
    script.write_text(f"import torch\n{snippet}\nif __name__ == '__main__':\n{indented}")
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@dataclass
class Live:
    bench: LiveBench
    checks: Checks


@contextlib.contextmanager
def live(target, **options):
    """A bench and its checks, on one real host at a time."""
    chosen = Options(parse_target(target), **options)
    with open_bench(chosen, Progress(None), None, spare_host=False) as (pool, bench):
        # A busy test machine must not change a verdict.
        pool.deadline, pool.frugal = pool.deadline + 600, False
        yield Live(bench, Checks(bench, pool, chosen.budget_seconds, lambda what: None))
