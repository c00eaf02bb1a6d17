"""Resolves, lists and compares paths."""

import os
from collections.abc import Iterator
from typing import Any


def real_path(file: Any, follow: bool = True) -> str | None:
    """Return the absolute path of a file with its links resolved, or None for a descriptor or a buffer.

    Without `follow`, a link that is the path's last name is not resolved.
    """
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    return resolved(os.fsdecode(file), follow)


def resolved(path: str, follow: bool) -> str:
    """Return a path with the links among its folders resolved, and with `follow`, its last name too."""
    folder, name = os.path.split(path)
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def everything_in(path: str) -> Iterator[str]:
    """Yield a path and, if it is a real folder and not a link, every path below it."""
    yield path
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            for name in (*folders, *files):
                yield os.path.join(folder, name)


def fingerprint_of(path: str) -> list[int]:
    """Return a file's inode, size and modification time, or an empty list if there is no such file.

    The result changes whenever the file is written or replaced.
    """
    try:
        status = os.lstat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]
