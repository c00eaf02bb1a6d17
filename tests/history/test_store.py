"""Where tunings are saved, whose they are, and which are deleted."""

import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from saved_tunings import OF_A_SCRIPT, save, save_script, write_project

from loadertune.history import hardware, store
from loadertune.report import files

pytestmark = pytest.mark.usefixtures("project_folder")
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX permissions and links")


def imitate_hardware(monkeypatch, **changes):
    """Make this machine look like one that differs in these fields."""
    other = replace(hardware.this_machine(), **changes)
    monkeypatch.setattr(hardware, "this_machine", lambda: other)


def test_a_saved_tuning_is_found_again():
    saved = save_script()
    assert store.tunings_here() == [saved]


def test_a_saved_result_is_an_ordinary_result_file():
    assert files.load(save_script().path) == OF_A_SCRIPT


@posix_only
def test_only_the_owner_can_read_the_state_folder(state_folder):
    save_script()
    for path in (state_folder, *state_folder.rglob("*")):
        assert path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) == 0


@posix_only
@pytest.mark.parametrize(
    ("platform", "xdg_state_home", "expected"),
    [
        ("linux", "", "/home/ada/.local/state/loadertune"),
        ("linux", "/state", "/state/loadertune"),
        ("linux", "relative", "/home/ada/.local/state/loadertune"),
        ("darwin", "", "/home/ada/Library/Application Support/loadertune"),
    ],
)
def test_the_state_folder_is_in_the_platforms_usual_place(monkeypatch, platform, xdg_state_home, expected):
    monkeypatch.delenv("LOADERTUNE_STATE")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_STATE_HOME", xdg_state_home)
    monkeypatch.setattr(sys, "platform", platform)
    assert store.state_folder() == Path(expected)


def test_a_user_without_a_home_gets_no_folder_in_the_project(monkeypatch, project_folder):
    for name in ("LOADERTUNE_STATE", "XDG_STATE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    with pytest.raises(store.CannotSave, match="no home folder"):
        save_script()
    assert not (project_folder / "~").exists()


def test_no_secret_is_saved(monkeypatch, state_folder):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    save_script("train.py", "--api-key=after-a-flag", "from-the-environment", "s3://ada:in-a-url@bucket/x")
    save("data:Photos('in-a-target')")
    for path in state_folder.rglob("*.*"):
        for secret in ("from-the-environment", "after-a-flag", "in-a-url", "in-a-target"):
            assert secret not in path.read_text()


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("--password abc --epochs 3", "--password ... --epochs 3"),
        ("--password=abc", "--password=..."),
        ("--set=db.password=a=b", "--set=db.password=..."),
        ("--pin 1 --epochs 1", "--pin ... --epochs 1"),
        ("--token ab --data table", "--token ... --data table"),
        ("--use-auth --epochs 3", "--use-auth --epochs 3"),
        ("--login xyz", "--login ..."),
    ],
)
def test_a_scripts_short_secret_is_not_saved(given, saved, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "xyz")
    save_script("train.py", *given.split())
    (tuning,) = store.tunings_here()
    assert " ".join(tuning.label.command.arguments) == saved


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("Photos('train', token='abc')", "Photos('train', token='...')"),
        ("Photos(pin=1234, size=1)", "Photos(pin='...', size=1)"),
        ("Photos({'key': 'abc'})", "Photos({'key': '...'})"),
        (r"Photos('back\\slash')", "Photos('...')"),
    ],
)
def test_a_targets_short_or_escaped_secret_is_not_saved(given, saved):
    save(f"data:{given}")
    (tuning,) = store.tunings_here()
    assert tuning.label.command.name == f"data:{saved}"


@pytest.mark.parametrize("other_folder", ["../clone", "nested", ".."])
def test_the_same_code_in_another_folder_is_another_project(monkeypatch, other_folder):
    save_script()
    monkeypatch.chdir(write_project(Path(other_folder)))
    assert store.tunings_here() == []


def test_other_code_at_the_same_path_is_another_project(project_folder):
    save_script()
    save("data:Photos")
    write_project(project_folder, topic="speech")
    assert store.tunings_here() == []


def test_two_projects_at_one_path_keep_their_own_tunings(project_folder):
    of_photos = save_script()
    write_project(project_folder, topic="speech")
    save_script()
    write_project(project_folder, topic="photos")
    assert store.tunings_here() == [of_photos]


