# Windows lacks these calls of POSIX, and never gets as far as them.
# mypy: disable-error-code="attr-defined, no-any-return"
import contextlib
import glob
import io
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from loadertune.remedies.caching.printed_changes import warn_library_changed

# The cache lives in one file that all of a machine's workers share. It relies
# on file locks and file times, so it is on only where it has been tested.
CACHE_PLATFORMS = ("linux",)
SPARE_DISK_BYTES = 1 << 30  # The cache leaves this much for checkpoints.
FILES_TO_CLOSE: list[Any] = []


def thread_lock() -> Any:
    """Returns the lock that a thread must hold while it locks the file.

    A file lock belongs to a whole process, so it does not keep threads apart.
    This lock is kept in `sys`, where every copy of this code finds it. A
    forked process needs its own, as it may inherit a locked one.
    """
    locks = vars(sys).setdefault("loader_cache_locks", {})
    return locks.setdefault(os.getpid(), threading.Lock())


def close_between_locks(file: Any) -> None:
    """Closes the file now, or on a later call if a thread holds a lock.

    Closing a file drops any lock that the process holds on that file.
    """
    FILES_TO_CLOSE.append(file)
    lock = thread_lock()
    if lock.acquire(blocking=False):
        try:
            while FILES_TO_CLOSE:
                FILES_TO_CLOSE.pop().close()
        finally:
            lock.release()


class SharedFile:
    """A file that any number of processes and threads use at once.

    It is read and written by system calls, and is never mapped.
    """

    def __init__(self, file: Any, folder: str | None) -> None:
        self.file = file  # This is None in a worker that did not get it.
        self.folder = folder  # This is None for a file in memory.
        if file is not None:
            finalizer = weakref.finalize(self, close_between_locks, file)
            finalizer.atexit = False

    def __reduce__(self) -> Any:
        """Hands the file to a worker that is being spawned."""
        try:
            from multiprocessing.reduction import DupFd

            info = os.fstat(self.descriptor())
            handle = DupFd(self.descriptor())
        except Exception:
            warn_library_changed("multiprocessing's DupFd")
            return SharedFile, (None, self.folder)
        return reopen_shared_file, (handle, info, self.folder)

    def descriptor(self) -> int:
        if self.file is None:
            raise OSError("This process does not have the cache's file.")
        return int(self.file.fileno())

    def read_into(self, memory: Any, offset: int) -> int:
        """Fills `memory` from this offset, and returns the bytes read."""
        if hasattr(os, "preadv"):  # A Python built for macOS 10 lacks it.
            return os.preadv(self.descriptor(), [memory], offset)
        data = os.pread(self.descriptor(), len(memory), offset)
        memoryview(memory)[: len(data)] = data
        return len(data)

    def read(self, size: int, offset: int) -> bytearray:
        """Reads as if the file went on with zeros after its end."""
        memory = bytearray(size)
        self.read_into(memory, offset)
        return memory

    def write(self, data: Any, offset: int) -> None:
        if os.pwrite(self.descriptor(), data, offset) < len(data):
            raise OSError("The disk is full.")

    def has_room_for(self, size: int) -> bool:
        """Returns False if writing this much would nearly fill the disk."""
        if self.folder is None:
            return True
        return shutil.disk_usage(self.folder).free > size + SPARE_DISK_BYTES

    @contextlib.contextmanager
    def locked(self, only_to_read: bool = False) -> Iterator[None]:
        """Holds a lock on the file, against other processes and threads.

        The system releases the lock if its holder is killed.
        """
        import fcntl

        mode = fcntl.LOCK_EX
        if only_to_read:
            mode = fcntl.LOCK_SH
        with thread_lock():
            try:
                fcntl.lockf(self.descriptor(), mode)
                yield
            finally:
                fcntl.lockf(self.descriptor(), fcntl.LOCK_UN)


def reopen_shared_file(
    handle: Any,
    info: os.stat_result,
    folder: str | None,
) -> SharedFile:
    """Rebuilds a SharedFile in a spawned worker, from a passed descriptor."""
    with contextlib.suppress(Exception):
        descriptor = handle.detach()
        if os.path.samestat(os.fstat(descriptor), info):
            return SharedFile(io.FileIO(descriptor, "r+"), folder)
    warn_library_changed("multiprocessing's DupFd")
    return SharedFile(None, folder)


def file_without_a_name(label: str) -> SharedFile:
    """Opens a temporary file for a cache that lasts only for this job.

    The system frees the file when its last process ends or is killed. On Linux
    it is in memory, and the ranks of one job get the same file.
    """
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        folder = tempfile.gettempdir()
        return SharedFile(tempfile.TemporaryFile("r+b", buffering=0), folder)

    import fcntl

    import torch.distributed as distributed

    is_a_rank = distributed.is_available() and distributed.is_initialized()
    if not is_a_rank and "LOCAL_RANK" not in os.environ:
        return SharedFile(io.FileIO(os.memfd_create(label), "r+"), None)

    job = os.environ.get("MASTER_PORT", os.getppid())
    label += f"-{job}"
    # Ranks must look one after another. Any folder would do as their lock.
    lock = os.open("/proc", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        file = file_of_another_rank(label)
        if file is None:
            file = io.FileIO(os.memfd_create(label), "r+")
        return SharedFile(file, None)
    finally:
        os.close(lock)


def file_of_another_rank(label: str) -> Any:
    """Opens the in-memory file with this label, if a process has made it."""
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == f"/memfd:{label} (deleted)":
                file = io.FileIO(link, "r+")
                if is_mine(os.fstat(file.fileno())):
                    return file
    return None


def file_in_folder(folder: str) -> SharedFile:
    """Opens this user's cache file, which nobody else may read or write."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    path = os.path.join(folder, f"loader-cache-{os.getuid()}")
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    file = io.FileIO(os.open(path, flags, 0o600), "r+")
    info = os.fstat(file.fileno())
    is_open_to_others = info.st_mode & 0o077
    if not is_mine(info) or is_open_to_others or info.st_nlink > 1:
        file.close()
        raise PermissionError(f"{path} is not private to you")
    return SharedFile(file, folder)


def is_mine(info: os.stat_result) -> bool:
    """Returns True if the file belongs to the user who runs this process."""
    return info.st_uid == os.getuid()
