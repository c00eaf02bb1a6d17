"""Keeps a study in memory, or with `--study` in an SQLite file.

Optuna saves and resumes the trials. This module adds what Optuna cannot know: whether the saved timings still
hold. A study of another machine or workload is refused. A study of other code is set aside in the same file,
under a name that has the code's digest, and comes back if that code does.
"""

import contextlib
import logging
import os
import secrets
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import optuna

from loadertune.errors import LoadertuneError
from loadertune.privacy import HASH_DIGITS
from loadertune.remedies import REMEDIES
from loadertune.results import Trial
from loadertune.results.codec import decode
from loadertune.results.workload import ARGUMENTS
from loadertune.search.space import Filter

logger = logging.getLogger(__name__)

NAME = "loadertune"
STUDY_SCHEMA = 1
RAW_TIMINGS = "trial"  # Each trial has an attribute of this name.

_OPTUNAS_TABLES = {"studies", "trials", "trial_params", "version_info"}
_LOCK_SECONDS = 30
_NEW_NAME = "Give --study a new file name."


class StudyStorage:
    """Holds the Optuna study in memory, where there is nothing to resume. `StudyFile` saves it instead."""

    def __init__(self) -> None:
        self.set_aside_as: str | None = None  # This names an earlier study of other code, if there was one.
        with self.in_use():
            self.study = self._open()

    def _open(self) -> optuna.Study:
        """Returns a new Optuna study in memory."""
        return optuna.create_study(study_name=NAME)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Silences Optuna's log and warnings inside the `with` block. Every call to Optuna is made in one."""
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="optuna|loadertune")
                yield
        finally:
            optuna.logging.set_verbosity(verbosity)

    def finished_trials(self) -> list[Trial]:
        """Returns the saved trials that need not run again.

        Failed trials are left out, since their cause may have been fixed. So are trials with a remedy (extra
        code) that this release does not know.
        """
        finished = []
        for _, trial in self._trials_with_timings():
            knows_its_remedies = all(name in REMEDIES for name in trial.settings.remedies)
            if trial.ok and knows_its_remedies:
                finished.append(trial)
        return finished

    def _trials_with_timings(self) -> list[tuple[optuna.trial.FrozenTrial, Trial]]:
        """Returns each Optuna trial that has our raw timings, paired with those timings."""
        with self.in_use():
            saved_trials = self.study.get_trials(deepcopy=False)
        pairs = []
        for saved in saved_trials:
            if RAW_TIMINGS not in saved.user_attrs:
                continue
            try:
                trial = decode(Trial, saved.user_attrs[RAW_TIMINGS])
            except ValueError as error:
                raise LoadertuneError(
                    f"Trial {saved.number} of the study is damaged: {error}. {_NEW_NAME}"
                ) from None
            pairs.append((saved, trial))
        return pairs

    def mark_eligible(self, allows: Filter) -> None:
        """Marks the trials of settings that `allows` rejects. Only a study in a file needs that."""

    def close(self) -> None:
        """Releases the storage. A study in memory has nothing to release."""


