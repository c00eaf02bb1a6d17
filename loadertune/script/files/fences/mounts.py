"""Gives this process its own view of the files, in which every mount is an overlay or read-only.

An overlay shows the real folder, but keeps all changes in an upper layer, which is discarded with the plan's
folder. Only devices and the plan's writable paths stay as they are.
"""

import contextlib
import os
import re
import stat
import struct
import sys
import time
from pathlib import Path

from loadertune.script.files.fences import libc
from loadertune.script.files.plan import DEVICES, Plan, innermost

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _RECEIVE_ONLY = 0x1000, 0x4000, 0x80000
_MOUNT_SETATTR = 442
_CURRENT_FOLDER, _NO_AUTOMOUNT = -100, 0x800
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)
_PID_FILE = "isolated.pid"


def upper_layer(plan: Plan, folder: str) -> Path:
    """Returns where the writes to one of the isolated folders land."""
    return Path(plan.folder, "written", str(plan.isolated.index(folder)))


def mount_points() -> dict[str, bool]:
    """Returns each mount point outside the devices, and whether it holds files that could be changed."""
    points = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        mount, _, file_system = line.partition(" - ")
        escaped_path, options = mount.split(" ")[4:6]
        path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped_path)
        if not innermost(path, DEVICES):
            holds_files = not innermost(path, ["/sys"]) and not file_system.startswith("autofs ")
            points[path] = holds_files and options.startswith("rw")
    return points


def isolate(plan: Plan) -> list[str]:
    """Returns the folders that were refused an overlay, which are read-only instead."""
    here = os.getcwd()
    _unshare()
    refused = _mount_overlays(plan)
    overlaid = set(plan.isolated).difference(refused)
    for path in mount_points():
        if path not in overlaid and not innermost(path, plan.writable):
            _make_read_only(path)
    os.chdir(here)  # Until now, the current folder was the real one.

    draft = Path(plan.folder, f"{_PID_FILE}.draft")
    draft.write_text(str(os.getpid()))
    draft.rename(draft.with_name(_PID_FILE))
    return refused


def join(folder: str) -> None:
    """Shares the view of another rank's process, since ranks must see what another has saved."""
    here = os.getcwd()
    pid_file = Path(folder, _PID_FILE)
    while not pid_file.exists():
        time.sleep(0.02)
    descriptors = []
    for kind in ("user", "mnt"):
        theirs = f"/proc/{pid_file.read_text()}/ns/{kind}"
        if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
            descriptors.append(os.open(theirs, os.O_RDONLY))
    for descriptor in descriptors:
        libc.call("setns", descriptor, 0)
    os.chdir(here)


def _unshare() -> None:
    own = os.stat("/proc/self")
    try:
        # Root needs no user namespace, and would lose access to other users' files in one.
        libc.call("unshare", _NEW_MOUNTS)
    except PermissionError:
        libc.call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{own.st_uid} {own.st_uid} 1")
        Path("/proc/self/gid_map").write_text(f"{own.st_gid} {own.st_gid} 1")
    libc.call("mount", "none", "/", None, _RECURSIVE | _RECEIVE_ONLY, None)


def _mount_overlays(plan: Plan) -> list[str]:
    """An overlay hides the mounts and the sockets below it, so those are put back, outermost first."""
    handles = {}
    for path in {*plan.isolated, *plan.writable, *DEVICES, *mount_points(), *_sockets()}:
        with contextlib.suppress(OSError):  # What we cannot reach, the script cannot reach either.
            handles[path] = _handle(path)
    options = {folder: _layers(plan, folder, handles[folder]) for folder in handles.keys() & plan.isolated}

    overlaid: list[str] = []
    for path, handle in sorted(handles.items()):
        if path in options and _try_an_overlay(path, options[path]):
            overlaid.append(path)
        elif innermost(path, overlaid) or path in plan.writable:
            with contextlib.suppress(FileNotFoundError):  # A server may just have removed its socket.
                libc.call("mount", handle, path, None, _BIND | _RECURSIVE, None)
        root_has_just_got_an_overlay = path == "/" and path in overlaid
        if root_has_just_got_an_overlay:
            _enter_the_new_root(handles["/proc"])
    return [folder for folder in plan.isolated if folder not in overlaid]


def _handle(path: str | Path) -> str:
    """Returns a name that survives a mount over the path, and holds no comma or colon."""
    if sys.platform != "linux":
        raise NotImplementedError
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _sockets() -> list[str]:
    """Returns the paths at which servers listen, such as a database or CUDA's MPS."""
    paths = []
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines():
            name = line.split(maxsplit=7)[-1]
            if name.startswith("/"):
                paths.append(os.path.realpath(name))
    return [path for path in paths if not innermost(path, DEVICES)]


def _layers(plan: Plan, folder: str, lower: str) -> str:
    upper = upper_layer(plan, folder)
    work = Path(plan.folder, "work", upper.name)
    upper.mkdir(parents=True, exist_ok=True)
    work.mkdir(parents=True)
    upper.chmod(stat.S_IMODE(os.stat(lower).st_mode) | stat.S_IRWXU)
    # Without `volatile`, the end of each process would wait for the whole disk to be synced.
    return f"lowerdir={lower},upperdir={_handle(upper)},workdir={_handle(work)},userxattr,volatile"


def _try_an_overlay(folder: str, options: str) -> bool:
    try:
        libc.call("mount", "overlay", folder, "overlay", 0, options)
    except OSError:
        return False
    return True


def _enter_the_new_root(real_proc: str) -> None:
    """A process keeps its old root under a new mount, but `/..` leads to the topmost one."""
    if sys.platform != "linux":
        raise NotImplementedError
    libc.call("mount", real_proc, "/../proc", None, _BIND | _RECURSIVE, None)  # The handles lie there.
    os.chroot("/..")


def _make_read_only(path: str) -> None:
    try:
        libc.call(
            "syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, path, _NO_AUTOMOUNT, _READ_ONLY, len(_READ_ONLY)
        )
    except OSError:
        is_in_sight = os.path.ismount(path)  # Another mount may cover it, or its folder may be closed to us.
        if is_in_sight or path == "/":
            raise
