import ctypes
import platform

# These are two options of glibc's mallopt, and the largest value it takes.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory, instead of returning it to the system.

    The next batch then avoids a page fault for each new page. In exchange, the
    whole of the calling process holds on to its peak memory.
    """
    library, _ = platform.libc_ver()
    if library != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)  # Every block comes from the heap.
    mallopt(M_TRIM_THRESHOLD, LARGEST_INT)  # The heap does not shrink.


def init_worker(worker_id: int) -> None:
    keep_freed_memory()
