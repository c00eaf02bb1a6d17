"""The one audit hook. It turns Python's audit events into calls of our listeners.

An audit hook hears of files, programs and connections however the script reached them, which no patch could.
Python calls it very often and cannot remove it, so there is only one, and it rejects other events at once.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from loadertune.script.files import commands
from loadertune.script.files.paths import real_path
from loadertune.script.inside.listener import Listener

logger = logging.getLogger(__name__)

_LISTS = {"os.scandir", "os.listdir"}
# Each of these has the place of the new path among its arguments.
_CREATES = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1, "sqlite3.connect": 0}
_DELETES = {"os.remove", "os.rmdir", "shutil.rmtree"}
_STARTS = {"subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"}
_OTHERS = {"open", "os.truncate", "os.rename", "socket.connect", "http.client.send"}
_EVENTS = frozenset({*_LISTS, *_CREATES, *_DELETES, *_STARTS, *_OTHERS})


def install(listeners: Callable[[], Sequence[Listener]]) -> None:
    """Reports each event to whatever `listeners()` then returns, for the rest of this process's life."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            report(event, arguments, listeners())

    sys.addaudithook(hook)
    logger.debug(
        "Added an audit hook to see files being used, programs being started and the network being used."
    )


def report(event: str, arguments: tuple[Any, ...], listeners: Sequence[Listener]) -> None:
    if event in _STARTS:
        command = _command_of(event, arguments)
        for listener in listeners:
            listener.command_starting(command)
            if event == "os.exec":
                listener.becoming(command)
    else:
        for listener in listeners:
            _report_to(listener, event, arguments)


def _report_to(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        file, _, flags = arguments
        listener.opening(file, flags)
    elif event in _LISTS:
        listener.listing(arguments[0])
    elif event in _CREATES:
        listener.creating(arguments[_CREATES[event]])
    elif event in _DELETES:
        # rmtree names each thing that it removes relative to a descriptor, and is reported as a whole.
        is_relative = event != "shutil.rmtree" and arguments[1] not in (-1, None)
        if not is_relative:
            listener.destroying(arguments[0], "delete")
    elif event == "os.truncate":
        listener.destroying(arguments[0], "truncate")
    elif event == "os.rename":
        listener.renaming(arguments[0], arguments[1])
    elif event == "http.client.send":
        listener.connecting()
    elif event == "socket.connect":
        is_a_network_address = isinstance(arguments[1], tuple)  # A local socket's address is a path.
        if is_a_network_address:
            listener.connecting()


def _command_of(event: str, arguments: tuple[Any, ...]) -> commands.Command:
    folder = None
    environment = None
    if event == "subprocess.Popen":
        _, given, folder, environment = arguments
    elif event == "os.system":
        (given,) = arguments
    else:
        _, given, environment = arguments

    if isinstance(given, list | tuple):
        words = [os.fsdecode(word) for word in given]
    else:
        words = ["sh", "-c", os.fsdecode(given)]  # On Windows, Popen too has joined the words by now.
    return commands.parse(words, real_path(folder or os.curdir) or commands.UNKNOWN, environment)
