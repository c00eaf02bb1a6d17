"""`--debug` prints every decision and its reason.

Each module logs whole sentences at the DEBUG level to `logging.getLogger(__name__)`, which is a child of the
logger below. A program that calls `tune()` sees the same records by configuring that logger itself.
"""

import logging
import sys
from typing import NamedTuple, TextIO

from loadertune.units import printable

LOGGER = logging.getLogger("loadertune")


class DebugRecord(NamedTuple):
    """A sentence that a trial process has logged, on its way to the supervisor."""

    logger_name: str
    message: str


class _Formatter(logging.Formatter):
    """Spells out control characters, since a message may hold names from the user's code."""

    def format(self, record: logging.LogRecord) -> str:
        source = record.name.removeprefix("loadertune.")
        return printable(f"debug: {source}: {record.getMessage()}")


def handler_for(stream: TextIO) -> logging.Handler:
    """Returns a handler that prints our records on this stream."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    return handler


def log_to_stderr() -> None:
    """Prints all of our records on standard error, and keeps them out of the user's own logs."""
    LOGGER.addHandler(handler_for(sys.stderr))
    LOGGER.setLevel(logging.DEBUG)
    LOGGER.propagate = False


def is_enabled() -> bool:
    """Returns True if someone listens, so that the processes that we start should log too."""
    return LOGGER.isEnabledFor(logging.DEBUG)
