"""Saves and reads result files. Reading parses JSON and checks it: nothing in a file is ever run."""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.model.codec import decode, encode
from loadertune.model.result import SCHEMA, Choice, Result
from loadertune.model.snippet import snippet_for
from loadertune.model.units import format_bytes

LARGEST_FILE = 32 << 20


def check_writable(path: Path, option: str) -> None:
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


def check_distinct(paths: Mapping[str, str | os.PathLike[str] | None]) -> None:
    seen: dict[Path, str] = {}
    for role, path in paths.items():
        if path is not None and (other := seen.setdefault(Path(path).resolve(), role)) != role:
            raise LoadertuneError(f"{role} would overwrite {other}: both are {path}. Give it another name.")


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


def save(result: Result, path: Path) -> None:
    write_atomically(path, json.dumps(encode(result), indent=1) + "\n")


def load(path: Path) -> Result:
    document = _parse(path)
    if not isinstance(document, dict) or type(document.get("schema")) is not int:
        raise LoadertuneError(f"{path} is JSON, but not a loadertune result. Make one with --output.")
    if document["schema"] > SCHEMA:
        raise LoadertuneError(
            f"{path} was saved by a newer loadertune (schema {document['schema']}; this one reads up to"
            f" {SCHEMA}). Upgrade to read it."
        )
    try:
        result = decode(Result, document)
    except ValueError as error:
        raise LoadertuneError(f"{path} is damaged, or not a loadertune result: {error}.") from None

    def rebuilt(choice: Choice) -> Choice:
        return replace(
            choice, kwargs=choice.settings.keywords, snippet=snippet_for(choice.settings, result.workload)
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
