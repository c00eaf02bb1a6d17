import os
import stat
import sys


def reopen_inherited_files() -> None:
    """Gives this worker its own position in each file that is being read.

    Forked workers share one position in a file that was open already, as it
    may be after `dataset[0]`.
    """
    if sys.platform == "linux":
        for name in os.listdir("/proc/self/fd"):
            link = f"/proc/self/fd/{name}"
            if not os.path.isfile(link):
                continue
            is_open_for_writing = os.lstat(link).st_mode & stat.S_IWUSR
            if not is_open_for_writing:
                reopen_file(link, int(name))


def reopen_file(path: str, inherited: int) -> None:
    """Points the descriptor at a newly opened file, at the same offset."""
    position = os.lseek(inherited, 0, os.SEEK_CUR)
    own = os.open(path, os.O_RDONLY)
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, inherited, inheritable=False)
    os.close(own)


def init_worker(worker_id: int) -> None:
    reopen_inherited_files()
