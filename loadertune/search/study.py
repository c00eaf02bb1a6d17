"""--study FILE: each search trial, kept in Optuna's SQLite storage as it finishes."""

import contextlib
import os
import secrets
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from loadertune.errors import LoadertuneError
from loadertune.model.options import Options
from loadertune.model.privacy import HASH_DIGITS
from loadertune.model.target import Script
from loadertune.remedies import REMEDIES
from loadertune.results import KEYWORDS, SCHEMA, Machine, Trial, Workload
from loadertune.results.codec import decode, encode
from loadertune.results.workload import ARGUMENTS, identity_of
from loadertune.search.bench import Filter

NAME = "loadertune"
_OPTUNAS_TABLES = {"studies", "trials", "trial_params", "version_info"}
_LOCK_SECONDS = 30
_NEW_NAME = "Give --study a new file name."
_VALUES = {k.name: k.values for k in KEYWORDS} | dict.fromkeys(REMEDIES, (False, True))
_PARAMETERS: dict[str, BaseDistribution] = {
    name: IntDistribution(values[0], values[-1])
    if isinstance(values, range)
    else CategoricalDistribution(values)
    for name, values in _VALUES.items()
}


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="optuna|loadertune")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def identity(options: Options, workload: Workload, machine: Machine) -> dict[str, str]:
    """What must be the same for old timings to still hold."""
    facts = {
        **identity_of(workload),
        "--loader": options.target.loader if isinstance(options.target, Script) else None,
        "--batches": options.batches,
        "--cache": options.cache,
        "--device": options.device,
        "--like": options.like,
        "--sampler": options.sampler,
        "platform": f"{machine.platform} {machine.processor}",
        "cores": machine.cpus,
        "memory in GB": round(machine.memory_total / 2**30),
        "accelerator": machine.accelerator,
        "Python": machine.python.rpartition(".")[0],
        "torch": machine.torch,
    }
    return {name: str(value) for name, value in facts.items()}


def check_is_study(path: Path) -> None:
    """Optuna would add its tables to any database that it is pointed at."""
    if not path.exists():
        return
    if not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
        raise _unwritable(path, "it is read-only" if path.is_file() else "it is not a plain file")
    try:
        with _connection(path) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    except sqlite3.Error:
        tables = set()
    if path.stat().st_size and not tables >= _OPTUNAS_TABLES:
        raise LoadertuneError(f"{path} is not an Optuna study, and was left as it is. {_NEW_NAME}")


def _unwritable(path: Path, why: object) -> LoadertuneError:
    return LoadertuneError(f"--study cannot write to {path}: {why}. Copy it, or give a new file name.")


