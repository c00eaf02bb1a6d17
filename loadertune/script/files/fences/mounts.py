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
from collections.abc import Iterator
from pathlib import Path

from loadertune.script.files.fences import libc
from loadertune.script.files.plan import DEVICES, Plan, innermost

# These are the flags CLONE_NEWNS and CLONE_NEWUSER of `unshare`.
_NEW_MOUNTS = 0x20000
_NEW_USER = 0x10000000
# These are the flags MS_BIND, MS_REC and MS_SLAVE of `mount`.
_BIND = 0x1000
_RECURSIVE = 0x4000
_RECEIVE_ONLY = 0x80000
# These are the number of the system call `mount_setattr`, and the arguments that make a mount read-only.
_MOUNT_SETATTR = 442
_CURRENT_FOLDER = -100
_NO_AUTOMOUNT = 0x800
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)

_PID_FILE = "isolated.pid"  # This tells other ranks which process's namespaces to join.
_POLL_SECONDS = 0.02


def upper_layer(plan: Plan, folder: str) -> Path:
    """Return the upper folder of the overlay mount on `folder`, where the script's writes to it land."""
    number = plan.isolated.index(folder)
    return Path(plan.folder, "written", str(number))


def mount_points() -> dict[str, bool]:
    """Return each mount point outside the devices, and whether it holds files that could be changed."""
    points = {}
    for path, options, file_system in _mounts_outside_the_devices():
        holds_files = not innermost(path, ["/sys"]) and file_system != "autofs"
        points[path] = holds_files and options.startswith("rw")
    return points


def has_an_automounter() -> bool:
    """Return True if a file system may be mounted on its first use, and so after the script has started."""
    return any(file_system == "autofs" for _, _, file_system in _mounts_outside_the_devices())


def _mounts_outside_the_devices() -> Iterator[tuple[str, str, str]]:
    """Yield the path, the options and the type of file system of each mount outside /dev and /proc."""
    mount_table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    for line in mount_table.splitlines():
        mount, _, source = line.partition(" - ")
        file_system = source.split(" ")[0]
        escaped_path, options = mount.split(" ")[4:6]
        # Linux writes a space or a backslash in a path as a backslash and three octal digits.
        path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped_path)
        if not innermost(path, DEVICES):
            yield path, options, file_system


def isolate(plan: Plan) -> list[str]:
    """Give this process its own mounts: overlays on the plan's folders, and all the rest read-only.

    The process can then change none of the user's files, since an overlay's writes are thrown away. Return
    the folders that were refused an overlay, which are read-only instead.
    """
    here = os.getcwd()
    _unshare()
    refused = _mount_overlays(plan)
    overlaid = set(plan.isolated).difference(refused)
    for path in [*mount_points(), *plan.data_in_memory]:
        if path not in overlaid and not innermost(path, plan.writable):
            _make_read_only(path)
    os.chdir(here)  # Until now, the current folder was the real one.

    draft = Path(plan.folder, f"{_PID_FILE}.draft")
    draft.write_text(str(os.getpid()))
    draft.rename(draft.with_name(_PID_FILE))
    return refused


def join(folder: str) -> None:
    """Enter the namespaces of another rank's trial process, waiting until it has set them up.

    `folder` is that process's own. Ranks share their view, since each must see what another has saved.
    """
    here = os.getcwd()
    pid_file = Path(folder, _PID_FILE)
    while not pid_file.exists():
        time.sleep(_POLL_SECONDS)
    descriptors = []
    for kind in ("user", "mnt"):
        their_namespace = f"/proc/{pid_file.read_text()}/ns/{kind}"
        if not os.path.samefile(their_namespace, f"/proc/self/ns/{kind}"):
            descriptors.append(os.open(their_namespace, os.O_RDONLY))
    for descriptor in descriptors:
        libc.call("setns", descriptor, 0)
    os.chdir(here)


def _unshare() -> None:
    """Move this process into a mount namespace of its own, inside a new user namespace unless it is root."""
    own = os.stat("/proc/self")
    try:
        # Root needs no user namespace, and would lose access to other users' files in one.
        libc.call("unshare", _NEW_MOUNTS)
    except PermissionError:
        libc.call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{own.st_uid} {own.st_uid} 1")
        Path("/proc/self/gid_map").write_text(f"{own.st_gid} {own.st_gid} 1")
    # Without this, the mounts that we make would also appear outside the namespace.
    libc.call("mount", "none", "/", None, _RECURSIVE | _RECEIVE_ONLY, None)


