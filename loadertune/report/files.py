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
from loadertune.report.older_results import with_keywords_only
from loadertune.results import SCHEMA, Choice, Result
from loadertune.results.codec import decode, encode, migrate_result
from loadertune.units import format_bytes

LARGEST_FILE = 32 << 20
_LARGEST_NUMBER = 1e30  # also rules out NaN and infinity, which json accepts
_MOST_LOADERS = 256
T = TypeVar("T")


def _check_writable(path: Path, option: str) -> None:
    if path.is_dir():
        raise LoadertuneError(f"{option} needs a file name, and {path} is a folder.")
    try:
        if _is_plain(path):
            draft = _draft_of(path.resolve())
            draft.touch()
            draft.unlink()
    except OSError as error:
        why = error.strerror if path.parent.is_dir() else "it does not exist"
        raise LoadertuneError(f"{option}: cannot write in {path.parent}: {why}. Choose another.") from None


def check_outputs(outputs: Mapping[str, str | os.PathLike[str] | None], inputs: Iterable[Path] = ()) -> None:
    """Before the work starts, so that none of it is lost. `outputs` has the path given for each option."""
    seen = {path.resolve(): "the input" for path in inputs}
    for option, path in outputs.items():
        if path is not None:
            if (other := seen.setdefault(Path(path).resolve(), option)) != option:
                raise LoadertuneError(
                    f"{option} would overwrite {other}: both are {path}. Give it another name."
                )
            _check_writable(Path(path), option)


def _is_plain(path: Path) -> bool:
    """Renaming over a device or a pipe would replace it."""
    return path.is_file() or not path.exists()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".loadertune-{secrets.token_hex(4)}.tmp")


def write_atomically(path: Path, text: str) -> None:
    write_together({path: text.encode(errors="backslashreplace")})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are safely on the disk."""
    drafts = {path: _draft_of(path.resolve()) for path in contents if _is_plain(path)}
    try:
        for path, content in contents.items():
            with drafts.get(path, path).open("wb") as file:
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
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()


def save(result: object, path: Path) -> None:
    write_atomically(path, json.dumps(encode(result), indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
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
    if not abs(number := float(text)) < _LARGEST_NUMBER:
        raise ValueError(f"{text:.20} is no measurement")
    return int(text) if text.lstrip("-").isdigit() else number


def _unreadable(path: Path, why: object) -> LoadertuneError:
    cause = f"{path} is damaged, or not a loadertune result: {why!s:.200}"
    return LoadertuneError(f"{cause}. Copy it again, or make one with --output.")


def decoded(kind: type[T], newest_schema: int, document: dict[str, Any], path: Path) -> T:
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
    """Returns the command that saved this file, unless it holds a tuning."""
    kind = document.get("kind")
    return str(kind) if kind in ("check", "handoff") else None


def load(path: Path, document: dict[str, Any] | None = None) -> Result:
    """Give the `document` if it has been read already. Snippets are written anew, never taken from it."""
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
        result = replace(_with_new_snippets(result), other_loaders=others)
        return with_whole_snippet(with_keywords_only(result))
    except ValueError as error:
        raise _unreadable(path, error) from None


def _with_new_snippets(result: Result) -> Result:
    def rebuilt(choice: Choice) -> Choice:
        if unknown := set(choice.settings.remedies) - set(REMEDIES):
            raise ValueError(f"this release has no remedies such as {min(unknown)}")
        return choice_of(choice.settings, result.workload, choice.projected_seconds)

    validate_traits(result.workload)
    return replace(
        result,
        baseline=rebuilt(result.baseline),
        recommendation=rebuilt(result.recommendation),
        keywords_only=rebuilt(result.keywords_only) if result.keywords_only else None,
    )
