"""Handles a script that replaces itself through `os.exec`, after which nothing would follow or stop it.

Most such scripts only set a variable that Python reads as it starts, such as `PYTHONHASHSEED`, and then run
themselves again. We stop the script instead, and the supervisor starts it anew with those variables.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from loadertune.script.files.commands import Command
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.stops import Stop

_CANNOT_FOLLOW = (
    "was stopped as it replaced itself through `os.exec`, which loadertune cannot follow. Give loadertune the"
    " script and the arguments that it starts."
)


class RestartGuard(Listener):
    """Stops a script that is about to replace its process through `os.exec`."""

    def __init__(self, script_name: str, end: Callable[[Stop], NoReturn]) -> None:
        self._script_name = script_name
        self._end = end
        self._pid = os.getpid()
        self._first_environment = dict(os.environ)

    def replacing_process(self, command: Command) -> None:
        """Stop the script. If it was restarting itself, report the environment variables that it changed."""
        if os.getpid() != self._pid:
            return  # This is how a forked child starts a program.
        stop = Stop.refusal(self._script_name, _CANNOT_FOLLOW)
        runs_itself_again = list(command.words[1:]) in (sys.argv, sys.orig_argv[1:])
        if runs_itself_again:
            environment = dict(command.environment or os.environ)
            changes = environment.items() - self._first_environment.items()
            error = replace(stop.error, restarts_with=dict(changes))
            stop = replace(stop, error=error)
        self._end(stop)
