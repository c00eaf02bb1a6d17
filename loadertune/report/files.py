"""Saves and reads result files. Reading parses JSON and checks it: nothing in a file is ever run."""

import json
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from loadertune.errors import LoadertuneError
from loadertune.model.codec import decode, encode
from loadertune.model.result import SCHEMA, Choice, Result
from loadertune.model.snippet import keywords_for, snippet_for
from loadertune.model.units import format_bytes

LARGEST_FILE = 32 << 20
T = TypeVar("T")


def _check_writable(path: Path, option: str) -> None:
    if path.is_dir():
        raise LoadertuneError(f"{option} needs a file name, and {path} is a folder.")
    if not path.parent.is_dir():
        raise LoadertuneError(
            f"{option}: the folder {path.parent} does not exist. Create it, or choose another."
        )
    try:
        if _is_plain(path):
            draft = _draft_of(path.resolve())
            draft.touch()
            draft.unlink()
    except OSError as error:
        raise LoadertuneError(
            f"{option}: cannot write in {path.parent} ({error.strerror}). Choose another folder."
        ) from None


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
    content = text.encode(errors="backslashreplace")
    draft = _draft_of(path.resolve())
    try:
        if not _is_plain(path):
            path.write_bytes(content)
            return
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path.resolve())
    except OSError as error:
        raise LoadertuneError(f"Could not save {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def save(result: object, path: Path) -> None:
    write_atomically(path, json.dumps(encode(result), indent=1) + "\n")


def kind_of(path: Path) -> object:
    """A tuning's file names none."""
    document = _parse(path)
    return document.get("kind") if isinstance(document, dict) else None


def read(kind: type[T], newest_schema: int, path: Path) -> T:
    document = _parse(path)
    if not isinstance(document, dict) or type(document.get("schema")) is not int:
        raise LoadertuneError(f"{path} is JSON, but not a loadertune result. Make one with --output.")
    if kind is Result and document.get("kind") == "handoff":
        raise LoadertuneError(
            f"{path} is from `loadertune handoff`, not from a tuning. Print it with: loadertune show"
        )
    if document["schema"] > newest_schema:
        raise LoadertuneError(
            f"{path} was saved by a newer loadertune (schema {document['schema']}; this one reads up to"
            f" {newest_schema}). Upgrade to read it."
        )
    try:
        return decode(kind, document)
    except ValueError as error:
        raise LoadertuneError(f"{path} is damaged, or not a loadertune result: {error}.") from None


def load(path: Path) -> Result:
    result = read(Result, SCHEMA, path)

    def rebuilt(choice: Choice) -> Choice:
        settings, workload = choice.settings, result.workload
        return replace(
            choice, kwargs=keywords_for(settings, workload), snippet=snippet_for(settings, workload)
        )

    return replace(result, baseline=rebuilt(result.baseline), recommendation=rebuilt(result.recommendation))


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise LoadertuneError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > LARGEST_FILE:
        raise LoadertuneError(
            f"{path} is too large to be a loadertune result: over {format_bytes(LARGEST_FILE)}."
        )
    encoding = json.detect_encoding(content)  # byte-order marks, UTF-16 and UTF-32
    text = content.decode(encoding, errors="replace").strip(" \t\r\n\x00\x1a\ufeff")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text:
            raise LoadertuneError(f"{path} is empty. Copy it again, or make one with --output.") from None
        if not text.startswith("{") or not isinstance(error, json.JSONDecodeError):
            raise LoadertuneError(
                f"{path} is not a loadertune result: it is not JSON. Make one with --output."
            ) from None
        if text.count("{") > text.count("}"):
            raise LoadertuneError(f"{path} is truncated: it ends in the middle. Copy it again.") from None
        raise LoadertuneError(
            f"{path} is damaged at line {error.lineno}: {error.msg}. Copy it again."
        ) from None
