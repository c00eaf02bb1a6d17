"""Tests the profile for macOS's sandbox with an imitation of it. No test runs the real `sandbox-exec`."""

import pytest
from helpers import linux_only
from sandbox_exec import allows_writing
from users_files import enter_folder_of_files

from loadertune.script.files.fences import seatbelt
from loadertune.script.files.plan import Plan

pytestmark = linux_only


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Return a folder of a user's files, with a crowded subfolder and a name that needs escaping."""
    (tmp_path / "project").mkdir()
    project = enter_folder_of_files(tmp_path / "project", monkeypatch)
    for name in ("photos", "run"):
        (project / name).mkdir()
    for number in range(500):
        (project / "photos" / f"{number}.jpg").touch()
    (project / 'a "quoted" \\ name').touch()
    return project


def profile_for(project):
    """Return the sandbox profile that allows new files in the project, and any write in its `run` folder."""
    writable = [str(project / "run")]
    opened = seatbelt.folders_to_open([str(project)], skipped=writable)
    return seatbelt.profile(Plan("", "", "seatbelt", writable, open_folders=opened))


@pytest.mark.parametrize(
    "name", ["new.h5", "out/logs/new.log", "old/new.pt", "a.pt.new", "run/1/x", "/dev/null"]
)
def test_new_names_may_be_written(name, project):
    assert allows_writing(profile_for(project), project / name)


@pytest.mark.parametrize(
    "name", [".", "a.pt", "old", "old/g.pt", "link", "photos/7.jpg", "photos/new.jpg", 'a "quoted" \\ name']
)
def test_existing_names_and_crowded_folders_may_not_be_written(name, project):
    assert not allows_writing(profile_for(project), project / name)


def test_nothing_may_be_written_elsewhere(project):
    assert not allows_writing(profile_for(project), project.parent / "new.pt")


def test_a_large_tree_gives_a_profile_that_fits(project):
    for number in range(300):
        (project / "old" / f"run-{number}" / "checkpoints").mkdir(parents=True)
    assert len(profile_for(project)) < 60_000
