import ctypes
import platform


def keep_freed_memory() -> None:
    """Has malloc reuse large blocks. Fresh ones fault on every page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take every block from the heap
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD: do not shrink the heap


def init_worker(worker_id: int) -> None:
    keep_freed_memory()
