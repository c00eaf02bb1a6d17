"""A script under `loadertune run` must see what it sees under plain Python.

tests/scripts/looks_around.py reports its surroundings. Each test runs it both ways, and compares the reports.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, first_run, linux_only, live

from loadertune import LoadertuneError
from loadertune.results import Settings
from loadertune.script import trackers
from loadertune.target import Script

pytestmark = linux_only
SOURCE = (ROOT / "tests" / "scripts" / "looks_around.py").read_text(encoding="utf-8")
LIBRARY_NAMES = ("psutil", "statistics", "cloudpickle", "rich", "typer", "optuna", "utils")
TYPED = b"yes\nsecond line\n"
LOADERTUNE = [str(Path(sys.executable).with_name("loadertune")), "run", "--max-workers", "2"]
# This does the script's first run alone, which is quicker than a whole tuning.
FIRST_RUN = """
import contextlib, sys, types
from loadertune import libraries
libraries.prefer_libraries()
from loadertune.script.command import find_loaders
from loadertune.script.launcher import ScriptLauncher
from loadertune.target import Script
is_module = sys.argv[1] == "-m"
name, *arguments = sys.argv[1 + is_module :]
script = Script(name, is_module, tuple(arguments))
with contextlib.closing(ScriptLauncher(script, None)) as launcher:
    find_loaders(script, types.SimpleNamespace(doing=print), launcher)
"""


@pytest.fixture
def project(tmp_path):
    """Returns a folder with a space in its name, whose modules are named like loadertune's libraries."""
    folder = tmp_path / "my project"
    (folder / "tools").mkdir(parents=True)
    for name in LIBRARY_NAMES:
        (folder / f"{name}.py").write_text("OWNER = 'the project'")
    return folder


class Comparison:
    """Runs a command with different kinds of standard input, and collects the script's reports.

    The script sends each report to `server`, a local socket, because loadertune would discard a file.
    """

    def __init__(self, folder, server):
        self.folder = folder
        self.server = server
        self.environment = os.environ | {"PYTHONPATH": ".", "TEST_PORT": str(server.getsockname()[1])}
        self.environment.pop("PYTHONUNBUFFERED", None)

    def on_a_terminal(self, command):
        """Runs the command on a pseudo-terminal with some typed input, and returns the script's reports."""
        ours, theirs = os.openpty()
        subprocess.run(["stty", "rows", "31", "cols", "97"], stdin=theirs, check=True)
        os.write(ours, TYPED)
        process = subprocess.Popen(
            command, cwd=self.folder, env=self.environment, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb") as screen:
            for chunk in iter(screen.read1, b""):
                shown += chunk
        self.shown = shown.decode()
        assert process.wait() == 0, self.shown
        return self.reports()

    def with_a_pipe(self, command):
        """Runs the command with its input in a pipe, and returns the script's reports."""
        return self._without_a_terminal(command, input=TYPED)

    def with_a_file(self, command):
        """Runs the command with its input in a file, and returns the script's reports."""
        path = self.folder / "answers"
        path.write_bytes(TYPED)
        with path.open("rb") as answers:
            return self._without_a_terminal(command, stdin=answers)

    def _without_a_terminal(self, command, **source):
        """Runs the command, which must succeed, and returns the reports.

        `source` gives its standard input.
        """
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, **source)
        assert done.returncode == 0, done.stderr.decode()
        return self.reports()

    def reports(self):
        """Returns the reports that have arrived, without the variables by which loadertune turns off
        trackers.
        """
        reports = []
        while select.select([self.server], [], [], 0)[0]:
            connection, _ = self.server.accept()
            with connection, connection.makefile("rb") as stream:
                report = json.load(stream)
            for name in trackers.switched_off(Path()):
                report["environment"].pop(name, None)
            reports.append(report)
        return reports


