import contextlib
import os


def init_worker(worker_id: int) -> None:
    # torch_shm_manager would inherit these and delay each exit by 5 s.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
