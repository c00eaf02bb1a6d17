"""Tests which of a script's files the clean-up process removes once the command has been killed."""

import contextlib

import pytest

from loadertune.script.files.journal import Journal
from loadertune.script.files.ownership import Ownership
from loadertune.script.files.plan import Plan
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


def test_what_the_script_has_renamed_is_removed_under_its_new_name(journal, scratch, tmp_path):
    (tmp_path / "final").mkdir()
    (tmp_path / "final" / "model.pt").touch()
    journal.add("created", str(tmp_path / "draft"))
    journal.add("created", str(tmp_path / "draft" / "model.pt"))
    journal.add("moved", str(tmp_path / "draft"), detail=str(tmp_path / "final"))
    undo_the_rest(str(scratch))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("another_job_writes", [False, True])
def test_a_file_that_changed_after_the_script_closed_it_is_kept(another_job_writes, scratch, tmp_path):
    files = Ownership(Plan(str(scratch / "1"), str(scratch)))
    results = tmp_path.resolve() / "results.csv"
    files.note_a_write(str(results))
    with results.open("w") as file:
        files.note_an_open_file(str(results), file)
        files.note_closed_files()
        file.write("ours")
    files.note_closed_files()
    files.journal.close()
    if another_job_writes:
        results.write_text("theirs")
    undo_the_rest(str(scratch))
    assert results.exists() == another_job_writes
