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
import re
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
from loadertune.script.files.plan import DEVICES, SHARED_MEMORY, WRITABLE_VARIABLE, Plan, innermost
from loadertune.target import Script

_MOST_ENTRIES = 500  # No more of a folder's entries are looked at.
_MOST_FOLDERS = 32
# This matches a name such as `train.h5`. A semaphore's name is `sem.` and random letters.
_NAME_OF_A_DATA_FILE = re.compile(r"(?!sem\.).+\.[A-Za-z]\w*")
_TRIAL_SECONDS = 30.0  # A mount whose server is gone would block for ever.
_MAC_CACHE_FOLDER = 65538  # This asks `confstr` for the folder in which Metal keeps its shaders.


@dataclass
class Protection:
    """The protection that this system was found to give, with the reason if it has no overlays."""

    plan: Plan  # Each trial process gets a copy, with its own folders.
    named: list[str]  # These are the project and the paths in the script's arguments, which need not exist.
    why_no_overlay: str = ""


class _Refused(Exception):
    """This system does not give the protection that was tried."""


def choose(script: Script, run_folders: list[str], why_no_overlay: str = "") -> Protection:
    """Return the strongest protection of the user's files that works on this system.

    Each is really tried: overlay mounts and then Landlock on Linux, or the sandbox on macOS. `run_folders`
    are those of this node's ranks. If `why_no_overlay` gives a reason, overlays are not tried.
    """
    named = named_by(script)
    unfenced = Plan("", run_folders[0], writable=[*run_folders, *writable_paths()])
    if sys.platform == "darwin":
        with contextlib.suppress(_Refused):
            return Protection(with_seatbelt(unfenced, named), named, "macOS has none")
    if sys.platform != "linux":
        return Protection(unfenced, named, "only Linux has them")

    unfenced.data_in_memory = data_in_memory(named, unfenced.writable)
    if not why_no_overlay:
        try:
            return Protection(_with_mounts(unfenced, named), named)
        except _Refused as refusal:
            why_no_overlay = f"this system refused: {refusal}"
    with contextlib.suppress(_Refused):
        return Protection(_with_landlock(unfenced), named, why_no_overlay)
    return Protection(unfenced, named, why_no_overlay)


def writable_paths() -> list[str]:
    """Return the paths that the user lets the script write for real, through an environment variable."""
    paths = []
    for given in os.environ.get(WRITABLE_VARIABLE, "").split(os.pathsep):
        if given:
            paths.append(os.path.realpath(os.path.expanduser(given)))
    return paths


def data_in_memory(named: list[str], writable: list[str]) -> list[str]:
    """Return the folders and files in /dev/shm that hold the user's data, such as a copy of a dataset.

    A block of shared memory is a file there too, and must stay writable. Such a block has no extension, so
    a file counts as data only if it has an extension or is among the `named` paths.
    """
    found = []
    with contextlib.suppress(OSError), os.scandir(SHARED_MEMORY) as entries:
        for entry in entries:
            is_data = entry.is_dir(follow_symlinks=False)
            if entry.is_file(follow_symlinks=False):
                is_data = entry.path in named or bool(_NAME_OF_A_DATA_FILE.fullmatch(entry.name))
            if is_data and not innermost(entry.path, writable):
                found.append(entry.path)
    return found


