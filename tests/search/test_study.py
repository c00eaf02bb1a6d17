"""The search as an Optuna study: what its trials hold, how it resumes, and the files that it refuses."""

import contextlib
import hashlib
import logging
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import optuna
import pytest
from helpers import FIXTURES, workload_with
from simulated import answer, finding_codes, on, requests_of, timed
from simulated_machine import MACHINE
from simulation import Load

from loadertune import LoadertuneError
from loadertune.options import Options
from loadertune.privacy import arguments_hash
from loadertune.protocol.messages import Measure, Profile
from loadertune.results import Ban, BatchShape, Failure, Settings, Trial
from loadertune.results.workload import ARGUMENTS
from loadertune.search import storage as storage_module
from loadertune.search.identity import identity
from loadertune.search.parameters import parameters_for
from loadertune.search.samplers.cost_model import CostModelSampler
from loadertune.search.storage import StudyFile, check_is_study
from loadertune.target import Script, parse_target

LOAD = Load(cpu=0.05, batches=200)
FORK = ("fork",)
SAMPLERS = ["structured", "tpe", "grid"]
KEYWORDS = {"num_workers", "multiprocessing_context", "persistent_workers", "prefetch_factor", "pin_memory"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.db"


def loaded(path, name="loadertune"):
    """Opens the saved study with plain Optuna, as a user would."""
    return optuna.load_study(study_name=name, storage=f"sqlite:///{path}")


def small_machine(contexts=FORK, code="first", load=LOAD, **about_the_loader):
    """Returns a simulated machine with 4 cores and no noise. `code` stands for the dataset's code."""
    machine = on(load, 4, contexts, noise=0, **about_the_loader)
    machine.loaders[0].code_digest = code
    return machine


def machine_that_needs_preload():
    """Returns a machine whose forkserver workers restart in every epoch, and would each import torch."""
    return small_machine(("forkserver",), bans=[Ban(persistent=True)])


def opened(path, facts):
    """Opens the study file for a run with this identity, and closes it after the `with` block."""
    return contextlib.closing(StudyFile(path, facts, "first"))


def test_the_default_search_is_a_study_in_memory():
    tuning = small_machine().search()
    study = tuning.search.study
    assert isinstance(study.sampler, CostModelSampler)
    searched = [trial for trial in tuning.runner.log.trials if trial.purpose in ("search", "confirm")]
    in_the_study = [trial.user_attrs["settings"] for trial in study.trials]
    assert in_the_study == [str(trial.settings) for trial in searched]
    assert study.best_params["num_workers"] >= 4


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_has_the_same_few_parameters_with_real_bounds(sampler):
    study = small_machine().search(sampler=sampler, max_workers=6, budget=20, remedies=False).search.study
    for trial in study.trials:
        assert set(trial.params) == KEYWORDS
        assert trial.distributions["num_workers"].high == 6
        assert trial.distributions["prefetch_factor"].high == 8


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_tries_the_remedies(sampler):
    result = machine_that_needs_preload().tune(sampler=sampler, max_workers=4, budget=120)
    assert any("preload" in settings.remedies for settings in timed(result))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_trial_of_a_study_was_measured(sampler):
    machine = small_machine(bans=[Ban(min_workers=3)])
    study = machine.search(sampler=sampler, budget=60).search.study
    assert all("trial" in trial.user_attrs for trial in study.trials)


def test_a_trials_duration_covers_its_measurement():
    machine = small_machine()
    running = []
    tuning = machine.set_up()

    def note_the_running_trials(request):
        if isinstance(request, Measure):
            trials = tuning.search.study.get_trials(states=[optuna.trial.TrialState.RUNNING])
            running.append(len(trials))

    machine.before_a_request = note_the_running_trials
    tuning.search.run()
    assert running == [1] * len(tuning.search.study.trials)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(),
        Settings(500, "spawn", True, True, 100, in_order=False),
        Settings(2, "fork", remedies=("threads-8", "reseed")),
    ],
    ids=str,
)
def test_any_settings_can_be_a_trials_parameters(settings):
    parameters = parameters_for(small_machine().set_up().runner, settings)
    trial = optuna.trial.FixedTrial(parameters.values_of(settings))
    assert parameters.suggest(trial) == settings


def test_threads_are_one_parameter():
    settings = Settings(remedies=("threads-8",))
    values = parameters_for(small_machine().set_up().runner, settings).values_of(settings)
    assert {name: value for name, value in values.items() if "threads" in name} == {"threads": 8}


def test_a_resumed_search_times_nothing_twice(path):
    first = small_machine().tune(study=path)
    machine = small_machine()
    second = machine.tune(study=path)
    assert answer(second) == answer(first)
    assert timed(second, "search") == timed(first, "search")
    assert len(requests_of(machine, Measure)) == len(timed(second, "race"))


