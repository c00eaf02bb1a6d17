"""Resolves, lists and compares paths."""

import os
from collections.abc import Iterator
from typing import Any


def real_path(file: Any, follow: bool = True) -> str | None:
    """Returns None for a descriptor or a buffer."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    return resolved(os.fsdecode(file), follow)


def resolved(path: str, follow: bool) -> str:
    """Resolves the links among the path's folders. With `follow`, it also resolves its last name."""
    folder, name = os.path.split(path)
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def everything_in(path: str) -> Iterator[str]:
    yield path
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def marks_of(path: str) -> list[int]:
    """Returns what changes whenever the file is written or replaced, or nothing if there is no file."""
    try:
        status = os.lstat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]