class StudyFile(StudyStorage):
    """Holds the Optuna study in an SQLite file, so that a later tuning can resume it.

    `identity` describes the machine and the workload, and `code_digest` is a hash of the dataset's code.
    """

    def __init__(self, path: Path, identity: dict[str, str], code_digest: str) -> None:
        self._path = path
        self._identity = identity
        self._code_digest = code_digest
        self._database: optuna.storages.RDBStorage | None = None
        try:
            super().__init__()
        except BaseException:
            self.close()
            raise

    def _open(self) -> optuna.Study:
        """Returns the file's study of the dataset's present code. A missing file or study is created."""
        if not self._path.exists() or self._path.stat().st_size == 0:
            self._create()
        self._database = _optuna_storage(self._path)
        study = self._load()
        self._refuse_unless_comparable(study)
        # A study without a digest cannot show what code it timed, and is taken to have timed this code.
        saved_digest = study.user_attrs.get("code", self._code_digest)
        if saved_digest != self._code_digest:
            self._swap_for_this_code(saved_digest)
            study = self._load()
        self._describe(study)
        self._migrate()
        return study

    def _load(self) -> optuna.Study:
        """Returns the file's current study, which is created if the file has none."""
        return optuna.create_study(storage=self._database, study_name=NAME, load_if_exists=True)

    def _create(self) -> None:
        """Creates the study file, in a way that is safe if two tunings do so at once.

        It builds an empty study in a temporary file, and copies that in while it holds the database's lock.
        """
        draft = self._path.with_name(f".loadertune-{secrets.token_hex(4)}.tmp")
        try:
            storage = _optuna_storage(draft)
            try:
                self._describe(optuna.create_study(storage=storage, study_name=NAME))
            finally:
                _close(storage)
            with _connection(self._path) as database, _connection(draft) as made:
                database.execute("BEGIN EXCLUSIVE")
                if database.execute("SELECT name FROM sqlite_master").fetchone():
                    return  # Another tuning has created the study meanwhile.
                _begin, *statements, _commit = made.iterdump()
                for statement in statements:
                    database.execute(statement)
        finally:
            draft.unlink(missing_ok=True)

    def _describe(self, study: optuna.Study) -> None:
        """Saves the format version, the machine and workload, and the code's hash in the study."""
        study.set_user_attr("schema", STUDY_SCHEMA)
        study.set_user_attr("identity", self._identity)
        study.set_user_attr("code", self._code_digest)

    def _refuse_unless_comparable(self, study: optuna.Study) -> None:
        """Raises an error if the study was saved by a newer release, or for another machine or workload."""
        if study.user_attrs.get("schema", STUDY_SCHEMA) > STUDY_SCHEMA:
            raise LoadertuneError(
                f"{self._path} was saved by a newer loadertune. Upgrade, or give --study a new file name."
            )
        saved = dict(study.user_attrs.get("identity", {}))
        if ARGUMENTS in saved:  # The first release saved more digits of the same hash.
            saved[ARGUMENTS] = saved[ARGUMENTS][:HASH_DIGITS]
        differences = ""
        for name, value in self._identity.items():
            if name in saved and saved[name] != value:
                differences += f"  {name}: {saved[name]} there, {value} here\n"
        if differences:
            raise LoadertuneError(
                f"{self._path} holds a study of another machine or workload:\n{differences}{_NEW_NAME}"
            )

    def _swap_for_this_code(self, saved_digest: str) -> None:
        """Sets aside the study that timed an earlier version of the dataset's code, by renaming it.

        If the file has a study of the present code that was set aside before, that becomes the current one.
        """
        self.set_aside_as = f"{NAME}-{saved_digest}"
        logger.debug("The dataset's code has changed, so the study is set aside as %s.", self.set_aside_as)
        rename = "UPDATE studies SET study_name = ? WHERE study_name = ?"
        with _connection(self._path) as database:
            database.execute(rename, (self.set_aside_as, NAME))
            database.execute(rename, (NAME, f"{NAME}-{self._code_digest}"))

    def _migrate(self) -> None:
        """Adds the prefix `grid_` to the parameters of TPE and grid trials that the first release saved.

        Those trials used today's parameter names with other ranges, and Optuna refuses to mix the two.
        """
        with _connection(self._path) as database:
            database.execute(
                "UPDATE trial_params SET param_name = 'grid_' || param_name WHERE param_name NOT LIKE 'grid%'"
                " AND trial_id IN (SELECT trial_id FROM trial_params JOIN trials USING (trial_id)"
                " JOIN studies USING (study_id) WHERE param_name = 'worker_rung' AND study_name = ?)",
                (NAME,),
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Silences Optuna inside the `with` block, and turns any SQLite error into a message for the user.

        SQLAlchemy and Optuna each wrap such an error in their own, so the chain of causes is searched.
        """
        try:
            with super().in_use():
                yield
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, sqlite3.Error):
                cause = cause.__cause__ or cause.__context__
            if cause is None:
                raise
            raise _unwritable(self._path, cause) from None

    def mark_eligible(self, allows: Filter) -> None:
        """Marks trials of ruled-out settings as pruned, so that `best_params` never names unsafe settings.

        A check may rule settings out after their trial has finished. Optuna has no call to change a finished
        trial, so this writes to the database directly.
        """
        changes = []
        for saved, trial in self._trials_with_timings():
            if saved.value is not None:
                is_eligible = trial.ok and not trial.pruned and allows(trial.settings)
                state = "COMPLETE" if is_eligible else "PRUNED"
                changes.append((state, saved.number, NAME))
        with self.in_use(), _connection(self._path) as database:
            database.executemany(
                "UPDATE trials SET state = ? WHERE number = ?"
                " AND study_id = (SELECT study_id FROM studies WHERE study_name = ?)",
                changes,
            )

    def close(self) -> None:
        if self._database:
            _close(self._database)


def check_is_study(path: Path) -> None:
    """Raises an error if the path exists and is neither an empty file nor a writable Optuna study.

    Optuna would otherwise add its tables to any database that it is pointed at.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise _unwritable(path, "it is not a plain file")
    if not os.access(path, os.R_OK | os.W_OK):
        raise _unwritable(path, "it is read-only")
    if path.stat().st_size == 0:
        return
    try:
        with _connection(path) as database:
            rows = database.execute("SELECT name FROM sqlite_master")
            tables = {name for (name,) in rows}
    except sqlite3.Error:
        tables = set()
    if not _OPTUNAS_TABLES.issubset(tables):
        raise LoadertuneError(f"{path} is not an Optuna study, and was left as it is. {_NEW_NAME}")


def _unwritable(path: Path, why: object) -> LoadertuneError:
    """Returns the error that tells the user why the study file cannot be written, and what to do."""
    return LoadertuneError(f"--study cannot write to {path}: {why}. Copy it, or give a new file name.")


def _optuna_storage(path: Path) -> optuna.storages.RDBStorage:
    """Returns Optuna's storage for this SQLite file.

    The file is opened by its path, since a URL cannot hold every name that a file can have.
    """

    def connect() -> sqlite3.Connection:
        return sqlite3.connect(path, timeout=_LOCK_SECONDS)

    return optuna.storages.RDBStorage(
        f"sqlite:///{quote(path.name)}",
        engine_kwargs={"creator": connect},
    )


def _close(storage: optuna.storages.RDBStorage) -> None:
    """Closes Optuna's connections to the SQLite file."""
    storage.remove_session()
    storage.engine.dispose()


@contextlib.contextmanager
def _connection(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file for one transaction."""
    with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as database, database:
        yield database
