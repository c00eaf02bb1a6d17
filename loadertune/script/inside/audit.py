"""Installs one Python audit hook, and turns its events into calls of our listeners.

An audit hook is told about files, programs and connections whichever function the script used to reach them,
which no patch could achieve. Python calls the hook very often and cannot remove it. So there is only one, and
it returns at once for events that we do not need.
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
# For each of these events, the number is the position of the new path among the event's arguments.
_CREATES = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1, "sqlite3.connect": 0}
_DELETES = {"os.remove", "os.rmdir", "shutil.rmtree"}
_STARTS = {"subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"}
_OTHERS = {"open", "os.truncate", "os.rename", "socket.connect", "http.client.send"}
_EVENTS = frozenset({*_LISTS, *_CREATES, *_DELETES, *_STARTS, *_OTHERS})


def install(listeners: Callable[[], Sequence[Listener]]) -> None:
    """Report each audit event to the listeners that `listeners()` returns at that moment.

    The hook stays for the rest of this process's life.
    """

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            report(event, arguments, listeners())

    sys.addaudithook(hook)
    logger.debug(
        "Added an audit hook to see files being used, programs being started and the network being used."
    )


def report(event: str, arguments: tuple[Any, ...], listeners: Sequence[Listener]) -> None:
    """Pass one audit event on to every listener."""
    if event in _STARTS:
        command = _command_of(event, arguments)
        for listener in listeners:
            listener.command_starting(command)
            if event == "os.exec":
                listener.replacing_process(command)
    else:
        for listener in listeners:
            _report_to(listener, event, arguments)


def _report_to(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    """Call the listener's method for an audit event about a file or the network."""
    if event == "open":
        file, _, flags = arguments
        listener.opening(file, flags)
    elif event in _LISTS:
        listener.listing(arguments[0])
    elif event in _CREATES:
        listener.creating(arguments[_CREATES[event]])
    elif event in _DELETES:
        # rmtree removes each entry by a name that is relative to a folder's descriptor. Those removals are
        # skipped, because the call of rmtree itself has been reported.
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
    """Return the parsed command that a subprocess, exec, spawn or `os.system` event is about to start."""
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
    working_folder = real_path(folder or os.curdir) or commands.UNKNOWN
    return commands.parse(words, working_folder, environment)
