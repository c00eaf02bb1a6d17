import os


def init_worker(worker_id: int) -> None:
    # Forked workers share one position in each file that is already open,
    # as after `dataset[0]`. Opening it again gives this worker its own.
    for number in map(int, os.listdir("/proc/self/fd")):
        link = f"/proc/self/fd/{number}"
        if os.path.isfile(link) and not os.lstat(link).st_mode & 0o200:
            own = os.open(link, os.O_RDONLY)  # It was open only for reading.
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number, inheritable=False)
            os.close(own)
