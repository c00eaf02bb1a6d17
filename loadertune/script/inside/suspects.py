"""Names the differences from plain Python that we cannot lift, where a script's failure points at one."""

import os
import re
import sys
from dataclasses import replace

from loadertune.script.inside.stops import Stop
from loadertune.trial.tracebacks import users_traceback

_TRACKERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "swanlab")
_NEEDS_A_CONSOLE = re.compile(r"get_terminal_size|^EOFError: EOF when reading a line", re.MULTILINE)


def explain(stop: Stop, error: BaseException) -> Stop:
    sentence = our_part_in(users_traceback(error))
    if sentence is None:
        return stop
    return replace(stop, error=replace(stop.error, message=f"{stop.error.message}\n{sentence}"))


def our_part_in(traceback: str) -> str | None:
    """Returns a sentence to follow the traceback, if that mentions something that we have withheld."""
    for package in _TRACKERS:
        if package in sys.modules and package in traceback:
            return f"The cause may be loadertune, which switches {package} off so that no run is recorded."
    if "/dev/tty" in traceback and os.isatty(2):
        return (
            "The cause is loadertune, under which a script has a terminal only as its standard streams, and"
            " cannot open /dev/tty."
        )
    if sys.platform == "win32" and _NEEDS_A_CONSOLE.search(traceback):
        return "The cause may be loadertune, which on Windows gives a script no console and no input."
    return None
