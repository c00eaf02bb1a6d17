"""The `apply` command, run whole."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from edited_scripts import ANSWERS, CALLS, HEAD, enter_empty_project, write
from helpers import cli, contents
from script_results import FOUR, names_of, result_for

from loadertune.answer.apply.change import change_for
from loadertune.report import files
from loadertune.results import Settings

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return enter_empty_project(tmp_path, monkeypatch)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_diff_is_the_change_and_only_write_makes_it(folder):
    Path("pkg").mkdir()
    write("def make(): return DL(rows)", "pkg/loading.py")
    Path("train.py").write_bytes(
        f"{HEAD}from pkg.loading import make\nloader, val = make(), DL(rows, 2)".encode()
    )
    saved = folder.parent / "r.json"
    files.save(result_for(ANSWERS["code"], Settings(2, "fork", remedies=("one-thread",))), saved)
    before = contents(folder)
    copy = shutil.copytree(folder, folder.parent / "copy")
    diff = cli("apply", saved)
    assert diff.returncode == 0
    assert contents(folder) == before
    assert "Add --write" in diff.stderr
    subprocess.run(
        ["git", "-c", "core.autocrlf=false", "apply"], cwd=copy, input=diff.stdout.encode(), check=True
    )
    assert cli("apply", saved, "--write").stdout == diff.stdout
    assert sorted(map(str, contents(folder).values())) == sorted(map(str, contents(copy).values()))
    names = names_of()
    assert names["loader"].worker_init_fn.__name__ == "init_worker"
    assert names["val"].worker_init_fn.__name__ == "val_init_worker"
    again = cli("apply", saved, "--write")
    assert again.returncode == 0
    assert again.stdout == ""
    assert "already" in again.stderr


SPAWNS = """\
from __future__ import annotations
import torch
def seed(worker_id): print("mine ran", flush=True)
def make(**more): return torch.utils.data.DataLoader([7], **more)
def main(): print([int(batch) for batch in make(worker_init_fn=seed)])
if __name__ == "__main__": main()
"""
BY_PATH = """\
import importlib.util
spec = importlib.util.spec_from_file_location("made_up.loading", "pkg/loading.py")
loading = importlib.util.module_from_spec(spec)
spec.loader.exec_module(loading)
def seed(worker_id): print("mine ran", flush=True)
if __name__ == "__main__": print([int(batch) for batch in loading.make(worker_init_fn=seed)])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("where", "command"),
    [
        (".", "-m pkg.loading"),
        (".", "by_path.py"),
        ("..", "project/pkg/loading.py"),
        ("..", "-m project.pkg.loading"),
    ],
)
def test_spawned_workers_call_the_users_function_however_the_program_is_started(where, command, folder):
    Path("pkg").mkdir()
    Path("pkg/loading.py").write_text(SPAWNS)
    if command == "by_path.py":
        Path("by_path.py").write_text(BY_PATH)
    Path("train.py").write_text("from pkg.loading import make\nloader = make()\n")
    result = result_for(Settings(1, "spawn", remedies=("one-thread",)))
    files.write_together(change_for(result, folder).files)
    done = subprocess.run([sys.executable, *command.split()], cwd=where, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["mine ran", "[7]"], done.stderr


@pytest.mark.parametrize(
    ("call", "said"),
    [("bare", "The call at train.py:8 is given num_workers=4"), ("starred", "train.py:8 is wrapped, since")],
)
def test_debug_says_which_edit_was_chosen(call, said):
    write(CALLS[call])
    files.save(result_for(FOUR), Path("r.json"))
    done = cli("apply", "r.json", "--debug")
    assert said in done.stderr
    assert "debug" not in done.stdout
