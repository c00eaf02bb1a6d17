"""Lets a script put itself in a process group of its own, as some do to end their children later.

We start the script's process as the leader of a session, so that Ctrl-C does not reach it. The system refuses
`setsid` and its relatives to such a process, although it already has what those calls ask for.
"""

import os
import sys
from collections.abc import Callable

from loadertune.trial import patches


def allow_leading_it() -> None:
    """Patch `os.setpgrp`, `os.setpgid` and `os.setsid` to do nothing when the script calls them on itself.

    We start the script as the leader of a session, for which those calls would fail, although it already has
    the process group that they ask for.
    """
    if sys.platform == "win32":
        return
    for name in ("setpgrp", "setpgid", "setsid"):
        replacement = _unless_it_leads(getattr(os, name))
        patches.replace(os, name, replacement, "since the script already leads its process group")


def _unless_it_leads(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function like `os.setsid`, so that it is skipped when this process calls it about itself.

    This process already leads its session and its group, so the real call would raise PermissionError.
    """
    leader = os.getpid()

    def call(*processes: int) -> None:
        is_about_itself = all(process in (0, leader) for process in processes)
        if os.getpid() != leader or not is_about_itself:
            original(*processes)

    return call
