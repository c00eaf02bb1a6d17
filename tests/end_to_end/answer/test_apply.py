"""The `apply` command, run whole."""

import shutil
import subprocess
from pathlib import Path

import pytest
from edited_scripts import ANSWERS, CALLS, HEAD, enter_empty_project, write
from helpers import cli, contents
from script_results import FOUR, names_of, result_for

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
    files.save(
        result_for(ANSWERS["code"], Settings(2, "fork", remedies=("one-thread",))),
        saved := folder.parent / "r.json",
    )
    before, copy = contents(folder), shutil.copytree(folder, folder.parent / "copy")
    diff = cli("apply", saved)
    assert (diff.returncode, contents(folder), "Add --write" in diff.stderr) == (0, before, True)
    subprocess.run(
        ["git", "-c", "core.autocrlf=false", "apply"], cwd=copy, input=diff.stdout.encode(), check=True
    )
    assert cli("apply", saved, "--write").stdout == diff.stdout
    assert sorted(map(str, contents(folder).values())) == sorted(map(str, contents(copy).values()))
    names = names_of()
    assert [names[name].worker_init_fn.__name__ for name in ("loader", "val")] == [
        "init_worker",
        "val_init_worker",
    ]
    again = cli("apply", saved, "--write")
    assert (again.returncode, again.stdout, "already" in again.stderr) == (0, "", True)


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