def test_a_study_that_was_interrupted_goes_on_where_it_stopped(path):
    machine = small_machine()

    def press_ctrl_c(request):
        if len(requests_of(machine, Measure)) == 2:
            raise KeyboardInterrupt

    machine.before_a_request = press_ctrl_c
    first = machine.tune(study=path)
    assert [trial.state.name for trial in loaded(path).trials] == ["COMPLETE", "FAIL"]
    second = small_machine().tune(study=path)
    assert second.trials[0] == first.trials[0]
    assert answer(second).num_workers == 4


def test_a_failed_trial_is_run_again(path):
    broken = small_machine()
    loader = broken.loaders[0]

    def fail_with_workers(request):
        if request.settings.num_workers:
            return Trial(request.settings, failure=Failure("worker-died", "it crashed"))
        return loader.bench.measure(request)

    loader.measure = fail_with_workers
    assert answer(broken.tune(study=path)) == Settings()
    assert answer(small_machine().tune(study=path)).num_workers == 4


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_another_sampler_goes_on_with_the_same_study(sampler, path):
    first = small_machine().tune(study=path)
    second = small_machine().tune(study=path, sampler=sampler, max_workers=1, remedies=False)
    tried = timed(second, "search")
    assert set(tried) > set(timed(first, "search"))
    assert len(tried) == len(set(tried))


def test_a_resumed_study_obeys_no_remedies(path):
    assert answer(machine_that_needs_preload().tune(study=path)).remedies == ("preload",)
    assert answer(machine_that_needs_preload().tune(study=path, remedies=False)).remedies == ()


def test_a_resumed_study_keeps_the_order_of_batches_unless_asked(path):
    def tuned(**options):
        machine = small_machine()
        bench = machine.loaders[0].bench

        def measure(request):
            bench.load = LOAD
            if not request.settings.in_order:
                bench.load = replace(LOAD, cpu=LOAD.cpu / 2)
            return bench.measure(request)

        machine.loaders[0].measure = measure
        return answer(machine.tune(study=path, **options))

    assert not tuned(out_of_order=True).in_order
    assert tuned().in_order


def test_the_best_trial_is_eligible_as_the_latest_run_found(path):
    small_machine().tune(study=path)
    small_machine(bans=[Ban(min_workers=2)]).tune(study=path)
    assert loaded(path).best_params["num_workers"] < 2
    small_machine().tune(study=path)
    assert loaded(path).best_params["num_workers"] >= 4


def test_the_study_holds_the_recommendation_and_the_calibrations(path):
    result = small_machine().tune(study=path)
    attributes = loaded(path).user_attrs
    assert attributes["recommendation"]["kwargs"] == result.recommendation.kwargs
    assert attributes["recommendation"]["snippet"] == result.recommendation.snippet
    assert len(attributes["calibrations"]) == len(result.calibrations)


def test_a_queued_trial_is_timed_only_if_it_is_eligible(path):
    small_machine().tune(study=path, max_workers=0)
    for workers in (3, 7):
        loaded(path).enqueue_trial({"num_workers": workers})
    result = small_machine(bans=[Ban(min_workers=6)]).tune(study=path)
    counts = [settings.num_workers for settings in timed(result)]
    assert 3 in counts
    assert 7 not in counts


def test_other_code_is_timed_afresh_and_the_old_timings_stay_in_the_file(path):
    first = small_machine().tune(study=path)
    first_trials = loaded(path).trials
    second = small_machine(code="second", load=replace(LOAD, cpu=0.0002)).tune(study=path)
    assert "study-set-aside" in finding_codes(second)
    assert answer(second) == Settings()
    assert not set(first.trials) & set(second.trials)
    assert loaded(path).best_params["num_workers"] == 0
    assert loaded(path, "loadertune-first").trials == first_trials


def test_code_that_could_not_be_hashed_is_never_taken_for_the_same(path):
    small_machine(code="").tune(study=path)
    assert "study-set-aside" in finding_codes(small_machine(code="").tune(study=path))


def test_a_study_comes_back_with_its_code(path):
    first = small_machine().tune(study=path)
    small_machine(code="second", load=replace(LOAD, cpu=0.0002)).tune(study=path)
    third = small_machine().tune(study=path)
    assert third.trials[:2] == first.trials[:2]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("released", sorted(FIXTURES.glob("study-*.db")), ids=lambda path: path.name)
def test_a_released_study_takes_new_trials(released, sampler, path):
    shutil.copy(released, path)
    loaded(path).set_user_attr("identity", {})  # The simulated machine is not the one that saved it.
    before = [sorted(map(str, trial.params.values())) for trial in loaded(path).trials]
    code = loaded(path).user_attrs.get("code", "any")  # A study from 0.1.0 has no hash of its code.
    machine = small_machine(("forkserver",), code=code, load=replace(LOAD, batches=64))
    machine.tune(study=path, sampler=sampler, max_workers=2, budget=20)
    after = [sorted(map(str, trial.params.values())) for trial in loaded(path).trials]
    assert after[: len(before)] == before
    assert len(after) > len(before)


