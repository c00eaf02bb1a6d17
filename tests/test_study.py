"""--study: what it holds, and the files that it refuses."""

import contextlib
import hashlib
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
from helpers import FIXTURES, workload_with
from simulated_machine import MACHINE

from loadertune import LoadertuneError
from loadertune.model.options import Options
from loadertune.model.privacy import arguments_hash
from loadertune.model.target import Script, parse_target
from loadertune.results import Epoch, Failure, Settings, Trial
from loadertune.results.workload import ARGUMENTS
from loadertune.search.study import check_is_study, identity, open_study


def trial(workers):
    return Trial(Settings(workers, "fork"), epochs=(Epoch(0, 0.1, (), 4, 1, 0, True),))


def loaded(path):
    return optuna.load_study(study_name="loadertune", storage=f"sqlite:///{path}")


def test_every_trial_has_its_parameters_and_the_best_is_eligible(tmp_path):
    path = tmp_path / "study.db"
    with open_study(path, {}) as study:
        for workers, seconds in ((0, 9), (1, 8), (4, 2)):
            study.record(trial(workers), seconds)
        study.record(Trial(Settings(8, "fork"), failure=Failure("hang", "")), None)
        study.mark_eligible(lambda settings: settings.num_workers < 2)
    assert [saved.params["num_workers"] for saved in loaded(path).trials] == [0, 1, 4, 8]
    assert loaded(path).best_params["num_workers"] == 1
    with open_study(path, {}) as study:  # the dataset has been fixed
        assert study.trials == [trial(0), trial(1), trial(4)]
        study.mark_eligible(lambda settings: True)
    assert loaded(path).best_params["num_workers"] == 4


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("study-*.db")), ids=lambda path: path.name)
def test_a_released_study_takes_new_trials(path, tmp_path):
    copy = shutil.copy(path, tmp_path / "study.db")
    before = [sorted(map(str, saved.params.values())) for saved in loaded(copy).trials]
    with open_study(copy, {}) as study:
        study.record(trial(0), 1e-9)
    assert [sorted(map(str, saved.params.values())) for saved in loaded(copy).trials[:-1]] == before
    assert loaded(copy).best_params["num_workers"] == 0


def test_several_runs_may_create_one_file_at_once(tmp_path):
    def run(workers):
        with open_study(tmp_path / "study.db", {"target": "a:b"}) as study:
            study.record(trial(workers), 1.0)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, (1, 2, 3)))
    assert sorted(saved.params["num_workers"] for saved in loaded(tmp_path / "study.db").trials) == [1, 2, 3]
    assert os.listdir(tmp_path) == ["study.db"]


@pytest.mark.parametrize("statement", ["CREATE TABLE studies (patient)", "PRAGMA user_version = 7"])
def test_another_database_is_left_as_it_is(statement, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as database:
        database.execute(statement)
    before = (tmp_path / "theirs.db").read_bytes()
    with pytest.raises(LoadertuneError, match="not an Optuna study"):
        check_is_study(tmp_path / "theirs.db")
    assert (tmp_path / "theirs.db").read_bytes() == before


def test_a_read_only_study_is_refused_in_words(tmp_path, monkeypatch):
    path = shutil.copy(FIXTURES / "study-1.db", tmp_path / "study.db")
    connect = sqlite3.connect  # permissions would not stop root
    monkeypatch.setattr(sqlite3, "connect", lambda name, **_: connect(f"file:{name}?mode=ro", uri=True))
    with pytest.raises(LoadertuneError, match=r"cannot write to .* readonly"), open_study(path, {}):
        pass


def test_a_study_of_another_loader_is_refused_but_a_step_measured_anew_is_not(tmp_path):
    workload = workload_with(step_seconds=0.1, step_batches=8)

    def opened(loader, workload):
        options = Options(Script("train.py", loader=loader))
        with open_study(tmp_path / "study.db", identity(options, workload, MACHINE)):
            pass

    opened("1", workload)
    opened("1", workload.but(step_seconds=0.11))
    with pytest.raises(LoadertuneError, match="--loader: 1 there, 2 here"):
        opened("2", workload)


def test_a_released_studys_longer_hash_of_the_arguments_still_matches(tmp_path):
    target = parse_target("data:Photos('train')")
    ours = identity(Options(target), workload_with(arguments_hash=arguments_hash(target)), MACHINE)
    released = hashlib.pbkdf2_hmac("sha256", str(target).encode(), b"study", 100_000).hex()[:8]
    with open_study(tmp_path / "study.db", {}) as study:
        study.optuna.set_user_attr("identity", ours | {ARGUMENTS: released})
    with open_study(tmp_path / "study.db", ours) as study:
        assert study.optuna.user_attrs["identity"] == ours
