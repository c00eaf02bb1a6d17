"""Which folders a script may be expected to write to, and which of those Linux will isolate."""

import contextlib
import itertools
import os
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from loadertune.script.files import overlay
from loadertune.script.files.plan import NAME, Plan, innermost, is_inside
from loadertune.target import Script

_NEVER = ("/dev", "/proc", "/sys")
_MOST_FOLDERS = 24
_MOST_ENTRIES = 500  # looked at in one folder


@dataclass
class Folders:
    named: list[str]  # the project, and the paths in the script's arguments, which need not exist
    isolated: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)  # below the isolated ones, which an overlay would hide
    why_not: dict[str, str] = field(default_factory=dict)  # by folder that has only the guard


def command_prefix(plan: Plan) -> list[str]:
    return [sys.executable, "-I", "-S", overlay.__file__, os.path.join(plan.folder, NAME)]


def named_by(script: Script) -> list[str]:
    starts = [Path.cwd(), *([] if script.is_module else [Path(script.name).resolve().parent])]
    tops = (up for start in starts for up in start.parents if up != Path.home() and (up / ".git").exists())
    words = (word.strip("'\"") for argument in script.arguments for word in argument.split("="))
    given = (os.path.expanduser(word) for word in words if "://" not in word and "\0" not in word)
    paths = [word for word in given if os.sep in word or os.path.lexists(word)]
    links = [entry.path for start in starts for entry in _entries(start) if entry.is_symlink()]
    found = [*map(str, (*starts, *itertools.islice(tops, 1))), *paths, *filter(os.path.isdir, links)]
    return list(dict.fromkeys(map(os.path.realpath, found)))


def _entries(folder: str | Path) -> Iterator["os.DirEntry[str]"]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from itertools.islice(entries, _MOST_ENTRIES)


def choose(script: Script, refusal: str | None, new_folder: Callable[[], Path]) -> Folders:
    """Each is really tried. `refusal` says why none may be."""
    folders = Folders(named_by(script))
    if refusal := refusal or ("only Linux can isolate a program" if sys.platform != "linux" else None):
        folders.why_not[folders.named[0]] = refusal
        return folders
    mounts = sorted({partition.mountpoint for partition in psutil.disk_partitions(all=True)})
    wanted = {next(str(up) for up in (Path(p), *Path(p).parents) if os.path.isdir(up)) for p in folders.named}
    wanted = {path for path in wanted if (path != "/" or path == os.getcwd()) and not innermost(path, _NEVER)}
    wanted |= {mount for mount in mounts if innermost(mount, wanted - {"/"}) and os.path.isdir(mount)}
    for folder in sorted(wanted):
        below = [mount for mount in mounts if mount != folder and is_inside(mount, folder)]
        if innermost(folder, [*folders.isolated, *folders.mounts]) in folders.isolated:
            continue
        if len(folders.isolated) >= _MOST_FOLDERS:
            folders.why_not[folder] = "there are too many folders"
        elif why := _why_not(folder, below, new_folder()):
            folders.why_not[folder] = why
        else:
            folders.isolated.append(folder)
            folders.mounts += [mount for mount in below if mount not in folders.mounts]
    return folders


def _why_not(folder: str, mounts_below: list[str], scratch: Path) -> str | None:
    if folder == "/":
        return "it is the root of the file system"
    if any(map(_has_another_owner, _entries(folder))):
        return "its folders belong to another user or group"
    plan = Plan(os.path.realpath(scratch), "", [folder], [*mounts_below, os.path.realpath(scratch)])
    plan.save()
    tried = subprocess.run(command_prefix(plan), capture_output=True, text=True, errors="replace")
    if not tried.returncode:
        return None
    if tried.stderr.startswith("mount") and mounts_below:
        return f"{mounts_below[0]} is mounted inside it"
    return f"this system refused: {tried.stderr.strip().rpartition(chr(10))[2]}"


def _has_another_owner(entry: "os.DirEntry[str]") -> bool:
    """In a user namespace, an overlay refuses writes below such a folder."""
    if sys.platform == "linux" and os.geteuid() and entry.is_dir(follow_symlinks=False):
        status = entry.stat()
        is_writable = os.access(entry, os.W_OK) and not status.st_mode & stat.S_ISVTX
        return is_writable and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return False