@pytest.fixture
def comparison(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield Comparison(project, server)


def test_the_server_that_starts_a_script_imports_neither_torch_nor_numpy():
    code = "import sys, loadertune.script.inside.server; print({'torch', 'numpy'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"


def test_a_linked_script_with_windows_line_ends_sees_the_same_terminal_as_under_python(project, comparison):
    windows_source = SOURCE.replace("\n", "\r\n").encode("utf-8-sig")
    (project / "tools" / "real.py").write_bytes(windows_source)
    (project / "train it.py").symlink_to("tools/real.py")
    words = ["train it.py", "--lr", "a b"]
    (plain,) = comparison.on_a_terminal([sys.executable, *words])
    assert plain["stty"] == "31 97\n"
    assert plain["input"] == ["yes", "second line\n"]
    assert plain["threads"] == 1
    assert set(plain["modules after torch"]) == {"the project"}
    under_loadertune = comparison.on_a_terminal([sys.executable, "-I", "-c", FIRST_RUN, *words])
    assert under_loadertune == [plain]


@pytest.mark.long
@pytest.mark.parametrize("way", [Comparison.with_a_pipe, Comparison.with_a_file])
def test_a_module_with_a_coding_line_and_no_terminal_sees_the_same_as_under_python(way, project, comparison):
    (project / "tools" / "train.py").write_bytes(f"# coding: latin-1\n{SOURCE}".encode("latin-1"))
    words = ["-m", "tools.train", "-x"]
    (plain,) = way(comparison, [sys.executable, *words])
    under_loadertune = way(comparison, [sys.executable, "-I", "-c", FIRST_RUN, *words])
    assert under_loadertune == [plain]


@pytest.mark.long
@pytest.mark.parametrize("way", [Comparison.on_a_terminal, Comparison.with_a_pipe])
def test_every_run_of_a_whole_tuning_sees_the_same_as_under_python(way, project, comparison):
    (project / "train.py").write_text(SOURCE, encoding="utf-8")
    (plain,) = way(comparison, [sys.executable, "train.py"])
    reports = way(comparison, [*LOADERTUNE, "train.py"])
    assert len(reports) > 1
    for report in reports:
        assert report == plain


SPAWNING = """\
import collections, psutil, statistics, torch, cloudpickle
Row = collections.namedtuple("Row", "value")
class Rows(list):
    def __getitem__(self, index):
        assert psutil.OWNER == statistics.OWNER == cloudpickle.OWNER
        return Row(float(index))
if __name__ == "__main__":
    for row in torch.utils.data.DataLoader(Rows(range(64)), 4):
        row.value.requires_grad_().sum().backward()
"""


@pytest.mark.long
def test_fresh_workers_get_the_projects_modules_and_send_back_the_scripts_classes(project, monkeypatch):
    (project / "train.py").write_text(SPAWNING)
    monkeypatch.chdir(project.parent)
    name = f"{project.name}/train.py"
    with live(Script(name, found=first_run(name)), epochs=1) as run:
        for context in ("spawn", "forkserver"):
            assert run.measure(Settings(1, context), "search").failure is None


TRAINS = """
for row in torch.utils.data.DataLoader([1.0] * 64):
    row.requires_grad_().backward()
"""
BYPASSES_IMPORT_HOOKS = """\
import importlib, importlib.machinery, sys
sys.meta_path.insert(0, importlib.machinery.PathFinder)
"""


@pytest.mark.long
@pytest.mark.parametrize(("sitecustomize", "head"), [("import torch", ""), ("", BYPASSES_IMPORT_HOOKS)])
def test_a_script_is_followed_whoever_finds_torch_first(sitecustomize, head, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(sitecustomize)
    (tmp_path / "train.py").write_text(f"{head}import torch{TRAINS}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert first_run().training.batches == 64


@pytest.mark.long
def test_a_script_that_imports_torch_past_the_import_hooks_is_stopped(tmp_path, monkeypatch):
    script = f"import time\n{BYPASSES_IMPORT_HOOKS}importlib.import_module('torch')\ntime.sleep(99)"
    (tmp_path / "train.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadertuneError, match="in a way that loadertune cannot follow"):
        first_run()


RUNS_ITSELF_AGAIN = """\
import os, sys
os.setpgrp()
if os.environ.get("PYTHONHASHSEED") != "0":
    os.environ["PYTHONHASHSEED"] = "0"
    os.execv(sys.executable, [sys.executable, *sys.argv])
assert not sys.flags.hash_randomization
import torch
"""


@pytest.mark.long
def test_a_script_that_runs_itself_again_is_followed(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(RUNS_ITSELF_AGAIN + TRAINS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert first_run().training.batches == 64


@pytest.mark.long
def test_a_script_that_becomes_another_program_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("import os\nos.execvp('sleep', ['sleep', '99'])")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadertuneError, match="replaced itself"):
        first_run()
