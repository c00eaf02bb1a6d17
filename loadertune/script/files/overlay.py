"""Run as `python overlay.py PLAN COMMAND...`: hides folders behind overlays, then becomes the command.

It is a program of its own, and imports nothing of ours, because only a process with one thread may enter a
user namespace. Writes land in `written/N` in the plan's folder, for the Nth isolated folder.
"""

import ctypes
import json
import os
import stat
import sys
import time
from pathlib import Path
from typing import Any

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _RECEIVE_ONLY = 0x1000, 0x4000, 0x80000
_PID_FILE = "isolated.pid"


def _call(name: str, *arguments: str | int | None) -> None:
    encoded = (os.fsencode(argument) if isinstance(argument, str) else argument for argument in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*encoded):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _handle(path: str | Path) -> str:
    """A name that survives a mount over the path, and holds no comma or colon."""
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}"


def _unshare() -> None:
    own = os.stat("/proc/self")
    try:
        _call("unshare", _NEW_MOUNTS)  # root, who would lose access to others' files in a user namespace
    except PermissionError:
        _call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{own.st_uid} {own.st_uid} 1")
        Path("/proc/self/gid_map").write_text(f"{own.st_gid} {own.st_gid} 1")
    _call("mount", "none", "/", None, _RECURSIVE | _RECEIVE_ONLY, None)


def _isolate(plan: dict[str, Any]) -> None:
    _unshare()
    for number, folder in enumerate(plan["isolated"]):
        upper, work = (Path(plan["folder"], name, str(number)) for name in ("written", "work"))
        upper.mkdir(parents=True)
        work.mkdir(parents=True)
        upper.chmod(stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
        caches = [Path(plan["caches"], str(number))] if plan["caches"] else []
        lower = ":".join(_handle(layer) for layer in (*filter(Path.is_dir, caches), folder))
        real = {path: _handle(path) for path in plan["passed_through"] if path.startswith(f"{folder}/")}
        layers = f"lowerdir={lower},upperdir={_handle(upper)},workdir={_handle(work)},userxattr"
        _call("mount", "overlay", folder, "overlay", 0, layers)
        for path, handle in real.items():
            _call("mount", handle, path, None, _BIND | _RECURSIVE, None)
    draft = Path(plan["folder"], f"{_PID_FILE}.draft")
    draft.write_text(str(os.getpid()))
    draft.rename(draft.with_name(_PID_FILE))


def _join(pid_file: Path) -> None:
    """Ranks must see what another has downloaded or saved."""
    while not pid_file.exists():
        time.sleep(0.02)
    theirs = {kind: f"/proc/{pid_file.read_text()}/ns/{kind}" for kind in ("user", "mnt")}
    others = [path for kind, path in theirs.items() if not os.path.samefile(path, f"/proc/self/ns/{kind}")]
    for descriptor in [os.open(path, os.O_RDONLY) for path in others]:
        _call("setns", descriptor, 0)


def main(plan_file: str, *command: str) -> None:
    plan, here = json.loads(Path(plan_file).read_text()), os.getcwd()
    try:
        if plan["joins"]:
            _join(Path(plan["joins"], _PID_FILE))
        else:
            _isolate(plan)
    except OSError as error:
        sys.exit(error.strerror)
    os.chdir(here)  # until now it was the real one
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