def has_a_fence(script: Script) -> bool:
    """Return True if the operating system can keep the script from the user's files."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_folders = [os.path.realpath(folder)]
        # Overlays take longest to try, so they are tried only if there is no other fence.
        without_overlays = choose(script, run_folders, why_no_overlay="they have not been tried")
        if without_overlays.plan.fence != "none":
            return True
        return choose(script, run_folders).plan.fence != "none"


def named_by(script: Script) -> list[str]:
    """Return the real paths that a script is likely to work with.

    They are the current folder, the script's folder, the git repository around those, the paths in its
    arguments, and the folders that the first two link to.
    """
    starts = [Path.cwd()]
    if not script.is_module:
        starts.append(Path(script.name).resolve().parent)
    found = [str(start) for start in starts]
    repository = _repository_around(starts)
    if repository:
        found.append(repository)
    for argument in script.arguments:
        found += _paths_in(argument)
    for start in starts:
        for entry in _entries(start):
            if entry.is_symlink() and os.path.isdir(entry):
                found.append(entry.path)
    real_paths = [os.path.realpath(path) for path in found]
    return list(dict.fromkeys(real_paths))


def _repository_around(folders: list[Path]) -> str | None:
    """Return the nearest git repository above the first of these folders that has one, other than home."""
    for folder in folders:
        for parent in folder.parents:
            if parent != Path.home() and (parent / ".git").exists():
                return str(parent)
    return None


def _paths_in(argument: str) -> Iterator[str]:
    """Yield the parts of a command-line argument, such as `--out=runs/a`, that look like local paths."""
    for word in argument.split("="):
        if "://" not in word and "\0" not in word:
            path = os.path.expanduser(word.strip("'\""))
            if os.sep in path or os.path.lexists(path):
                yield path


def _entries(folder: str | Path) -> Iterator["os.DirEntry[str]"]:
    """Yield a limited number of a folder's entries, or none if the folder cannot be listed."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from itertools.islice(entries, _MOST_ENTRIES)


def _likely_folders(named: list[str]) -> list[str]:
    """Return the existing folders that a script is most likely to write in, starting with those it names."""
    usual = [os.path.expanduser("~"), *downloads.cache_folders(), tempfile.gettempdir(), "/tmp"]
    usual = [os.path.realpath(path) for path in usual]
    folders = []
    for path in named + usual:
        nearest = _nearest_existing_folder(path)
        if not innermost(nearest, [*DEVICES, "/sys"]):
            folders.append(nearest)
    distinct = list(dict.fromkeys(folders))
    return distinct[:_MOST_FOLDERS]


def _nearest_existing_folder(path: str) -> str:
    """Return the path if it is a folder, and otherwise the closest folder above it that exists."""
    folder = Path(path)
    while not os.path.isdir(folder) and folder != folder.parent:
        folder = folder.parent
    return str(folder)


def _with_mounts(unfenced: Plan, named: list[str]) -> Plan:
    """Return a plan that protects the user's files with overlays on as many mounts as Linux allows.

    The other mounts are read-only. There loadertune intercepts the script's system calls, if it can, and
    makes new files for it. `unfenced` is the plan without any protection, and `named` has the paths that the
    script is likely to use. This raises _Refused if the system allows no mount namespace.
    """
    points = mounts.mount_points()
    changeable = [path for path, holds_files in points.items() if holds_files]
    changeable += unfenced.data_in_memory
    plan = _with_overlays(unfenced, changeable)
    # A single file can be a mount too. It can have no overlay, and is read-only instead.
    uncovered = [path for path in changeable if path not in plan.isolated and not os.path.isfile(path)]
    # What an automounter mounts later is neither an overlay nor read-only, so only a broker can protect it.
    if not uncovered and not mounts.has_an_automounter():
        return plan
    if "/" not in plan.isolated:  # Only root gets an overlay there. Other users get them on likely folders.
        folders = _outermost_of_our_own(_likely_folders(named), list(points))
        plan = _with_overlays(unfenced, folders)
    return _with_a_broker_if_allowed(plan)


def _with_overlays(unfenced: Plan, folders: list[str]) -> Plan:
    """Try an overlay on each of these folders, and return a plan with the overlays that worked."""
    wanted = [folder for folder in folders if not innermost(folder, unfenced.writable)]
    plan = replace(unfenced, fence="mounts", isolated=wanted)
    output = _run_behind_the_fence(plan)
    refused = json.loads(output)
    isolated = [folder for folder in wanted if folder not in refused]
    not_isolated = [path for path in mounts.mount_points() if path not in isolated]
    return replace(plan, isolated=isolated, not_isolated=not_isolated)


def _outermost_of_our_own(folders: list[str], mount_points: list[str]) -> list[str]:
    """Return those of the folders on which an overlay works in a user namespace.

    Such a folder has no mount inside it, and no subfolder of another owner. A folder is left out if the
    overlay on an outer one already serves it.
    """
    chosen: list[str] = []
    for folder in sorted(folders):
        has_a_mount_inside = any(point != folder and innermost(point, [folder]) for point in mount_points)
        if has_a_mount_inside or any(_has_another_owner(entry) for entry in _entries(folder)):
            continue
        outer = innermost(folder, chosen)
        if outer is None or not _is_ours_all_the_way(folder, outer):
            chosen.append(folder)
    return chosen


