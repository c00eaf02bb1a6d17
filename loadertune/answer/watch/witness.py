"""A small program that tells `watch` which signals were sent to its whole process group. See child.py.

It is started with those signals blocked, so that they stay pending. It answers each byte on its standard
input with a line that lists them. If that input closes, `watch` has been killed, and so it kills the script,
as the same SIGKILL would have done to a plain `python train.py`, and deletes the temporary folder.
"""

# Windows lacks these calls of POSIX, and never gets as far as them.
# mypy: disable-error-code="attr-defined"
import contextlib
import os
import shutil
import signal
import sys


def main() -> None:
    """Answers each byte on standard input with a line of the signals that this process has got since.

    The signals are blocked, so they stay pending. If the input closes, the parent `loadertune watch` has been
    killed, so this kills the user's script and deletes the temporary folder.
    """
    script_pid = int(sys.argv[1])
    temporary_folder = os.environ["FOLDER_TO_DELETE"]
    while os.read(0, 1):
        pending = signal.sigpending()
        for number in pending:
            signal.sigwait([number])  # This takes the signal, so that it is reported only once.
        print(*map(int, pending), flush=True)
    with contextlib.suppress(ProcessLookupError):
        os.kill(script_pid, signal.SIGKILL)
    shutil.rmtree(temporary_folder, ignore_errors=True)


if __name__ == "__main__":
    main()
