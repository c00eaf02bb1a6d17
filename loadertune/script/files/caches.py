"""Tells a download or a preprocessed dataset from a script's outputs, so that later set-ups can keep it.

A cache is what the first set-up made in a cache folder, or else either read back or had looked for
beforehand. cache_watcher.py puts those reads and looks in the journal. The set-up ends before we first cut a
pass short, so nothing that is made later counts.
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
    """Returns the files to keep. `new` has each path that the first run created, with where it lies now.

    A new folder is kept whole, since we never see which of its files native code reads.
    """
    made_at = _files_of_the_set_up(new, entries)
    filled_at: dict[str, float] = {}
    for path in sorted(made_at, key=made_at.__getitem__):
        if not path.endswith(_RECORDS):
            filled_at[_outermost_new(path, new)] = made_at[path]

    wanted = set()
    for entry in entries:
        if entry.kind not in ("read", "missed"):
            continue
        top = _outermost_new(entry.path, new)
        is_a_new_folder = entry.path in new and not _is_file(new[entry.path])
        if is_a_new_folder:
            seconds_until_filled = filled_at.get(top, 0.0) - entry.time
            is_a_sign = entry.kind == "read" or seconds_until_filled > _SLOW_TO_FILL
        else:
            is_a_sign = entry.path in made_at
        if is_a_sign:
            wanted.add(top)

    kept = [path for path in made_at if _outermost_new(path, new) in wanted]
    folders = [folder for folder in cache_folders() if not innermost(os.getcwd(), [folder])]
    kept += [path for path in made_at if innermost(path, folders)]
    # Compiled Python depends on nothing but its source, whenever it was made.
    kept += [path for path, place in new.items() if path.endswith(".pyc") and _is_file(place)]
    return list(dict.fromkeys(kept))


def _files_of_the_set_up(new: dict[str, str], entries: list[Entry]) -> dict[str, float]:
    """Returns the files that were finished before training began, with the time of each."""
    set_up_ended = max((entry.time for entry in entries if entry.kind == "set-up-ended"), default=0.0)
    still_open = {entry.path for entry in entries if entry.kind == "open"}
    made_at = {}
    for path, place in new.items():
        if path not in still_open and _is_file(place):
            changed_at = os.lstat(place).st_ctime
            if changed_at <= set_up_ended:
                made_at[path] = changed_at
    return made_at


def _outermost_new(path: str, new: dict[str, str]) -> str:
    for parent in reversed(Path(path).parents):
        if str(parent) in new:
            return str(parent)
    return path


def _is_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)
