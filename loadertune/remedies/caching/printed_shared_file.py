import contextlib
import getpass
import glob
import io
import multiprocessing.reduction
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

SPARE_DISK_BYTES = 1 << 30  # The cache leaves this much for checkpoints.


class SharedFile:
    """A file that any number of processes and threads use at once."""

    def __init__(self, file: Any, folder: str | None) -> None:
        self.file = file
        self.folder = folder  # This is None for a file in memory.
        self.thread_locks: dict[int, threading.RLock] = {}

    def __del__(self) -> None:
        self.file.close()

    def __reduce__(self) -> Any:
        """Hands the file to a worker that is being spawned."""
        if sys.platform == "win32":
            handle = self.file.name
        else:
            handle = multiprocessing.reduction.DupFd(self.file.fileno())
        return reopen_shared_file, (handle, self.folder)

    def read_into(self, memory: Any, offset: int) -> int:
        if sys.platform == "win32":
            with self.thread_lock():
                self.file.seek(offset)
                return int(self.file.readinto(memory))
        else:
            return os.preadv(self.file.fileno(), [memory], offset)

    def read(self, size: int, offset: int) -> bytearray:
        """Reads as if the file went on with zeros after its end."""
        memory = bytearray(size)
        self.read_into(memory, offset)
        return memory

    def write(self, data: Any, offset: int) -> None:
        if sys.platform == "win32":
            with self.thread_lock():
                self.file.seek(offset)
                written = self.file.write(data)
        else:
            written = os.pwrite(self.file.fileno(), data, offset)
        if written < len(data):
            raise OSError("The disk is full.")

    def has_room_for(self, size: int) -> bool:
        if self.folder is None:
            return True
        return shutil.disk_usage(self.folder).free > size + SPARE_DISK_BYTES

    def thread_lock(self) -> threading.RLock:
        """A forked process needs its own, as it may inherit a locked one."""
        return self.thread_locks.setdefault(os.getpid(), threading.RLock())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases this lock if its holder is killed."""
        with self.thread_lock():
            self.set_lock(True)
            try:
                yield
            finally:
                self.set_lock(False)

    def set_lock(self, is_locked: bool) -> None:
        if sys.platform == "win32":
            import msvcrt

            self.file.seek(1 << 42)  # Windows bars reads of a locked byte.
            mode = msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK
            while True:
                with contextlib.suppress(PermissionError):
                    msvcrt.locking(self.file.fileno(), mode, 1)
                    break
        else:
            import fcntl

            mode = fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN
            fcntl.lockf(self.file, mode)


def reopen_shared_file(handle: Any, folder: str | None) -> SharedFile:
    if sys.platform == "win32":
        flags = os.O_RDWR | os.O_BINARY
        if not os.path.basename(handle).startswith("loader-cache"):
            flags |= os.O_TEMPORARY
        file = io.FileIO(os.open(handle, flags), "r+")
    else:
        file = io.FileIO(handle.detach(), "r+")
    return SharedFile(file, folder)


def file_without_a_name(label: str) -> SharedFile:
    """The system frees this file when its last process ends or is killed.

    On Linux it is in memory, and the ranks of one job get the same file.
    """
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        folder = tempfile.gettempdir()
        return SharedFile(tempfile.TemporaryFile("r+b", 0), folder)

    import fcntl

    import torch.distributed as distributed

    is_a_rank = distributed.is_available() and distributed.is_initialized()
    if not is_a_rank and "LOCAL_RANK" not in os.environ:
        return SharedFile(io.FileIO(os.memfd_create(label), "r+"), None)

    label += f"-{os.environ.get('MASTER_PORT', os.getppid())}"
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
    path = os.path.join(folder, f"loader-cache-{this_user()}")

    def open_privately(path: str, flags: int) -> int:
        flags |= os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        return os.open(path, flags, 0o600)

    file = io.FileIO(path, "r+", opener=open_privately)
    info = os.fstat(file.fileno())
    is_open_to_others = info.st_mode & 0o077 and sys.platform != "win32"
    if not is_mine(info) or is_open_to_others or info.st_nlink > 1:
        file.close()
        raise PermissionError(f"{path} is not private to you")
    return SharedFile(file, folder)


def this_user() -> str:
    if sys.platform == "win32":
        return getpass.getuser()
    return str(os.getuid())


def is_mine(info: os.stat_result) -> bool:
    return sys.platform == "win32" or info.st_uid == os.getuid()
