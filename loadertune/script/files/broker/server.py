"""Runs the broker's thread, which answers the paused system calls of all trial processes of a launcher."""

import contextlib
import errno
import functools
import logging
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from loadertune.script.files.broker.actions import Actions, NotOurs
from loadertune.script.files.broker.other_writers import OtherWriters
from loadertune.script.files.broker.system_calls import SOCKET_NAME, Call, PausedCalls
from loadertune.script.files.journal import Journal
from loadertune.script.files.plan import Plan

logger = logging.getLogger(__name__)

_POLL_MILLISECONDS = 50


class Broker:
    """A thread of loadertune's main process that makes file changes for scripts, which may not write.

    Linux's seccomp pauses each of their system calls that would change a file, and hands it to this thread.
    """

    def __init__(self, shared_folder: str) -> None:
        self._journal = Journal(shared_folder)
        self._other_writers = OtherWriters(self._journal)
        self._poll = _new_poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._watch(self._other_writers.descriptor, self._other_writers.catch_up)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def expect(self, plan: Plan) -> None:
        """Listen on a Unix socket through which a new trial process will send us its seccomp descriptor.

        With that descriptor we receive the process's file-changing system calls, and carry them out for it.
        This must be called before that process is started.
        """
        if sys.platform != "linux":
            raise NotImplementedError
        folder = os.open(plan.folder, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as server, self._lock:
            # The folder's own path may be too long for a socket.
            server.bind(f"/proc/self/fd/{folder}/{SOCKET_NAME}")
            server.listen()
            descriptor = server.detach()
            self._watch(descriptor, functools.partial(self._accept, descriptor, plan))
        os.close(folder)

    def catch_up(self) -> None:
        """Bring the log of the script's new files up to date with what other processes have written.

        Such a file must not be removed with the script's other files.
        """
        with self._lock:
            self._other_writers.catch_up()

    def close(self) -> None:
        """End the thread, log which new files other processes have changed, and close all descriptors."""
        self._is_closed = True
        self._thread.join()
        with contextlib.suppress(FileNotFoundError):  # Another rank may have removed the journal by now.
            self.catch_up()
        for descriptor in list(self._handlers):
            self._forget(descriptor)
        self._journal.close()

    def _watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        """Have the broker's thread call `handler` whenever this descriptor is readable."""
        if sys.platform != "linux":
            raise NotImplementedError
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def _forget(self, descriptor: int) -> None:
        """Stop polling a descriptor, and close it."""
        del self._handlers[descriptor]
        self._poll.unregister(descriptor)
        os.close(descriptor)

    def _serve(self) -> None:
        """Run the broker's thread, which calls each ready descriptor's handler until it is closed."""
        if sys.platform != "linux":
            raise NotImplementedError
        while not self._is_closed:
            for descriptor, events in self._poll.poll(_POLL_MILLISECONDS):
                # A caller may be killed at any moment, and then can no longer be answered.
                with self._lock, contextlib.suppress(OSError):
                    if events & select.POLLIN:
                        self._handlers[descriptor]()
                    elif events & select.POLLHUP:
                        self._forget(descriptor)

    def _accept(self, descriptor: int, plan: Plan) -> None:
        """Receive a new trial process's seccomp descriptor over its socket, and begin to answer its calls."""
        if sys.platform != "linux":
            raise NotImplementedError
        with socket.socket(fileno=os.dup(descriptor)) as server:
            connection, _ = server.accept()
        self._forget(descriptor)
        with connection:
            _, listeners, _, _ = socket.recv_fds(connection, bufsize=1, maxfds=1)
        for listener in listeners:
            os.set_inheritable(listener, False)
            actions = Actions(plan, self._journal, self._other_writers)
            answer = functools.partial(_answer_one, PausedCalls(listener), actions)
            self._watch(listener, answer)


def _new_poll() -> Any:
    """Return a `select.poll` object. The check of the platform lets mypy pass on other systems."""
    if sys.platform != "linux":
        raise NotImplementedError
    return select.poll()


def _answer_one(calls: PausedCalls, actions: Actions) -> None:
    """Receive one system call that seccomp has paused, and carry it out, fail it, or let Linux run it.

    Linux runs it under the script's own restrictions, which deny writes to the user's files.
    """
    call = calls.receive()
    try:
        _carry_out(call, calls, actions)
    except NotOurs:
        calls.pass_to_the_fence(call)
    except OSError as error:
        calls.fail(call, error.errno or errno.EACCES)
    except Exception:  # The caller would otherwise wait for ever.
        logger.debug("The broker failed over a call to %s.", call.action, exc_info=True)
        calls.pass_to_the_fence(call)


def _carry_out(call: Call, calls: PausedCalls, actions: Actions) -> None:
    """Run the action for a paused call, and resume the caller with success or with the opened descriptor."""
    action = getattr(actions, call.action)
    descriptor = action(call)
    if descriptor is None:
        calls.succeed(call)
        return
    try:
        calls.give_descriptor(call, descriptor)
    finally:
        os.close(descriptor)
