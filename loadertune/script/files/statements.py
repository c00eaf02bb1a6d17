"""Words our messages about the user's files: how they are protected, what was refused, and what changed."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from loadertune.findings.script import FILES_KEPT, FILES_WRITTEN
from loadertune.results import Finding
from loadertune.script.files.inventory import Inventory
from loadertune.script.files.journal import Entry
from loadertune.script.files.plan import WRITABLE_VARIABLE
from loadertune.script.files.protection import Protection
from loadertune.units import counted, listed

_MOST_LISTED = 4
_GUARD_MISSES = "It misses some native code and most other programs, which could overwrite them"
NO_FENCE = f"This system cannot keep a script from your files, so only a Python guard would. {_GUARD_MISSES}."
NEEDS_CONSENT = f"{NO_FENCE} To run it all the same, give --no-isolation."
# An overlay gives the last of these for a write below a folder of another owner.
_REFUSAL = re.compile(r"(?i)permission denied|read-?only|not permitted|errno = (13|30)\b|value too large")


def _names(paths: Collection[str]) -> str:
    """Return a short list of paths for a message, relative to the current folder and shallowest first."""
    here = os.path.realpath(os.curdir)
    names = []
    for path in paths:
        if path == here:
            names.append("this folder")
        else:
            names.append(path.removeprefix(os.path.join(here, "")))
    names.sort(key=lambda name: (name.count(os.sep), name != "this folder", name))
    return listed(names, _MOST_LISTED)


def beforehand(protection: Protection) -> str:
    """Return the sentences that tell the user, before a script runs, how their files are protected."""
    plan = protection.plan
    if plan.fence == "none":
        return f"Only a Python guard keeps it from your files. {_GUARD_MISSES}."
    if "/" in plan.isolated:
        return "Linux isolates its files: whatever it writes is discarded."
    undone = "What it writes is discarded or removed."
    if plan.fence == "mounts" and plan.isolated:
        return f"Linux isolates {_names(plan.isolated)}, and keeps it from all other files. {undone}"
    fences = {"mounts": "Linux", "landlock": "Linux's Landlock", "seatbelt": "The macOS sandbox"}
    return f"{fences[plan.fence]} keeps it from your files. {undone}"


def about_refusals(protection: Protection, entries: list[Entry], error: str) -> str | None:
    """Return what to add to a script's error if a change that we refused may have caused it."""
    paths = set()
    for entry in entries:
        is_named = os.path.basename(entry.path) in error
        if entry.kind == "refused" or (entry.kind == "spared" and is_named):
            paths.add(entry.path)
    if paths:
        cause = f"it did not let the script change {_names(paths)}"
    elif protection.plan.fence != "none" and _REFUSAL.search(error):
        cause = "it refuses every write that it could not take back"
    else:
        return None
    return (
        f"If this does not happen under plain Python, the cause is loadertune's: {cause}. Point the script's"
        " output at a new folder, and open datasets read-only. Or let it write to a folder for real, by"
        f" setting {WRITABLE_VARIABLE} to that folder."
    )


def afterwards(
    inventory: Inventory, discarded: Collection[str], downloads: Collection[str]
) -> Iterator[Finding]:
    """Yield the finding that says what became of the script's writes, and whether any file changed."""
    sentences = []
    if discarded:
        outermost = {_outermost_gone(path) for path in discarded}
        sentences.append(f"Discarded what the script wrote to {_names(outermost)}.")
    if downloads:
        sentences.append(f"Kept what it downloaded: {_names(downloads)}.")
    changed = [path for path in inventory.changed() if path not in downloads]
    if changed:
        sentences.append(f"Changed meanwhile, by the script or by another program: {_names(changed)}.")
        yield FILES_WRITTEN.finding(" ".join(sentences))
        return
    which = "the" if inventory.is_whole else "the nearest"
    files = f"{which} {counted(inventory.files, 'file')}"
    sentences.append(f"Sizes and times are unchanged for {files} in the project and the paths it was given.")
    yield FILES_KEPT.finding(" ".join(sentences))


def _outermost_gone(path: str) -> str:
    """Return the outermost folder around a path that no longer exists, or else the path itself."""
    for folder in reversed(Path(path).parents):
        if not folder.exists():
            return str(folder)
    return path
