"""`loadertune run`: a first look at the script, the tuning, and the files that it touched."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.model.finding import Finding
from loadertune.model.messages import Refused, Scout
from loadertune.model.options import Options
from loadertune.model.privacy import scrub, secrets_of
from loadertune.model.result import Result
from loadertune.model.target import Script, Training
from loadertune.model.trial import Failure
from loadertune.model.units import listed
from loadertune.runner.crew import LocalCrew
from loadertune.runner.watchdog import Patience
from loadertune.search.bench import Listener
from loadertune.system import journal
from loadertune.tuning import pipeline

_GRACE_SECONDS = 60.0  # the host keeps the deadline itself, unless native code holds it up
_MOST_SCANNED = 20_000
_MOST_LISTED = 12


def run(options: Options, script: Script, listener: Listener, crew: LocalCrew) -> Result:
    script = replace(script, began=time.time())
    try:
        training = scout(script, listener, crew)
        result = pipeline.run(replace(options, target=replace(script, training=training)), listener, crew)
    except LoadertuneError as error:
        said = [str(error), *(finding.message for finding in _files(script, options, crew.folder))]
        raise LoadertuneError("\n".join(said), error.exit_code) from None
    secrets = secrets_of([script], os.environ)
    files = [replace(f, message=scrub(f.message, secrets)) for f in _files(script, options, crew.folder)]
    return replace(result, findings=(*result.findings, *files))


def scout(script: Script, listener: Listener, crew: LocalCrew) -> Training:
    listener.doing(
        f"Running {script.name} up to its first steps" if script.measures_step else f"Running {script.name}"
    )
    host = crew.start()
    answer = host.ask(Scout(script), Patience(time.monotonic() + script.deadline_seconds + _GRACE_SECONDS))
    host.stop()
    if isinstance(answer, Refused):
        raise LoadertuneError(answer.message)
    if isinstance(answer, Failure):
        late = replace(answer, message="--deadline passed") if answer.code == "out-of-time" else answer
        raise LoadertuneError(late.told(f"While running {script.name}"))
    assert isinstance(answer, Training)
    return answer


def _files(script: Script, options: Options, folder: Path) -> Iterator[Finding]:
    entries = journal.read(folder)
    for path in sorted((path for what, path in entries if what == "folder"), reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(path)  # only if it is still empty: the real run may insist on making it
    written = {path for what, path in entries if what == "written" and os.path.isfile(path)}
    # By native code, or by child processes:
    written |= {
        path for path in _changed_since(script.began) if not Path(path).is_relative_to(folder.resolve())
    }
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
