"""`loadertune run`: a first look at the script, the tuning, and the files that it touched."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.execution.supervisor.launcher import LocalLauncher, answer_or_raise
from loadertune.execution.supervisor.output import Echo
from loadertune.model.messages import FindLoader
from loadertune.model.options import Options
from loadertune.model.privacy import scrub, secrets_of
from loadertune.model.target import Script, TrainingLoader
from loadertune.model.units import listed
from loadertune.results import Failure, Finding, Result
from loadertune.script import journal
from loadertune.search.bench import Listener
from loadertune.tuning import pipeline

SERVER = "loadertune.script.server"
_GRACE_SECONDS = 60.0  # the trial process keeps the deadline itself, unless native code holds it up
_MOST_SCANNED = 20_000
_MOST_LISTED = 12


def run(options: Options, listener: Listener, echo: Echo | None) -> Result:
    assert isinstance(options.target, Script)
    with contextlib.closing(LocalLauncher(echo, server=SERVER)) as launcher:
        return _run(options, replace(options.target, began=time.time()), listener, launcher)


def _run(options: Options, script: Script, listener: Listener, launcher: LocalLauncher) -> Result:
    try:
        training = find_loader(script, listener, launcher)
        result = pipeline.run(replace(options, target=replace(script, training=training)), listener, launcher)
    except LoadertuneError as error:
        said = [str(error), *(finding.message for finding in _files(script, options, launcher.folder))]
        raise LoadertuneError("\n".join(said), error.exit_code) from None
    secrets = secrets_of([script], os.environ)
    files = [replace(f, message=scrub(f.message, secrets)) for f in _files(script, options, launcher.folder)]
    return replace(result, findings=(*result.findings, *files))


def find_loader(script: Script, listener: Listener, launcher: LocalLauncher) -> TrainingLoader:
    listener.doing(f"Running {script.name}{' up to its first steps' * script.measures_step}")
    process = launcher.start()
    answer = process.ask(FindLoader(script), time.monotonic() + script.deadline_seconds + _GRACE_SECONDS)
    process.stop()
    if isinstance(answer, Failure) and answer.code == "out-of-time":
        answer = replace(answer, message="--deadline passed")
    return answer_or_raise(answer, f"While running {script.name}")


def _files(script: Script, options: Options, folder: Path) -> Iterator[Finding]:
    entries = journal.read(folder)
    for path in sorted((path for what, path in entries if what == "folder"), reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(path)  # only if it is still empty: the real run may insist on making it
    written = {path for what, path in entries if what == "written" and os.path.isfile(path)}
    # By native code, or by child processes:
    written |= {p for p in _changed_since(script.began) if not Path(p).is_relative_to(folder.resolve())}
    written -= {str(options.study.resolve())} if options.study else set()
    kept = {path for what, path in entries if what == "kept"}
    here = os.path.join(os.path.realpath(os.curdir), "")

    def names(paths: set[str]) -> str:
        return listed(sorted(path.removeprefix(here) for path in paths), _MOST_LISTED)

    yield Finding("files-written", f"Files written: {names(written)}." if written else "No file was written.")
    if kept:
        yield Finding("files-kept", f"Left as they were, though the script wrote to them: {names(kept)}.")


def _changed_since(began: float) -> Iterator[str]:
    """Under the current folder, nearest first, as far as is quick."""
    own_output = [os.fstat(descriptor) for descriptor in (1, 2)]
    folders, scanned = [os.path.realpath(os.curdir)], 0
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in itertools.islice(entries, _MOST_SCANNED // 10):
                    scanned += 1
                    status = entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders += [] if entry.name.startswith((".", "__pycache__")) else [entry.path]
                    elif began <= status.st_mtime <= time.time() and not any(
                        os.path.samestat(status, o) for o in own_output
                    ):
                        yield entry.path
        except OSError:
            continue
        if scanned > _MOST_SCANNED:
            return
