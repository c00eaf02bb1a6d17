"""Puts a process behind its plan's fence, and then replaces it with the command that is to run there.

This is a program of its own, because only a process with one thread may enter a user namespace. Without a
command it only tries the fence out, and prints the folders that were refused an overlay.
"""

import json
import os
import sys
from pathlib import Path

from loadertune.script.files.broker import system_calls
from loadertune.script.files.fences import landlock, mounts, seatbelt
from loadertune.script.files.plan import DEVICES, Plan

_PACKAGE_PARENT = str(Path(__file__).parents[4])
_SOURCE = (
    f"import sys; sys.path.append({_PACKAGE_PARENT!r}); from {__name__} import main; main(*sys.argv[1:])"
)


def command_prefix(plan: Plan) -> list[str]:
    """Return the words to put before a command so that the system denies it writes to the user's files.

    The plan says how: with mounts, Landlock or macOS's sandbox. It must have been saved.
    """
    if plan.fence == "none":
        return []
    if plan.fence == "seatbelt":
        profile = Path(plan.folder, "profile.sb")
        profile.write_text(seatbelt.profile(plan), encoding="utf-8")
        return [seatbelt.PROGRAM, "-f", str(profile)]
    return [sys.executable, "-I", "-S", "-c", _SOURCE, plan.folder]


def main(folder: str, *command: str) -> None:
    """Give up the right to change the user's files, and then run the command in place of this process.

    The plan that is saved in `folder` says how. Without a command, this only tests that, and prints the
    folders that were refused an overlay.
    """
    plan = Plan.load(Path(folder))
    try:
        refused = _enter(plan)
    except OSError as error:
        sys.exit(error.strerror)
    if not command:
        print(json.dumps(refused))
        return
    os.execv(command[0], command)


def _enter(plan: Plan) -> list[str]:
    """Restrict this process's writes with Landlock or with its own mounts, as the plan says.

    Return the folders that were refused an overlay, which are read-only instead.
    """
    refused = []
    if plan.fence == "landlock":
        landlock.restrict_to([*DEVICES, *plan.writable])
    elif plan.joins:
        mounts.join(plan.joins)
    else:
        refused = mounts.isolate(plan)
    if plan.is_brokered:
        system_calls.hand_to_the_broker(plan.folder)
    return refused
