"""Result files travel between machines and people."""

import json
import shutil

import pytest
from helpers import FIXTURES

from loadertune import LoadertuneError
from loadertune.model.codec import encode
from loadertune.report import files
from loadertune.search.study import open_study

SAVED = FIXTURES / "result-1.json"
TEXT = SAVED.read_text(encoding="utf-8")


def loaded(folder, content):
    path = folder / "result.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.load(path)


def edited(change):
    document = json.loads(TEXT)
    change(document)
    return json.dumps(document)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key == "snippet" or holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("result-*.json")), ids=lambda path: path.name)
def test_every_released_result_opens_whole(path):
    assert holds(encode(files.load(path)), json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("study-*.db")), ids=lambda path: path.name)
def test_every_released_study_opens_whole(path, tmp_path):
    shutil.copy(path, tmp_path / "study.db")
    with open_study(tmp_path / "study.db", {}) as study:
        assert study.trials
        saved = [trial.user_attrs["trial"] for trial in study.optuna.trials if trial.user_attrs]
        assert holds(encode(tuple(study.trials)), saved)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_read_the_same(encoding, tmp_path):
    assert loaded(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == files.load(SAVED)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        (TEXT[:1500], "is truncated"),
        (TEXT.encode("utf-16")[:3001], "is truncated"),
        (TEXT.replace(":", "=", 1), "damaged at line 2"),
        ("name,age\n", "not JSON"),
        (b"\x80\x04pickle", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"name": "package"}', "not a loadertune result"),
        ('{"schema": 1}', "version is missing"),
        ('{"schema": 2}', "newer loadertune"),
        (b" " * (files.LARGEST_FILE + 1), "too large"),
        (edited(lambda d: d["recommendation"]["settings"].update(num_workers="evil()")), "num_workers"),
        (edited(lambda d: d["recommendation"]["settings"].update(remedies=["evil()"])), "remedies"),
        (edited(lambda d: d["workload"].update(worker_init="os:x\nevil()")), "worker_init"),
        (edited(lambda d: d["estimates"][0].update(projected_seconds=float("nan"))), "projected_seconds"),
    ],
    ids=range(15),
)
def test_a_bad_file_gets_a_message_that_says_which_kind(content, said, tmp_path):
    with pytest.raises(LoadertuneError, match=said):
        loaded(tmp_path, content)


def test_the_snippet_is_built_from_settings_not_from_stored_text(tmp_path):
    result = loaded(tmp_path, edited(lambda d: d["recommendation"].update(snippet="evil()", kwargs={"x": 1})))
    assert result.recommendation == files.load(SAVED).recommendation


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(LoadertuneError, match="No space left"):
        files.save(files.load(SAVED), tmp_path / "r.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]