def test_a_project_outlasts_edits_and_a_rebuilt_folder(monkeypatch, project_folder):
    saved = save_script()
    monkeypatch.chdir(project_folder.parent)
    shutil.rmtree(project_folder)
    monkeypatch.chdir(write_project(project_folder))
    script = Path("train.py")
    script.write_text(script.read_text().replace("= 3", "= 30") + "print('a new line')\n")
    assert store.tunings_here() == [saved]


@posix_only
def test_a_project_is_the_same_through_a_link(monkeypatch, project_folder):
    saved = save_script()
    link = project_folder.with_name("link")
    link.symlink_to(project_folder)
    monkeypatch.chdir(link)
    assert store.tunings_here() == [saved]


@pytest.mark.parametrize(
    "difference",
    [{"cores": 999}, {"processor_model": "other"}, {"memory_bytes": 1}, {"gpu_models": ("other",)}],
    ids=str,
)
def test_another_machine_neither_uses_nor_replaces_a_tuning(monkeypatch, difference):
    saved = save_script()
    imitate_hardware(monkeypatch, **difference)
    assert store.tunings_here() == []
    save_script()
    assert saved.path.exists()


def test_a_machine_is_the_same_with_another_host_name_and_a_little_less_memory(monkeypatch):
    saved = save_script()
    monkeypatch.setattr("socket.gethostname", lambda: "3f2a9c")
    monkeypatch.setattr("platform.node", lambda: "3f2a9c")
    imitate_hardware(monkeypatch, memory_bytes=saved.label.hardware.memory_bytes - 2**20)
    assert store.tunings_here() == [saved]


def test_repeating_a_command_replaces_its_tuning(state_folder):
    save_script("train.py", "--lr", "1")
    newer = save_script("./train.py", "--lr", "1")
    assert {path.stem for path in state_folder.rglob("*.*")} == {newer.path.stem}


def test_commands_that_differ_are_all_kept():
    save_script("train.py")
    save_script("evaluate.py")
    save_script("train.py", "--api-key", "first-secret")
    save_script("train.py", "--api-key", "second-secret")
    save_script("train.py", like="macos")
    save_script("train.py", ranks=2)
    save_script("train.py", interrupted=True)
    assert len(store.tunings_here()) == 7


def test_tunings_of_datasets_do_not_push_out_a_scripts(monkeypatch):
    monkeypatch.setattr(store, "MOST_IN_A_PROJECT", 2)
    of_the_script = save_script()
    of_datasets = [save("data:Photos", batch_size=size) for size in (1, 2, 3)]
    assert {tuning.path for tuning in store.tunings_here()} == {
        of_the_script.path,
        of_datasets[1].path,
        of_datasets[2].path,
    }


def test_the_oldest_of_all_projects_goes_first(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MOST_IN_ALL", 2)
    saved = []
    for name in ("first", "second", "third"):
        monkeypatch.chdir(write_project(tmp_path / name))
        saved.append(save_script())
    assert store.all_tunings() == [saved[2], saved[1]]
    assert not saved[0].path.exists()


def test_files_that_loadertune_did_not_write_are_left_alone(monkeypatch):
    monkeypatch.setattr(store, "MOST_IN_ALL", 1)
    first = save_script()
    folder = first.path.parent
    strangers = [folder / "20200101-000000-0123abcd.label", folder / "20200101-000000-0123abcd.json"]
    for path in strangers:
        path.write_text("{}")
    strangers.append(Path(shutil.copy(first.path, folder / "kept.json")))
    strangers.append(Path(shutil.copy(first.path.with_suffix(".label"), folder / "kept.label")))

    second = save_script("evaluate.py")
    assert store.all_tunings() == [second]
    for path in strangers:
        assert path.exists()


def test_tunings_that_end_together_leave_the_newest_whole():
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(save_script, ["train.py"] * 8))
    found = store.tunings_here()[0]
    assert found.label.saved_at == max(tuning.label.saved_at for tuning in saved)
    assert files.load(found.path) == OF_A_SCRIPT


def test_a_result_that_was_moved_away_is_not_found():
    save_script().path.rename("mine.json")
    assert store.tunings_here() == []
