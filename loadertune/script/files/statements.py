"""What we tell the user about their files: beforehand, what is in force; afterwards, what was checked."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from loadertune.findings.script import FILES_KEPT, FILES_WRITTEN
from loadertune.results import Finding
from loadertune.script.files.folders import Folders
from loadertune.script.files.inventory import Inventory
from loadertune.units import counted, listed

_MOST_LISTED = 4
_MISSES = "It misses native code, such as h5py or LMDB, and most other programs."


def _names(paths: Collection[str]) -> str:
    here = os.path.realpath(os.curdir)
    short = ("this folder" if path == here else path.removeprefix(os.path.join(here, "")) for path in paths)
    return listed(
        sorted(short, key=lambda name: (name.count(os.sep), name != "this folder", name)), _MOST_LISTED
    )


def beforehand(folders: Folders) -> str:
    guard = "a Python guard keeps older files from the script's Python code"
    why = next(iter(folders.why_not.values()), "")
    if not folders.isolated:
        return f"Its files are not isolated ({why}), so only {guard}. {_MISSES}"
    rest = f"Elsewhere, and in {_names(folders.why_not)} ({why})," if why else "Elsewhere"
    isolated = f"Linux isolates {_names(folders.isolated)}: whatever is written there is discarded."
    return f"{isolated} {rest} {guard}. {_MISSES}"


def afterwards(inventory: Inventory, discarded: Collection[str]) -> Iterator[Finding]:
    gone = {next((str(up) for up in Path(path).parents[::-1] if not up.exists()), path) for path in discarded}
    undone = f"Discarded what the script wrote to {_names(gone)}. " if gone else ""
    if changed := inventory.changed():
        message = f"{undone}Changed meanwhile, by the script or by another program: {_names(changed)}."
        yield FILES_WRITTEN.finding(message)
        return
    files = f"{'the' if inventory.is_whole else 'the nearest'} {counted(inventory.files, 'file')}"
    message = f"{undone}Sizes and times are unchanged for {files} in the project and the paths it was given."
    yield FILES_KEPT.finding(message)
