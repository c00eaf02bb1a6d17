"""Result files must open in later releases and on other machines, and a bad one must be refused safely."""

import contextlib
import json
import shutil
import sqlite3

import pytest
from helpers import FIXTURES

from loadertune import LoadertuneError
from loadertune.report import files
from loadertune.results.codec import encode
from loadertune.search.storage import StudyFile

SAVED = FIXTURES / "result-1.json"
TEXT = SAVED.read_text(encoding="utf-8")


def loaded(folder, content):
    """Write this text or these bytes to a result file in the folder, and load it."""
    if isinstance(content, str):
        content = content.encode()
    path = folder / "result.json"
    path.write_bytes(content)
    return files.load(path)


def edited(change):
    """Return the text of the saved result after `change` has edited its JSON in place."""
    document = json.loads(TEXT)
    change(document)
    return json.dumps(document)


def holds(whole, part):
    """Return True if the JSON `whole` has every value of `part`, apart from snippets, which are rewritten."""
    if isinstance(part, dict):
        return all(key == "snippet" or holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("result-*.json")), ids=lambda path: path.name)
def test_every_released_result_opens_whole(path):
    saved = json.loads(path.read_text(encoding="utf-8"))
    assert holds(encode(files.load(path)), saved)


def saved_digest_of(path):
    """Returns the hash of the code that a saved study timed. A study from 0.1.0 has none, and takes any."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        row = database.execute("SELECT value_json FROM study_user_attributes WHERE key = 'code'").fetchone()
    if row is None:
        return "any"
    return json.loads(row[0])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("study-*.db")), ids=lambda path: path.name)
def test_every_released_study_opens_whole(path, tmp_path):
    shutil.copy(path, tmp_path / "study.db")
    with contextlib.closing(StudyFile(tmp_path / "study.db", {}, saved_digest_of(path))) as storage:
        trials = storage.finished_trials()
        saved = [trial.user_attrs["trial"] for trial in storage.study.trials if trial.user_attrs]
    assert trials
    assert holds(encode(tuple(trials)), saved)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_read_the_same(encoding, tmp_path):
    assert loaded(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == files.load(SAVED)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "line 1"),
        (TEXT[:1500], "Copy it again"),
        (TEXT.encode("utf-16")[:3001], "Copy it again"),
        (TEXT.replace(":", "=", 1), "line 2"),
        ("name,age\n", "not a loadertune result"),
        (b"\x80\x04pickle", "not a loadertune result"),
        ("[" * 100_000, "not a loadertune result"),
        ('{"name": "package"}', "not a loadertune result"),
        ('{"schema": 1}', "missing required field `version`"),
        ('{"schema": 2}', "newer loadertune"),
        (b" " * (files.LARGEST_FILE + 1), "over 32 MB"),
        (edited(lambda d: d["recommendation"]["settings"].update(num_workers="evil()")), "num_workers"),
        (edited(lambda d: d["recommendation"]["settings"].update(remedies=["evil()"])), "remedies"),
        (edited(lambda d: d["workload"].update(worker_init="os:x\nevil()")), "worker_init"),
        (edited(lambda d: d["estimates"][0].update(projected_seconds=float("nan"))), "NaN"),
        (edited(lambda d: d["recommendation"]["settings"].update(remedies=["unknown"])), "unknown"),
    ],
    ids=range(16),
)
def test_a_bad_file_gets_a_message_that_says_why(content, said, tmp_path):
    with pytest.raises(LoadertuneError, match=said):
        loaded(tmp_path, content)


def test_the_snippet_is_built_from_settings_not_from_stored_text(tmp_path):
    forged = {"snippet": "evil()", "kwargs": {"x": 1, "pin_memory": False}}
    result = loaded(tmp_path, edited(lambda d: d["recommendation"].update(forged)))
    assert result.recommendation == files.load(SAVED).recommendation


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(LoadertuneError, match="No space left"):
        files.save(files.load(SAVED), tmp_path / "r.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


def test_a_negative_measurement_is_read(tmp_path):
    result = loaded(tmp_path, edited(lambda d: d["trials"][0].update(setup_seconds=-1e-6)))
    assert result.trials[0].setup_seconds == -1e-6


def test_a_released_trainers_result_still_prints_its_fields(tmp_path):
    text = edited(lambda d: d["workload"].update(trainer_keywords=["num_workers", "pin_memory"]))
    choice = loaded(tmp_path, text).recommendation
    assert set(choice.kwargs) == {"dataloader_num_workers", "dataloader_pin_memory"}
    assert "TrainingArguments" in choice.snippet


def test_the_released_methods_and_properties_still_work():
    result = files.load(FIXTURES / "result-1-two-nodes.json")
    workload = result.workload
    chosen = result.recommendation.settings
    trial = result.trials[0]
    assert workload.baseline == result.baseline.settings
    assert workload.training_seconds == pytest.approx(1.92)
    assert workload.can_express(chosen) is True
    assert workload.batches_in(workload.batch_size + 1) == 2
    assert result.machine.rules_of == "linux"
    assert trial.ok
    assert chosen.keywords == {**result.recommendation.kwargs, "pin_memory": False}
    assert chosen.adding("by-value").without("by-value") == chosen
    assert chosen.but() == chosen
    assert result.estimate_of(chosen).settings == chosen
    assert 0 <= trial.paces[0].waiting_share < 1
    assert trial.paces[0].loading_seconds(0) > 0
