"""These tests cover the behaviour on macOS and Windows, as far as Linux can imitate it."""

import multiprocessing
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, cli, linux_only, live, tuned

from loadertune import LoadertuneError
from loadertune.machine.rules import rules_for
from loadertune.report import files
from loadertune.results import Settings
from loadertune.supervisor.processes.cleanup import end_family


@pytest.mark.parametrize(
    ("platform", "methods", "like", "asked", "searched"),
    [
        ("linux", ["fork", "spawn", "forkserver"], None, None, ("fork", "forkserver", "spawn")),
        ("linux", ["forkserver", "fork", "spawn"], None, None, ("forkserver", "fork", "spawn")),
        ("linux", ["fork", "spawn", "forkserver"], "macos", None, ("spawn", "forkserver")),
        ("linux", ["fork", "spawn", "forkserver"], "windows", None, ("spawn",)),
        ("darwin", ["spawn", "fork", "forkserver"], None, None, ("spawn", "forkserver")),
        ("darwin", ["spawn", "fork", "forkserver"], None, ("fork", "spawn"), ("spawn", "fork")),
        ("win32", ["spawn"], None, None, ("spawn",)),
    ],
)
def test_each_platform_searches_its_own_start_methods(platform, methods, like, asked, searched, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: methods)
    assert rules_for(like, asked).searched == searched


def test_windows_cannot_emulate_macos(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    with pytest.raises(LoadertuneError, match="POSIX"):
        rules_for("macos", None)


def test_a_process_is_ended_with_its_children_on_windows_which_has_no_sessions(monkeypatch):
    code = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
print(child.pid, flush=True)
child.wait()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        monkeypatch.setattr(sys, "platform", "win32")
        killed, _ = end_family(parent.pid, psutil.Process(parent.pid).create_time())
    assert parent.pid in killed
    assert child in killed


@linux_only
@pytest.mark.long
def test_the_five_integer_case_shows_5_s_a_worker_and_names_the_cause(tmp_path):
    arguments = "--epochs", "1", "--like", "macos", "--contexts", "spawn", "--budget", "120s"
    done = cli("examples/five_integers.py:loader", *arguments, "--output", tmp_path / "r.json", cwd=ROOT)
    result = files.load(tmp_path / "r.json")
    assert result.estimate_of(result.baseline.settings).shutdown_seconds >= 15
    assert "torch_shm_manager" in done.stderr
    codes = {finding.code for finding in result.findings}
    assert "slow-shutdown" in codes
    assert "slow-start" in codes
    assert result.recommendation.kwargs["num_workers"] == 0
    assert "file_system" not in done.stdout


@linux_only
def test_private_descriptors_cure_the_slow_shutdown():
    with live("workloads:Tiny", like="macos", epochs=1) as run:
        trial = run.measure(Settings(1, "spawn", remedies=("private-descriptors",)), "search")
    assert trial.stalled_workers == 0


@pytest.mark.long
def test_like_windows_shows_a_pickling_failure(tmp_path):
    cli("hazards:Lambda", "--like", "windows", "--epochs", "1", "--output", tmp_path / "r.json")
    result = files.load(tmp_path / "r.json")
    assert result.recommendation.kwargs["num_workers"] == 0
    messages = [finding.message for finding in result.findings if finding.code == "not-picklable"]
    assert any("`transform`" in message for message in messages)


@pytest.mark.long
@pytest.mark.windows
def test_a_dataset_may_print_what_the_code_page_lacks(tmp_path):
    (tmp_path / "ticks.py").write_text("print('\\u2713')\nrows = range(8)\n")
    assert cli("ticks:rows", "--max-workers", 0, cwd=tmp_path, PYTHONIOENCODING="cp1252").returncode == 0


OLDER_TRAINER = """
import dataclasses, torch, workloads
@dataclasses.dataclass
class TrainingArguments:
    dataloader_num_workers: int = 0
    dataloader_persistent_workers: bool = False
    dataloader_pin_memory: bool = False
class Trainer:
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(workloads.Remote(), 8)
"""


@linux_only
@pytest.mark.long
def test_a_trainer_that_would_fork_on_mps_is_timed_with_fork(tmp_path):
    (tmp_path / "transformers.py").write_text(OLDER_TRAINER)
    _, result = tuned(tmp_path, "transformers:Trainer()", "--like", "macos", "--max-workers", 4, cwd=tmp_path)
    chosen = result.recommendation.settings
    assert chosen.num_workers > 1
    assert chosen.multiprocessing_context == "fork"
