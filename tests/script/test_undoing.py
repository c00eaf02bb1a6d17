"""What the clean-up process takes back once the command has been killed."""

import contextlib

import pytest

from loadertune.script.files.journal import Journal
from loadertune.script.files.undoing import undo_the_rest


@pytest.fixture
def journal(scratch):
    with contextlib.closing(Journal(str(scratch), "1")) as journal:
        yield journal


def test_only_what_the_script_made_is_removed(journal, scratch, tmp_path):
    for name in ("out", "shared"):
        (tmp_path / name).mkdir()
    for name in ("out/model.pt", "shared/log.txt", "shared/notes.txt"):
        (tmp_path / name).touch()
    for name in ("out", "out/model.pt", "shared", "shared/log.txt"):
        journal.add("created", str(tmp_path / name))
    journal.add("removed-folder", str(tmp_path / "empty"))
    undo_the_rest(str(scratch))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "notes.txt", "shared"]


def test_a_later_file_of_the_same_name_is_removed_only_if_the_script_made_it(journal, scratch, tmp_path):
    model = tmp_path / "model.pt"
    for when, by_the_script in enumerate((True, True, False), start=1):
        model.touch()
        if by_the_script:
            journal.add("created", str(model), when)
        undo_the_rest(str(scratch))
        assert model.exists() != by_the_script
