"""Adds a hint to a script's error if a known difference from plain Python may have caused it."""

import os
import re
import sys
from dataclasses import replace

from loadertune.script.inside.stops import Stop
from loadertune.trial.tracebacks import users_traceback

_TRACKERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "swanlab")
_NEEDS_A_CONSOLE = re.compile(r"get_terminal_size|^EOFError: EOF when reading a line", re.MULTILINE)


def explain(stop: Stop, error: BaseException) -> Stop:
    """Return the stop, with a sentence added to its message if loadertune may have caused the error."""
    sentence = our_part_in(users_traceback(error))
    if sentence is None:
        return stop
    message = f"{stop.error.message}\n{sentence}"
    return replace(stop, error=replace(stop.error, message=message))


def our_part_in(traceback: str) -> str | None:
    """Return a sentence that names loadertune as a possible cause of this traceback, or None.

    The traceback must mention something that we withhold: an experiment tracker, /dev/tty, or a Windows
    console.
    """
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
