"""Saves and reads result files. Reading parses JSON and checks it: nothing in a file is ever run."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from loadertune.answer.snippet import choice_of, with_whole_snippet
from loadertune.errors import LoadertuneError
from loadertune.frameworks import FRAMEWORKS
from loadertune.remedies import REMEDIES, validate_traits
from loadertune.report.older_results import with_keywords_only, with_the_saved_pinning
from loadertune.results import SCHEMA, Choice, Result
from loadertune.results.codec import decode, encode, migrate_result
from loadertune.units import format_bytes

LARGEST_FILE = 32 << 20
_LARGEST_NUMBER = 1e30  # This limit also rejects NaN and infinity, which the json module accepts.
_MOST_LOADERS = 256
T = TypeVar("T")


def _check_writable(path: Path, option: str) -> None:
    """Raise an error that names `option` unless a file can be saved at this path.

    It tests that by creating and deleting a temporary file in the same folder.
    """
    if path.is_dir():
        raise LoadertuneError(f"{option} needs a file name, and {path} is a folder.")
    try:
        if _can_be_replaced(path):
            draft = _draft_of(path.resolve())
            draft.touch()
            draft.unlink()
    except OSError as error:
        why = error.strerror if path.parent.is_dir() else "it does not exist"
        raise LoadertuneError(f"{option}: cannot write in {path.parent}: {why}. Choose another.") from None


def check_outputs(outputs: Mapping[str, str | os.PathLike[str] | None], inputs: Iterable[Path] = ()) -> None:
    """Raise an error if an output file cannot be written, or would overwrite an input or another output.

    Call this before the tuning starts, so that a bad path does not lose its result. `outputs` maps each
    option, such as "--html", to the path that it was given, or to None.
    """
    users = {path.resolve(): "the input" for path in inputs}
    for option, path in outputs.items():
        if path is None:
            continue
        first_user = users.setdefault(Path(path).resolve(), option)
        if first_user != option:
            raise LoadertuneError(
                f"{option} would overwrite {first_user}: both are {path}. Give it another name."
            )
        _check_writable(Path(path), option)


def _can_be_replaced(path: Path) -> bool:
    """Return True if the path is a regular file or is unused, so that a file may be renamed to it.

    A device or a pipe must be written directly, because renaming a file over it would replace it.
    """
    return path.is_file() or not path.exists()


def _draft_of(path: Path) -> Path:
    """Return a random name for a temporary file in the same folder as this path."""
    return path.with_name(f".loadertune-{secrets.token_hex(4)}.tmp")


def write_atomically(path: Path, text: str) -> None:
    """Save the text so that the file has either its old contents or all of the new ones."""
    write_together({path: text.encode(errors="backslashreplace")})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Save several files, and replace none of them until all are safely on the disk.

    Each is written to a temporary file, which is then renamed. A device or a pipe is written directly.
    """
    drafts = {path: _draft_of(path.resolve()) for path in contents if _can_be_replaced(path)}
    try:
        for path, content in contents.items():
            destination = drafts.get(path, path)
            with destination.open("wb") as file:
                file.write(content)
                file.flush()
                if path in drafts:
                    os.fsync(file.fileno())
            if path in drafts and path.exists():
                shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise LoadertuneError(f"Could not save {path}: {error.strerror}.") from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def save(result: object, path: Path) -> None:
    """Save a result of any command as JSON, atomically."""
    write_atomically(path, json.dumps(encode(result), indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a result file, or raise an error that says what is wrong with the file."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if content.startswith(b"SQLite"):
            raise LoadertuneError(
                f"{path} is a database, not a result. If it is a study, give it to --study."
            )
        if len(content) > LARGEST_FILE:
            raise ValueError(f"it is over {format_bytes(LARGEST_FILE)}")
        document = json.loads(content, parse_int=_number, parse_float=_number, parse_constant=_number)
        if not isinstance(document, dict) or type(document.get("schema")) is not int:
            raise ValueError("it has no schema")
    except OSError as error:
        raise LoadertuneError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, error) from None
    return document


def _number(text: str) -> float:
    """Parse a JSON number. Raise ValueError for NaN, infinity or a value too large to be a measurement."""
    number = float(text)
    is_plausible = abs(number) < _LARGEST_NUMBER  # This is False for NaN too.
    if not is_plausible:
        raise ValueError(f"{text:.20} is no measurement")
    if text.lstrip("-").isdigit():
        return int(text)
    return number


def _unreadable(path: Path, why: object) -> LoadertuneError:
    """Return the error for a file that is not a valid result. `why` is cut to 200 characters."""
    cause = f"{path} is damaged, or not a loadertune result: {why!s:.200}"
    return LoadertuneError(f"{cause}. Copy it again, or make one with --output.")


def decoded(kind: type[T], newest_schema: int, document: dict[str, Any], path: Path) -> T:
    """Convert a file's JSON to the dataclass `kind`. Raise an error if it is too new or is invalid."""
    if document["schema"] > newest_schema:
        raise LoadertuneError(
            f"{path} was saved by a newer loadertune (schema {document['schema']}; this one reads up to"
            f" {newest_schema}). Upgrade to read it."
        )
    try:
        return decode(kind, document)
    except ValueError as error:
        raise _unreadable(path, error) from None


def other_command_of(document: dict[str, Any]) -> str | None:
    """Return "check" or "handoff" if that command saved this file, or None if the file holds a tuning."""
    kind = document.get("kind")
    if kind in ("check", "handoff"):
        return str(kind)
    return None


def load(path: Path, document: dict[str, Any] | None = None) -> Result:
    """Load a tuning's result file, from this release or an earlier one.

    Pass `document` if the file's JSON has been read already. The code snippets are generated again from the
    saved settings, so code that somebody put into the file is never shown or run.
    """
    document = document or read_json(path)
    command = other_command_of(document)
    if command:
        raise LoadertuneError(
            f"{path} is from `loadertune {command}`, not from a tuning. Print it with: loadertune show"
        )
    saved_workload = migrate_result(document)
    for framework in FRAMEWORKS:
        framework.migrate(saved_workload)
    result = decoded(Result, SCHEMA, document, path)

    try:
        if any(other.other_loaders for other in result.other_loaders):
            raise ValueError("its loaders have loaders")
        if len(result.other_loaders) > _MOST_LOADERS:
            raise ValueError(f"it has over {_MOST_LOADERS} loaders")
        others = tuple(map(_with_new_snippets, result.other_loaders))
        rebuilt = replace(_with_new_snippets(result), other_loaders=others)
        rebuilt = with_whole_snippet(with_keywords_only(rebuilt))
        return with_the_saved_pinning(rebuilt, saved=result)
    except ValueError as error:
        raise _unreadable(path, error) from None


def _with_new_snippets(result: Result) -> Result:
    """Return one loader's result with its keywords and code generated again from the saved settings.

    A result file may be a stranger's, so the code in it is never used. Raises ValueError if the settings name
    extra code (a remedy) that this release lacks.
    """

    def rebuilt(choice: Choice) -> Choice:
        unknown = set(choice.settings.remedies) - set(REMEDIES)
        if unknown:
            raise ValueError(f"this release has no remedies such as {min(unknown)}")
        return choice_of(choice.settings, result.workload, choice.projected_seconds)

    validate_traits(result.workload)
    baseline = rebuilt(result.baseline)
    recommendation = rebuilt(result.recommendation)
    keywords_only = None
    if result.keywords_only:
        keywords_only = rebuilt(result.keywords_only)
    return replace(result, baseline=baseline, recommendation=recommendation, keywords_only=keywords_only)
