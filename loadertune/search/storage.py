"""--study FILE: trials kept in Optuna's SQLite storage as they finish."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import optuna
from optuna.trial import TrialState

from loadertune.errors import LoadertuneError
from loadertune.model.codec import decode
from loadertune.model.machine import Machine
from loadertune.model.options import Options
from loadertune.model.result import SCHEMA
from loadertune.model.trial import Trial
from loadertune.model.workload import Workload

NAME = "loadertune"


def identity(options: Options, workload: Workload, machine: Machine) -> dict[str, str]:
    """What must be the same for old timings to still hold."""
    facts = {
        "target": workload.target,
        # A slow hash, since the hidden arguments may hold a password.
        "the target's arguments (hashed)": hashlib.pbkdf2_hmac(
            "sha256", str(options.target).encode(), b"study", 100_000
        ).hex()[:8],
        "samples": workload.samples,
        "--batch-size": workload.batch_size,
        "--collate-fn": workload.collate_fn,
        "shuffling": workload.shuffled,
        "--epochs": options.epochs,
        "--batches": options.batches,
        "--step-time": workload.step_seconds,
        "--like": options.like,
        "--ranks": options.ranks,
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
    if not path.exists() or not path.stat().st_size:
        return
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    except sqlite3.Error:
        tables = {"unreadable"}
    if tables and "studies" not in tables:
        raise LoadertuneError(
            f"{path} is not an Optuna study, and was left as it is. Give --study a new file name."
        )


@contextlib.contextmanager
def open_study(path: Path, ours: dict[str, str]) -> Iterator[tuple[optuna.Study, list[Trial]]]:
    """The study, and the trials that it holds already."""
    storage = optuna.storages.RDBStorage(
        f"sqlite:///{quote(path.name)}", engine_kwargs={"creator": lambda: sqlite3.connect(path, timeout=30)}
    )
    try:
        study = optuna.create_study(storage=storage, study_name=NAME, load_if_exists=True)
        _claim(study, path, ours)
        trials = []
        for saved in study.get_trials(deepcopy=False):
            if saved.state == TrialState.RUNNING:
                study.tell(saved.number, state=TrialState.FAIL)  # its run was killed
            if "trial" in saved.user_attrs:
                trials.append(decode(Trial, saved.user_attrs["trial"]))
        yield study, [trial for trial in trials if trial.ok]  # a failure's cause may have been fixed since
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _claim(study: optuna.Study, path: Path, ours: dict[str, str]) -> None:
    if study.user_attrs.get("schema", SCHEMA) > SCHEMA:
        raise LoadertuneError(
            f"{path} was saved by a newer loadertune. Upgrade, or give --study a new file name."
        )
    theirs = study.user_attrs.get("identity", ours)
    differences = [
        f"  {name}: {theirs[name]} there, {value} here"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
    if differences:
        raise LoadertuneError(
            "\n".join(
                [
                    f"{path} holds a study of another machine or workload:",
                    *differences,
                    "Give --study a new file name.",
                ]
            )
        )
    study.set_user_attr("schema", SCHEMA)
    study.set_user_attr("identity", ours)
