"""Chooses the best protection that this system gives, by really trying each in turn.

1. With namespaces, root gets an overlay on every mount. Any other user gets one on each likely folder, since
   Linux refuses them an overlay on a folder with mounts inside. All else is read-only.
2. Without namespaces, Landlock denies all writes on Linux, and `sandbox-exec` does so on a Mac.

Wherever Linux would refuse a write, the broker makes the new files, if this system allows one.
"""

import contextlib
import itertools
import json
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from loadertune.script.files import downloads
from loadertune.script.files.broker.server import Broker
from loadertune.script.files.fences import enter, mounts, seatbelt
from loadertune.script.files.plan import DEVICES, WRITABLE_VARIABLE, Plan, innermost
from loadertune.target import Script

_MOST_ENTRIES = 500  # No more of a folder's entries are looked at.
_MOST_FOLDERS = 32
_TRIAL_SECONDS = 30.0  # A mount whose server is gone would block for ever.
_MAC_CACHE_FOLDER = 65538  # This asks `confstr` for the folder in which Metal keeps its shaders.


@dataclass
class Protection:
    plan: Plan  # Each trial process gets a copy, with its own folders.
    named: list[str]  # These are the project and the paths in the script's arguments, which need not exist.
    why_no_overlay: str = ""


class _Refused(Exception):
    """This system does not give the protection that was tried."""


def choose(script: Script, run_folders: list[str], why_no_overlay: str = "") -> Protection:
    """`run_folders` are those of this node's ranks. `why_no_overlay` rules overlays out, if it is given."""
    named = named_by(script)
    unfenced = Plan("", run_folders[0], writable=[*run_folders, *writable_paths()])
    if sys.platform == "darwin":
        with contextlib.suppress(_Refused):
            return Protection(with_seatbelt(unfenced, named), named, "macOS has none")
    if sys.platform != "linux":
        return Protection(unfenced, named, "only Linux has them")

    if not why_no_overlay:
        try:
            return Protection(_with_mounts(unfenced, named), named)
        except _Refused as refusal:
            why_no_overlay = f"this system refused: {refusal}"
    with contextlib.suppress(_Refused):
        return Protection(_with_landlock(unfenced), named, why_no_overlay)
    return Protection(unfenced, named, why_no_overlay)


def writable_paths() -> list[str]:
    """Returns the paths that the user lets the script write for real."""
    given = os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep)
    return [os.path.realpath(os.path.expanduser(path)) for path in given if path]


