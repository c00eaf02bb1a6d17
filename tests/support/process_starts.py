"""Notices when a test starts a process, so that the tests outside end_to_end/ stay quick.

Python raises an audit event for most ways of starting one. Before 3.14 it raises none when multiprocessing
spawns, so `BaseProcess.start` is watched as well. A start is only written down, because the code under test
might catch an exception.
"""

import contextlib
import sys
from multiprocessing.process import BaseProcess
from unittest import mock

EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"}
# On first use, these run a program to ask about the system, such as for its fonts. No test chooses that.
LIBRARIES_THAT_ASK_THE_SYSTEM = {"ctypes", "matplotlib", "numpy", "platform"}

_open_records = []


def _package_that_called(frame):
    """Returns the top-level package that runs in this frame, or that called `subprocess` there."""
    while frame.f_globals.get("__name__") == "subprocess":
        frame = frame.f_back
    module_name = frame.f_globals.get("__name__", "")
    return module_name.partition(".")[0]


def _on_audit_event(event, arguments):
    """An audit hook that adds each start of a process to the lists that `recording_starts` has open."""
    if event not in EVENTS:
        return
    if _package_that_called(sys._getframe(1)) in LIBRARIES_THAT_ASK_THE_SYSTEM:
        return
    for starts in _open_records:
        starts.append(f"{event}{arguments[:2]}")


sys.addaudithook(_on_audit_event)


@contextlib.contextmanager
def recording_starts():
    """Yields a list that gets a description of each process that is started meanwhile."""
    starts = []
    real_start = BaseProcess.start

    def start(process):
        starts.append(f"multiprocessing: {process.name}")
        real_start(process)

    _open_records.append(starts)
    try:
        with mock.patch.object(BaseProcess, "start", start):
            yield starts
    finally:
        _open_records.pop()
