"""Keeps our log apart from the user's, in a process that runs their code.

Python has one tree of loggers in a process, and a training script configures all of it. With `basicConfig` it
would get our records in its files, and with `dictConfig` or `logging.disable` it would silence them. So our
loggers move to a tree of their own, which none of those functions can reach.
"""

import contextlib
import logging
import os
from collections.abc import Callable

from loadertune.debug import LOGGER, DebugRecord
from loadertune.trial import patches


def separate(handler: logging.Handler | None = None) -> None:
    """Moves loadertune's loggers out of the reach of the user's logging configuration.

    Their records go to `handler`, or nowhere if there is none.
    """
    if LOGGER.manager is logging.root.manager:
        _move_to_a_private_tree(handler)


def send_to_supervisor(send: Callable[[DebugRecord], None]) -> None:
    """Hides loadertune's loggers from the user's code, and sends their records to our main process."""
    separate(_Forwarder(send))


def _is_ours(logger_name: str) -> bool:
    """Returns True for the name of loadertune's logger, or of one below it."""
    return logger_name.partition(".")[0] == LOGGER.name


def _move_to_a_private_tree(handler: logging.Handler | None) -> None:
    """Takes our loggers out of the logging module's registry, and keeps later ones out of it too.

    The user's `basicConfig` or `logging.disable` then neither captures nor silences our records.
    """
    shared = logging.root.manager
    private = logging.Manager(logging.RootLogger(logging.WARNING))
    for name in list(shared.loggerDict):
        if _is_ours(name):
            logger = shared.loggerDict.pop(name)
            private.loggerDict[name] = logger
            if isinstance(logger, logging.Logger):
                logger.manager = private
                logger.disabled = False

    LOGGER.parent = private.root
    LOGGER.handlers = [handler or logging.NullHandler()]
    level = logging.DEBUG if handler else logging.WARNING
    LOGGER.setLevel(level)

    get_shared_logger = shared.getLogger

    def get_logger(name: str) -> logging.Logger:
        """Returns one of our loggers from the private tree, and any other from the shared one."""
        if isinstance(name, str) and _is_ours(name):
            return private.getLogger(name)
        return get_shared_logger(name)

    patches.replace(shared, "getLogger", get_logger, "to keep our records out of the user's logs")


class _Forwarder(logging.Handler):
    """Sends each log record from this process to the supervisor, which writes the `--debug` log."""

    def __init__(self, send: Callable[[DebugRecord], None]) -> None:
        super().__init__()
        self._send = send
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        """Sends one record to the supervisor, unless this is a forked worker."""
        if os.getpid() != self._pid:
            return  # A forked worker inherits the pipe, and would garble our messages if it wrote to it.
        with contextlib.suppress(OSError):  # The supervisor may be gone.
            self._send(DebugRecord(record.name, record.getMessage()))