def test_several_runs_may_create_one_file_at_once(path):
    def run(workers):
        return small_machine().tune(study=path, max_workers=workers)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, (2, 3, 4)))
    saved = {trial.params["num_workers"] for trial in loaded(path).trials}
    assert saved >= {answer(result).num_workers for result in results}
    assert os.listdir(path.parent) == ["study.db"]


@pytest.mark.parametrize("statement", ["CREATE TABLE studies (patient)", "PRAGMA user_version = 7"])
def test_another_database_is_left_as_it_is(statement, path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(LoadertuneError, match="not an Optuna study"):
        check_is_study(path)
    assert path.read_bytes() == before


def test_a_read_only_study_is_refused_in_words(path, monkeypatch):
    shutil.copy(FIXTURES / "study-1.db", path)
    connect = sqlite3.connect  # Permissions would not stop root.
    monkeypatch.setattr(sqlite3, "connect", lambda name, **_: connect(f"file:{name}?mode=ro", uri=True))
    with pytest.raises(LoadertuneError, match=r"cannot write to .* readonly"):
        opened(path, {})


def test_a_study_with_a_damaged_trial_is_refused_in_words(path):
    small_machine().tune(study=path)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE trial_user_attributes SET value_json = '{}' WHERE key = 'trial'")
    with pytest.raises(LoadertuneError, match=r"Trial 0 of the study is damaged.*new file name"):
        small_machine().tune(study=path)


def test_a_study_of_another_loader_is_refused_but_a_step_measured_anew_is_not(path):
    workload = workload_with(step_seconds=0.1, step_batches=8)

    def open_for(loader, workload):
        with opened(path, identity(Options(Script("train.py", loader=loader)), workload, MACHINE)):
            pass

    open_for("1", workload)
    open_for("1", workload.but(step_seconds=0.11))
    with pytest.raises(LoadertuneError, match="--loader: 1 there, 2 here"):
        open_for("2", workload)


def test_a_released_studys_longer_hash_of_the_arguments_still_matches(path):
    target = parse_target("data:Photos('train')")
    ours = identity(Options(target), workload_with(arguments_hash=arguments_hash(target)), MACHINE)
    released = hashlib.pbkdf2_hmac("sha256", str(target).encode(), b"study", 100_000).hex()[:8]
    with opened(path, ours) as storage:
        storage.study.set_user_attr("identity", ours | {ARGUMENTS: released})
    with opened(path, ours) as storage:
        assert storage.study.user_attrs["identity"] == ours


@pytest.mark.parametrize("parameters", [{"prefetch_factor": 0}, {"multiprocessing_context": "Fork"}])
def test_a_queued_trial_with_wrong_parameters_fails_and_the_search_goes_on(parameters, path):
    small_machine().tune(study=path, max_workers=0)
    loaded(path).enqueue_trial({"num_workers": 2, **parameters})
    assert answer(small_machine().tune(study=path)).num_workers == 4
    assert loaded(path).trials[1].state.name == "FAIL"


@pytest.mark.parametrize("method", ["ask", "tell"])
def test_ctrl_c_inside_optuna_keeps_the_best_so_far(method, monkeypatch):
    def press_ctrl_c(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(optuna.Study, method, press_ctrl_c)
    result = small_machine().tune()
    assert result.interrupted
    assert answer(result).num_workers == 4


@contextlib.contextmanager
def locked_at(is_the_moment, machine, path, monkeypatch):
    """Has another connection lock the study file at the first request for which `is_the_moment` is true."""
    monkeypatch.setattr(storage_module, "_LOCK_SECONDS", 0)
    with contextlib.closing(sqlite3.connect(path)) as other:

        def lock(request):
            if is_the_moment(request) and not other.in_transaction:
                other.execute("BEGIN EXCLUSIVE")

        machine.before_a_request = lock
        yield


def test_a_study_that_is_locked_during_the_search_is_reported_in_words(path, monkeypatch):
    machine = small_machine()
    with (
        locked_at(lambda request: isinstance(request, Measure), machine, path, monkeypatch),
        pytest.raises(LoadertuneError, match=r"cannot write to .* locked"),
    ):
        machine.tune(study=path)


def test_a_study_that_is_locked_after_the_search_does_not_cost_the_result(path, monkeypatch):
    machine = small_machine()
    with locked_at(lambda request: isinstance(request, Profile), machine, path, monkeypatch):
        result = machine.tune(study=path)
    assert answer(result).num_workers == 4
    assert "study-not-saved" in finding_codes(result)


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_a_large_grid_is_not_priced_point_by_point_once_the_budget_has_ended(sampler, caplog):
    caplog.set_level(logging.DEBUG, logger="loadertune")
    machine = small_machine(("fork", "forkserver", "spawn"), batch=BatchShape(8 << 20, 8 << 20, 1))
    machine.tune(sampler=sampler, budget=6)
    unaffordable = [line for line in caplog.messages if "the budget cannot spare" in line]
    assert 0 < len(unaffordable) < 400