def _is_ours_all_the_way(folder: str, outer: str) -> bool:
    """Return True if we own this folder, and every folder between it and `outer`."""
    while folder != outer:
        if not _is_ours(os.stat(folder)):
            return False
        folder = os.path.dirname(folder)
    return True


def _has_another_owner(entry: "os.DirEntry[str]") -> bool:
    """Return True for a folder that we may write in, but that another user or group owns.

    In a user namespace, an overlay refuses writes below such a folder. A sticky one like /tmp is not counted.
    """
    if not entry.is_dir(follow_symlinks=False) or not os.access(entry, os.W_OK):
        return False
    status = entry.stat()
    return not status.st_mode & stat.S_ISVTX and not _is_ours(status)


def _is_ours(status: os.stat_result) -> bool:
    """Return True if a file belongs to this process's own user and group."""
    if sys.platform != "linux":
        raise NotImplementedError
    return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def _with_landlock(unfenced: Plan) -> Plan:
    """Return a plan that denies the script's writes with Landlock. Raise _Refused without Landlock.

    If the system allows it, loadertune also intercepts those writes, and makes new files for the script.
    """
    fenced = replace(unfenced, fence="landlock")
    plan = _with_a_broker_if_allowed(fenced)
    if not plan.is_brokered:
        _run_behind_the_fence(plan)  # This shows whether Landlock works by itself.
    return plan


def _with_a_broker_if_allowed(plan: Plan) -> Plan:
    """Return the plan with a broker if a test shows that one works here, and otherwise unchanged.

    The broker is a thread of ours that intercepts the script's system calls with seccomp, and makes the new
    files that the script itself is denied.
    """
    brokered = replace(plan, is_brokered=True)
    # Only a broker can make this file, since its folder has neither an overlay nor a right to write.
    without_overlays = replace(brokered, isolated=[])
    make_a_file = ("/bin/sh", "-c", ': > "$0"/made-by-the-broker', "{outside}")
    try:
        _run_behind_the_fence(without_overlays, *make_a_file)
    except (_Refused, OSError):
        return plan
    return brokered


def with_seatbelt(unfenced: Plan, named: list[str]) -> Plan:
    """Return a plan that uses macOS's `sandbox-exec`, and lets new files be made in the likely folders.

    This raises _Refused if `sandbox-exec` does not work.
    """
    writable = list(unfenced.writable)
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError):
            shader_cache = os.confstr(_MAC_CACHE_FOLDER) or os.devnull
            writable.append(os.path.realpath(shader_cache))
    opened = seatbelt.folders_to_open(_likely_folders(named), skipped=writable)
    plan = replace(unfenced, fence="seatbelt", writable=writable, open_folders=opened)
    try:
        _run_behind_the_fence(plan, "/usr/bin/true")
    except _Refused:  # The profile may be too large for this version.
        plan = replace(plan, open_folders=[])
        _run_behind_the_fence(plan, "/usr/bin/true")
    return plan


def _run_behind_the_fence(plan: Plan, *command: str) -> str:
    """Run a test command under the plan's restrictions on writing, and return its output.

    This shows whether the system supports them, and raises _Refused if the command fails. The word
    `{outside}` in the command stands for a protected folder. With no command, the restrictions are only set
    up, and the output lists the folders that were refused an overlay.
    """
    outside = tempfile.mkdtemp(prefix="trial-", dir=plan.shared_folder)
    inside = tempfile.mkdtemp(dir=outside)
    trial = replace(plan, folder=inside, shared_folder=inside, writable=[inside])
    trial.save()
    words = enter.command_prefix(trial)
    for word in command:
        words.append(outside if word == "{outside}" else word)
    with contextlib.ExitStack() as stack:
        if trial.is_brokered:
            broker = Broker(inside)
            stack.callback(broker.close)
            broker.expect(trial)
        try:
            done = subprocess.run(
                words, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _Refused(type(error).__name__) from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise _Refused(last_line)
    return done.stdout