@contextlib.contextmanager
def _connection(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as database, database:
        yield database


@contextlib.contextmanager
def _optuna_study(path: Path) -> Iterator[optuna.Study]:
    storage = optuna.storages.RDBStorage(
        f"sqlite:///{quote(path.name)}",
        engine_kwargs={"creator": lambda: sqlite3.connect(path, timeout=_LOCK_SECONDS)},
    )
    try:
        yield optuna.create_study(storage=storage, study_name=NAME, load_if_exists=True)
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _create(path: Path, ours: dict[str, str]) -> None:
    """Builds it aside and copies it in under a lock, so that two runs can create one file at once."""
    draft = path.with_name(f".loadertune-{secrets.token_hex(4)}.tmp")
    try:
        with _optuna_study(draft) as study:
            _claim(study, path, ours)
        with _connection(path) as database, _connection(draft) as made:
            database.execute("BEGIN EXCLUSIVE")
            if not database.execute("SELECT name FROM sqlite_master").fetchone():
                for statement in list(made.iterdump())[1:-1]:  # less its own BEGIN and COMMIT
                    database.execute(statement)
    finally:
        draft.unlink(missing_ok=True)


class Study:
    def __init__(self, study: optuna.Study, path: Path) -> None:
        self.optuna, self._path = study, path
        saved = (decode(Trial, t.user_attrs["trial"]) for t in study.trials if "trial" in t.user_attrs)
        # A failure's cause may have been fixed since, and a later release may have had more remedies.
        self.trials = [trial for trial in saved if trial.ok and set(trial.settings.remedies) <= set(REMEDIES)]

    def record(self, trial: Trial, projected_seconds: float | None) -> None:
        settings = trial.settings
        parameters: dict[str, Any] = vars(settings) | {name: name in settings.remedies for name in REMEDIES}
        state = TrialState.PRUNED if trial.pruned else TrialState.COMPLETE
        with _reporting_errors(self._path):
            self.optuna.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.FAIL if projected_seconds is None else state,
                    value=projected_seconds,
                    params={name: parameters[name] for name in _PARAMETERS},
                    distributions=_PARAMETERS,
                    user_attrs={"settings": str(settings), "trial": encode(trial)},
                )
            )

    def mark_eligible(self, allows: Filter) -> None:
        """Only these stay complete, and so can be the best trial. Optuna cannot change a finished one."""
        changes = []
        with _reporting_errors(self._path):
            for saved in self.optuna.get_trials(deepcopy=False):
                if "trial" in saved.user_attrs and saved.value is not None:
                    trial = decode(Trial, saved.user_attrs["trial"])
                    counts = trial.ok and not trial.pruned and allows(trial.settings)
                    changes.append(("COMPLETE" if counts else "PRUNED", saved.number, NAME))
            with _connection(self._path) as database:
                database.executemany(
                    "UPDATE trials SET state = ? WHERE number = ?"
                    " AND study_id = (SELECT study_id FROM studies WHERE study_name = ?)",
                    changes,
                )


@contextlib.contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    """SQLAlchemy and Optuna each wrap SQLite's errors in their own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, sqlite3.Error):
            cause = cause.__cause__
        if cause is None:
            raise
        raise _unwritable(path, cause) from None


@contextlib.contextmanager
def open_study(path: Path, ours: dict[str, str]) -> Iterator[Study]:
    with quiet_optuna(), contextlib.ExitStack() as stack:
        with _reporting_errors(path):
            if not path.exists() or not path.stat().st_size:
                _create(path, ours)
            study = stack.enter_context(_optuna_study(path))
            _claim(study, path, ours)
            _rename_grid_parameters(path)
            opened = Study(study, path)
        yield opened


def _rename_grid_parameters(path: Path) -> None:
    """TPE and grid trials saved by 299a835 use our names for other ranges, which a study cannot mix."""
    with _connection(path) as database:
        database.execute(
            "UPDATE trial_params SET param_name = 'grid_' || param_name WHERE param_name NOT LIKE 'grid%'"
            " AND trial_id IN (SELECT trial_id FROM trial_params JOIN trials USING (trial_id) JOIN studies"
            " USING (study_id) WHERE param_name = 'worker_rung' AND study_name = ?)",
            (NAME,),
        )


def _claim(study: optuna.Study, path: Path, ours: dict[str, str]) -> None:
    if study.user_attrs.get("schema", SCHEMA) > SCHEMA:
        raise LoadertuneError(
            f"{path} was saved by a newer loadertune. Upgrade, or give --study a new file name."
        )
    saved = study.user_attrs.get("identity", {})  # 299a835 saved more digits of the hash
    theirs = {name: value[:HASH_DIGITS] if name == ARGUMENTS else value for name, value in saved.items()}
    changed = [name for name, value in ours.items() if theirs.get(name, value) != value]
    differences = "".join(f"  {name}: {theirs[name]} there, {ours[name]} here\n" for name in changed)
    if differences:
        raise LoadertuneError(
            f"{path} holds a study of another machine or workload:\n{differences}{_NEW_NAME}"
        )
    study.set_user_attr("schema", SCHEMA)
    study.set_user_attr("identity", ours)