def _mount_overlays(plan: Plan) -> list[str]:
    """Mount an overlay on each of the plan's isolated folders, and return those that were refused one.

    An overlay hides the mounts and the sockets below it, so those are mounted again on top, outermost first.
    The data in /dev/shm that gets no overlay is mounted on itself, so that it can be made read-only.
    """
    handles = {}
    own_mounts = [*plan.writable, *plan.data_in_memory]
    for path in {*plan.isolated, *own_mounts, *DEVICES, *mount_points(), *_sockets(plan)}:
        with contextlib.suppress(OSError):  # What we cannot reach, the script cannot reach either.
            handles[path] = _handle(path)
    options = {}
    for folder in handles.keys() & plan.isolated:
        options[folder] = _overlay_options(plan, folder, handles[folder])

    overlaid: list[str] = []
    for path, handle in sorted(handles.items()):
        if path in options and _try_an_overlay(path, options[path]):
            overlaid.append(path)
        elif innermost(path, overlaid) or path in own_mounts:
            with contextlib.suppress(FileNotFoundError):  # A server may just have removed its socket.
                libc.call("mount", handle, path, None, _BIND | _RECURSIVE, None)
        root_has_just_got_an_overlay = path == "/" and path in overlaid
        if root_has_just_got_an_overlay:
            _enter_the_new_root(handles["/proc"])
    return [folder for folder in plan.isolated if folder not in overlaid]


def _handle(path: str | Path) -> str:
    """Open a path, and return a name in /proc that still reaches it after something is mounted over it.

    Such a name also holds no comma or colon, which would break an overlay's options.
    """
    if sys.platform != "linux":
        raise NotImplementedError
    descriptor = os.open(path, os.O_PATH)
    return f"/proc/self/fd/{descriptor}"


def _sockets(plan: Plan) -> list[str]:
    """Return the paths at which servers listen, such as a database or CUDA's MPS.

    An overlay would hide those Unix sockets from the script, so they must be mounted again on top of it.
    """
    paths = []
    with contextlib.suppress(OSError):
        socket_table = os.fsdecode(Path("/proc/net/unix").read_bytes())
        for line in socket_table.splitlines():
            name = line.split(maxsplit=7)[-1]  # The path is the eighth column, and may hold spaces.
            if name.startswith("/"):
                paths.append(os.path.realpath(name))
    return [path for path in paths if not plan.leaves_open(path)]


def _overlay_options(plan: Plan, folder: str, lower: str) -> str:
    """Create the upper and work folders of an overlay on `folder`, and return its mount options.

    `lower` is a name for the real folder.
    """
    upper = upper_layer(plan, folder)
    work = Path(plan.folder, "work", upper.name)
    upper.mkdir(parents=True, exist_ok=True)
    work.mkdir(parents=True)
    folders_mode = stat.S_IMODE(os.stat(lower).st_mode)
    upper.chmod(folders_mode | stat.S_IRWXU)
    # Without `volatile`, the end of each process would wait for the whole disk to be synced.
    return f"lowerdir={lower},upperdir={_handle(upper)},workdir={_handle(work)},userxattr,volatile"


def _try_an_overlay(folder: str, options: str) -> bool:
    """Mount an overlay on a folder, and return False if Linux refuses."""
    try:
        libc.call("mount", "overlay", folder, "overlay", 0, options)
    except OSError:
        return False
    return True


def _enter_the_new_root(real_proc: str) -> None:
    """Make the overlay that has just been mounted on `/` this process's root.

    A process keeps its old root under a new mount, but `/..` leads to the topmost one.
    """
    if sys.platform != "linux":
        raise NotImplementedError
    libc.call("mount", real_proc, "/../proc", None, _BIND | _RECURSIVE, None)  # The handles lie there.
    os.chroot("/..")


def _make_read_only(path: str) -> None:
    """Make a mount read-only. A failure is ignored only for a mount that this process cannot reach."""
    try:
        libc.call(
            "syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, path, _NO_AUTOMOUNT, _READ_ONLY, len(_READ_ONLY)
        )
    except OSError:
        is_in_sight = os.path.ismount(path)  # Another mount may cover it, or its folder may be closed to us.
        if is_in_sight or path == "/":
            raise
