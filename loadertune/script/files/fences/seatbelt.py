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
    """Returns as many of the roots, and then of the folders below them, as a profile has room for."""
    opened: list[str] = []
    room = _MOST_CHARACTERS
    waiting = list(roots)
    for folder in waiting:
        if folder in opened or innermost(folder, skipped):
            continue
        entries = _entries(folder)
        if entries is None:
            continue
        cost = sum(len(path) + _CHARACTERS_A_RULE for path in (folder, *entries))
        if cost <= room:
            room -= cost
            opened.append(folder)
            waiting += filter(_is_worth_opening, entries)
    return opened


def _is_worth_opening(path: str) -> bool:
    is_a_folder = os.path.isdir(path) and not os.path.islink(path)
    return is_a_folder and os.path.basename(path) != ".git"


def _entries(folder: str) -> list[str] | None:
    """Returns None unless all of them can be named in a profile."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        paths = [entry.path for entry in itertools.islice(listing, _MOST_NAMES_IN_A_FOLDER + 1)]
        if len(paths) <= _MOST_NAMES_IN_A_FOLDER and all(path.isprintable() for path in (folder, *paths)):
            return sorted(paths)
    return None


def profile(plan: Plan) -> str:
    # Everything but writing is allowed, since a stricter profile hides the GPU and breaks semaphores.
    rules = ["(version 1)", "(allow default)", "(deny file-write*)"]
    for folder in sorted(plan.open_folders):  # A folder comes before those inside it.
        entries = _entries(folder)
        if entries is not None:
            older = [_filter("literal", folder), *(_filter("subpath", path) for path in entries)]
            rules.append(f"(allow file-write* {_filter('subpath', folder)})")
            rules.append(f"(deny file-write* {' '.join(older)})")
    for path in ("/dev", *plan.writable):
        rules.append(f"(allow file-write* {_filter('subpath', path)})")
    return "\n".join(rules)


def _filter(kind: str, path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"')
    return f'({kind} "{escaped}")'
