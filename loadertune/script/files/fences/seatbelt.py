"""Denies writes on macOS, through a profile for its `sandbox-exec`.

The profile refuses every write, and then makes exceptions, of which the last that matches wins. So that a
script can still make its outputs, some folders are opened: writes in them are allowed, and then denied again
for each name that they hold already. A profile's size is limited, so only the nearest folders are opened.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable

from loadertune.script.files.plan import Plan, innermost

PROGRAM = "/usr/bin/sandbox-exec"
_MOST_NAMES_IN_A_FOLDER = 400
_MOST_CHARACTERS = 40_000  # A compiled profile must stay under 64 KB.
_CHARACTERS_A_RULE = 16


def folders_to_open(roots: Iterable[str], skipped: list[str]) -> list[str]:
    """Return the folders in which macOS's sandbox will let the script create new files.

    The sandbox's profile must name every existing entry of such a folder to protect it, and has limited room.
    So the roots come first, and then the folders below them, nearest first. Folders inside `skipped` are left
    out.
    """
    opened: list[str] = []
    room = _MOST_CHARACTERS
    waiting = list(roots)
    for folder in waiting:  # The list grows as it is read.
        if folder in opened or innermost(folder, skipped):
            continue
        entries = _entries(folder)
        if entries is None:
            continue
        cost = sum(len(path) + _CHARACTERS_A_RULE for path in (folder, *entries))
        if cost <= room:
            room -= cost
            opened.append(folder)
            waiting += [path for path in entries if _is_worth_opening(path)]
    return opened


def _is_worth_opening(path: str) -> bool:
    """Return True for a real folder other than `.git`, in which a script might make its outputs."""
    is_a_folder = os.path.isdir(path) and not os.path.islink(path)
    return is_a_folder and os.path.basename(path) != ".git"


def _entries(folder: str) -> list[str] | None:
    """Return the sorted paths in a folder, or None if they cannot all be named in a profile."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        paths = [entry.path for entry in itertools.islice(listing, _MOST_NAMES_IN_A_FOLDER + 1)]
        is_printable = all(path.isprintable() for path in (folder, *paths))
        if len(paths) <= _MOST_NAMES_IN_A_FOLDER and is_printable:
            return sorted(paths)
    return None


def profile(plan: Plan) -> str:
    """Return the text of a `sandbox-exec` profile that keeps a script from changing the user's files.

    It allows only new names in the plan's `open_folders`, and writes to /dev and to its `writable` paths.
    """
    # Everything but writing is allowed, since a stricter profile hides the GPU and breaks semaphores.
    rules = ["(version 1)", "(allow default)", "(deny file-write*)"]
    for folder in sorted(plan.open_folders):  # A folder comes before those inside it.
        entries = _entries(folder)
        if entries is not None:
            preexisting = [_filter("literal", folder)]
            preexisting += [_filter("subpath", path) for path in entries]
            denied = " ".join(preexisting)
            rules.append(f"(allow file-write* {_filter('subpath', folder)})")
            rules.append(f"(deny file-write* {denied})")
    for path in ("/dev", *plan.writable):
        rules.append(f"(allow file-write* {_filter('subpath', path)})")
    return "\n".join(rules)


def _filter(kind: str, path: str) -> str:
    """Return a profile's filter for a path, such as `(subpath "/data")`, with the path escaped."""
    escaped = path.replace("\\", "\\\\").replace('"', '\\"')
    return f'({kind} "{escaped}")'
