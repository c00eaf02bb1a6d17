"""Runs the script as a child process that behaves as if it had been started directly.

The child inherits our standard streams, and stays in our process group, so that the terminal treats it as
usual. A signal that is sent to this process alone must be passed on. One that is sent to the whole group, as
by Ctrl-C or torchrun, must not be: the script would get it twice, and the second could interrupt it while it
saves a checkpoint. The system does not say which kind a signal is. So a third process in the group, the
witness, is asked whether it got the signal too.
"""

# Windows lacks these calls of POSIX, and never gets as far as them.
# mypy: disable-error-code="attr-defined"
import contextlib
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

logger = logging.getLogger(__name__)

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# A scheduler may signal a job's processes one by one. It gets this long to reach the witness.
_DELIVERY_SECONDS = 0.1


def run(command: list[str], environment: dict[str, str], temporary_folder: str) -> int:
    """Runs the user's script to its end, and returns its exit status, or minus the signal that ended it.

    This process ignores the signals that it passes on from then on, so that none can cut the report short.
    If this process is killed meanwhile, the script is killed too and the temporary folder is deleted.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, _do_nothing)  # The console sends Ctrl-C to the script itself.
        return subprocess.call(command, env=environment)

    passed_on = set()
    for name in _PASSED_ON:
        number = getattr(signal, name)
        # A signal that is ignored, as under nohup, must stay so for the script to inherit that.
        if signal.getsignal(number) != signal.SIG_IGN:
            passed_on.add(number)

    with _signal_pipe({*passed_on, signal.SIGCHLD}) as pipe:
        script = subprocess.Popen(command, env=environment, close_fds=False)
        with contextlib.closing(_Witness(script.pid, passed_on, temporary_folder)) as witness:
            while script.poll() is None:
                received = _read_signals(pipe, timeout=None) & passed_on
                if received:
                    time.sleep(_DELIVERY_SECONDS)
                    received |= _read_signals(pipe, timeout=0) & passed_on
                    _pass_on(received, witness.take_signals(), script)
    return script.returncode


def exit_like(status: int) -> NoReturn:
    """Ends this process as the script ended: with the same exit status, or by the same signal."""
    if status < 0 and sys.platform != "win32":
        import resource

        number = -status
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would replace the script's.
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(status)


def _do_nothing(number: int, frame: object) -> None:
    """Handles a signal. Unlike SIG_IGN, a handler is not inherited by the script."""


@contextlib.contextmanager
def _signal_pipe(numbers: set[int]) -> Iterator[int]:
    """Gives a pipe from which the number of each of these signals can be read as it arrives."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    for number in numbers:
        signal.signal(number, _do_nothing)
    try:
        yield read_end
    finally:
        signal.set_wakeup_fd(-1)
        os.close(read_end)
        os.close(write_end)


def _read_signals(pipe: int, timeout: float | None) -> set[int]:
    """Returns the signals that have arrived since the last call. It waits up to `timeout` for the first."""
    readable, _, _ = select.select([pipe], [], [], timeout)
    if not readable:
        return set()
    return set(os.read(pipe, select.PIPE_BUF))


def _pass_on(received: set[int], sent_to_the_group: set[int], script: "subprocess.Popen[bytes]") -> None:
    """Forwards to the script each signal that this process received, unless the script got it too.

    A signal that was sent to the whole process group, as by Ctrl-C, has reached a script in that group
    already.
    """
    if script.poll() is not None:
        return
    with contextlib.suppress(ProcessLookupError):  # macOS raises this for a script that has just ended.
        is_in_our_group = os.getpgid(script.pid) == os.getpgrp()
        for number in sorted(received):
            if is_in_our_group and number in sent_to_the_group:
                logger.debug("Signal %s went to the whole group, so the script has it already.", number)
            else:
                logger.debug("Signal %s is passed on to the script.", number)
                script.send_signal(number)


class _Witness:
    """A helper process in our process group, which shows whether a signal was sent to the whole group."""

    def __init__(self, script_pid: int, signals: set[int], temporary_folder: str) -> None:
        """Starts witness.py with these signals blocked, so that they stay pending until it is asked for them.

        If this process is killed, the helper kills the script and deletes the temporary folder.
        """
        # The command does not name loadertune, so `pkill -f loadertune` is not taken for a group's signal.
        command = [sys.executable, "-I", "-S", "witness.py", str(script_pid)]
        own_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # The witness inherits this mask.
        try:
            self._process = subprocess.Popen(
                command,
                cwd=Path(__file__).parent,
                env={**os.environ, "FOLDER_TO_DELETE": temporary_folder},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, own_mask)

    def take_signals(self) -> set[int]:
        """Returns the signals that the helper process has got since the last call, or none if it is gone.

        Nobody signals that process alone, so these were sent to the whole process group.
        """
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            self._process.stdin.write(b"?")
        except BrokenPipeError:
            return set()
        line = self._process.stdout.readline()
        return {int(word) for word in line.split()}

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
