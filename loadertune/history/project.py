"""Tells one project from another, so that neither is given the other's answer.

A project is first of all the folder in which the command was run, because a result names its source files
from there. That keeps apart clones and nested repositories, and needs no repository at all.

The path is not enough, though. Many containers keep their project in `/app`, and a folder may be deleted and
used again. So a project also has a short hash of each line of the code that was tuned. A folder still holds
that project while most of those lines are there, which lets the project outlast ordinary edits.
"""

import os
import sys
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# A folder holds the same project while this share of the tuned lines is still in its files.
_LEAST_SHARE_OF_LINES = 0.5
# Imports, comments and short lines such as `else:` are much the same in every project.
_COMMON_BEGINNINGS = (b"import ", b"from ", b"#", b"if __name__", b"def __")
_SHORTEST_TELLING_LINE = 12
# A line's hash has only these 16 bits, which are too few to confirm a guess at a password in that line.
_HASH_MASK = 0xFFFF


@dataclass(frozen=True)
class Project:
    """A folder, and the code that was in it when it was tuned."""

    folder: str  # This is a real path, with no link in it.
    line_hashes: dict[str, frozenset[int]]  # These are keyed by the path of each tuned source file.

    def is_here(self) -> bool:
        """Return True if the current folder is this project's, and still has most of the tuned code.

        The path alone is not enough, since another project may now be in the same folder, as in a container's
        /app.
        """
        if self.folder != current_folder():
            return False
        lines_then = 0
        lines_still_there = 0
        for path, hashes in self.line_hashes.items():
            lines_then += len(hashes)
            lines_still_there += len(hashes & _line_hashes_of(path))
        return lines_still_there >= _LEAST_SHARE_OF_LINES * lines_then

    def has_the_same_code_as(self, other: "Project") -> bool:
        """Return True if no file that both tunings recorded was edited between them."""
        in_both = self.line_hashes.keys() & other.line_hashes.keys()
        return all(self.line_hashes[path] == other.line_hashes[path] for path in in_both)


def this_project(source_files: Iterable[str]) -> Project:
    """Describe the project in the current folder by these files of its code."""
    line_hashes = {}
    for name in source_files:
        path = real_path(name)
        line_hashes[path] = _line_hashes_of(path)
    return Project(current_folder(), line_hashes)


def current_folder() -> str:
    """Return the current folder in the form that a project records, or "" if it has been deleted."""
    try:
        return real_path(os.curdir)
    except OSError:
        return ""


def real_path(name: str | Path) -> str:
    """Return the one spelling of a path that is the same through any link, and in any case on Windows."""
    return os.path.normcase(os.path.realpath(name))


def file_of_module(module: str, file_in_a_package: str) -> str | None:
    """Return a module's source file without importing it, or None if there is no such file.

    If the module is a package, `file_in_a_package` says which of its files is meant, such as "__main__.py".
    """
    parts = module.split(".")
    for folder in (os.curdir, *sys.path):
        stem = os.path.join(folder, *parts)
        for candidate in (os.path.join(stem, file_in_a_package), f"{stem}.py"):
            if os.path.isfile(candidate):
                return real_path(candidate)
    return None


def _line_hashes_of(path: str) -> frozenset[int]:
    """Return a hash of each line that tells this file from other projects' files. A missing file has none."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return frozenset()
    hashes = set()
    for indented_line in content.splitlines():
        line = indented_line.strip()
        if len(line) >= _SHORTEST_TELLING_LINE and not line.startswith(_COMMON_BEGINNINGS):
            hashes.add(zlib.crc32(line) & _HASH_MASK)
    return frozenset(hashes)
