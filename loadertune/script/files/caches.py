"""Tells a script's caches, such as a preprocessed dataset, from its outputs, so that later runs keep them.

We run a script's set-up several times, and keeping its caches makes the repeats quick. A cache is a file that
the first set-up made in a cache folder, or else read back, or had looked for before making it.
cache_watcher.py puts those reads and looks in the journal. The set-up ends before we first cut a pass short,
so nothing that is made later counts.
"""

import os
from pathlib import Path

from loadertune.script.files.downloads import cache_folders
from loadertune.script.files.journal import Entry
from loadertune.script.files.plan import innermost

# Scripts look for their output folder too, but they put something there within this many seconds.
_SLOW_TO_FILL = 0.5
# Such files are records of a run, and no sign of a cache.
_RECORDS = (".yaml", ".yml", ".toml", ".json", ".log", ".txt", ".py")


def caches_among(new: dict[str, str], entries: list[Entry]) -> list[str]:
    """Return the new files of a script's first run that are caches, which its later runs may reuse.

    `new` maps each path that the first run created to the place where that file is stored now. `entries` is
    the log of its file operations. A new folder is kept whole, since we never see which of its files native
    code reads.
    """
    made_at = _files_of_the_set_up(new, entries)
    used_as_caches = _trees_used_as_caches(new, entries, made_at)
    kept = [path for path in made_at if _outermost_new(path, new) in used_as_caches]

    # A cache folder that contains the project holds the script's outputs too.
    folders = [folder for folder in cache_folders() if not innermost(os.getcwd(), [folder])]
    kept += [path for path in made_at if innermost(path, folders)]
    # Compiled Python depends on nothing but its source, whenever it was made.
    kept += [path for path, place in new.items() if path.endswith(".pyc") and _is_file(place)]
    return list(dict.fromkeys(kept))


def _trees_used_as_caches(new: dict[str, str], entries: list[Entry], made_at: dict[str, float]) -> set[str]:
    """Return the outermost new path around each new file or folder that the script read or looked for.

    A script does that with a cache, and not with its outputs. `new` maps each path that it created to where
    that is stored now. `made_at` has the time of each file that was finished before training began.
    """
    last_filled_at: dict[str, float] = {}
    for path in sorted(made_at, key=lambda path: made_at[path]):
        if not path.endswith(_RECORDS):
            last_filled_at[_outermost_new(path, new)] = made_at[path]

    trees = set()
    for entry in entries:
        if entry.kind not in ("read", "missed"):
            continue
        top = _outermost_new(entry.path, new)
        is_a_new_folder = entry.path in new and not _is_file(new[entry.path])
        if is_a_new_folder:
            seconds_until_filled = last_filled_at.get(top, 0.0) - entry.time
            is_a_cache = entry.kind == "read" or seconds_until_filled > _SLOW_TO_FILL
        else:
            is_a_cache = entry.path in made_at
        if is_a_cache:
            trees.add(top)
    return trees


def _files_of_the_set_up(new: dict[str, str], entries: list[Entry]) -> dict[str, float]:
    """Return the files that were finished before training began, with the time of each."""
    end_times = [entry.time for entry in entries if entry.kind == "set-up-ended"]
    set_up_ended = max(end_times, default=0.0)
    still_open = {entry.path for entry in entries if entry.kind == "open"}
    made_at = {}
    for path, place in new.items():
        if path not in still_open and _is_file(place):
            changed_at = os.lstat(place).st_ctime
            if changed_at <= set_up_ended:
                made_at[path] = changed_at
    return made_at


def _outermost_new(path: str, new: dict[str, str]) -> str:
    """Return the outermost folder around a path that the script created, or else the path itself."""
    for parent in reversed(Path(path).parents):
        if str(parent) in new:
            return str(parent)
    return path


def _is_file(path: str) -> bool:
    """Return True for a regular file, or for a link, whatever it points to."""
    return os.path.islink(path) or os.path.isfile(path)
