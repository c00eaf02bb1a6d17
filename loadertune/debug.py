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
    """A message that a trial process has logged, in the form in which it is sent to the supervisor."""

    logger_name: str
    message: str


class _Formatter(logging.Formatter):
    """Spells out control characters, since a message may hold names from the user's code."""

    def format(self, record: logging.LogRecord) -> str:
        source = record.name.removeprefix("loadertune.")
        return printable(f"debug: {source}: {record.getMessage()}")


def handler_for(stream: TextIO) -> logging.Handler:
    """Return a handler that prints loadertune's log records on this stream."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    return handler


def log_to_stderr() -> None:
    """Print all of loadertune's log records on standard error, and keep them out of the user's own logs."""
    LOGGER.addHandler(handler_for(sys.stderr))
    LOGGER.setLevel(logging.DEBUG)
    LOGGER.propagate = False


def is_enabled() -> bool:
    """Return True if debug logging is on, in which case child processes should log too."""
    return LOGGER.isEnabledFor(logging.DEBUG)