def has_a_fence(script: Script) -> bool:
    """Returns True if the operating system can keep the script from the user's files."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_folders = [os.path.realpath(folder)]
        # Overlays take longest to try, so they are tried only if there is no other fence.
        without_overlays = choose(script, run_folders, why_no_overlay="they have not been tried")
        if without_overlays.plan.fence != "none":
            return True
        return choose(script, run_folders).plan.fence != "none"


def named_by(script: Script) -> list[str]:
    starts = [Path.cwd()]
    if not script.is_module:
        starts.append(Path(script.name).resolve().parent)
    found = [*map(str, starts), *itertools.islice(_repositories_around(starts), 1)]
    for argument in script.arguments:
        found += _paths_in(argument)
    for start in starts:
        found += [entry.path for entry in _entries(start) if entry.is_symlink() and os.path.isdir(entry)]
    return list(dict.fromkeys(map(os.path.realpath, found)))


def _repositories_around(folders: list[Path]) -> Iterator[str]:
    for folder in folders:
        for parent in folder.parents:
            if parent != Path.home() and (parent / ".git").exists():
                yield str(parent)


def _paths_in(argument: str) -> Iterator[str]:
    for word in argument.split("="):
        if "://" not in word and "\0" not in word:
            path = os.path.expanduser(word.strip("'\""))
            if os.sep in path or os.path.lexists(path):
                yield path


def _entries(folder: str | Path) -> Iterator["os.DirEntry[str]"]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from itertools.islice(entries, _MOST_ENTRIES)


def _likely_folders(named: list[str]) -> list[str]:
    """Returns the existing folders that a script is most likely to write in."""
    usual = [os.path.expanduser("~"), *downloads.cache_folders(), tempfile.gettempdir(), "/tmp"]
    folders = []
    for path in [*named, *map(os.path.realpath, usual)]:
        nearest = next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))
        if not innermost(nearest, [*DEVICES, "/sys"]):
            folders.append(nearest)
    return list(dict.fromkeys(folders))[:_MOST_FOLDERS]


def _with_mounts(unfenced: Plan, named: list[str]) -> Plan:
    points = mounts.mount_points()
    changeable = [path for path, holds_files in points.items() if holds_files]
    plan = _with_overlays(unfenced, changeable)
    # A single file can be a mount too. It can have no overlay, and is read-only instead.
    uncovered = [path for path in changeable if path not in plan.isolated and not os.path.isfile(path)]
    if not uncovered:
        return plan
    if "/" not in plan.isolated:  # Only root gets an overlay there. Other users get them on likely folders.
        plan = _with_overlays(unfenced, _outermost_of_our_own(_likely_folders(named), list(points)))
    return _with_a_broker_if_allowed(plan)


def _with_overlays(unfenced: Plan, folders: list[str]) -> Plan:
    wanted = [folder for folder in folders if not innermost(folder, unfenced.writable)]
    plan = replace(unfenced, fence="mounts", isolated=wanted)
    refused = json.loads(_try(plan))
    isolated = [folder for folder in wanted if folder not in refused]
    not_isolated = [path for path in mounts.mount_points() if path not in isolated]
    return replace(plan, isolated=isolated, not_isolated=not_isolated)


def _outermost_of_our_own(folders: list[str], mount_points: list[str]) -> list[str]:
    """Returns those of the folders on which an overlay works in a user namespace."""
    chosen: list[str] = []
    for folder in sorted(folders):
        has_a_mount_inside = any(point != folder and innermost(point, [folder]) for point in mount_points)
        if has_a_mount_inside or any(map(_has_another_owner, _entries(folder))):
            continue
        outer = innermost(folder, chosen)
        if outer is None or not _is_ours_all_the_way(folder, outer):
            chosen.append(folder)
    return chosen


def _is_ours_all_the_way(folder: str, outer: str) -> bool:
    while folder != outer:
        if not _is_ours(os.stat(folder)):
            return False
        folder = os.path.dirname(folder)
    return True


def _has_another_owner(entry: "os.DirEntry[str]") -> bool:
    """In a user namespace, an overlay refuses writes below such a folder."""
    if not entry.is_dir(follow_symlinks=False) or not os.access(entry, os.W_OK):
        return False
    status = entry.stat()
    return not status.st_mode & stat.S_ISVTX and not _is_ours(status)


def _is_ours(status: os.stat_result) -> bool:
    if sys.platform != "linux":
        raise NotImplementedError
    return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def _with_landlock(unfenced: Plan) -> Plan:
    plan = _with_a_broker_if_allowed(replace(unfenced, fence="landlock"))
    if not plan.is_brokered:
        _try(plan)
    return plan


def _with_a_broker_if_allowed(plan: Plan) -> Plan:
    brokered = replace(plan, is_brokered=True)
    try:
        # Only a broker can make a file there, since there is neither an overlay nor a right to write.
        _try(replace(brokered, isolated=[]), "/bin/sh", "-c", ': > "$0"/made-by-the-broker', "{outside}")
    except (_Refused, OSError):
        return plan
    return brokered


def with_seatbelt(unfenced: Plan, named: list[str]) -> Plan:
    writable = list(unfenced.writable)
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError):
            writable.append(os.path.realpath(os.confstr(_MAC_CACHE_FOLDER) or os.devnull))
    opened = seatbelt.folders_to_open(_likely_folders(named), skipped=writable)
    plan = replace(unfenced, fence="seatbelt", writable=writable, open_folders=opened)
    try:
        _try(plan, "/usr/bin/true")
    except _Refused:  # The profile may be too large for this version.
        plan = replace(plan, open_folders=[])
        _try(plan, "/usr/bin/true")
    return plan


def _try(plan: Plan, *command: str) -> str:
    """Runs the command behind the plan's fence, and returns its output. `{outside}` is a fenced folder."""
    outside = tempfile.mkdtemp(prefix="trial-", dir=plan.shared_folder)
    inside = tempfile.mkdtemp(dir=outside)
    trial = replace(plan, folder=inside, shared_folder=inside, writable=[inside])
    trial.save()
    words = [*enter.command_prefix(trial), *(outside if word == "{outside}" else word for word in command)]
    with contextlib.ExitStack() as stack:
        if trial.is_brokered:
            stack.enter_context(contextlib.closing(Broker(inside))).expect(trial)
        try:
            done = subprocess.run(
                words, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _Refused(type(error).__name__) from None
    if done.returncode:
        raise _Refused(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
