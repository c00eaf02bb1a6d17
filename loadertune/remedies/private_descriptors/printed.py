import contextlib
import os


def init_worker(worker_id: int) -> None:
    # torch_shm_manager would inherit this worker's pipes and keep them open,
    # which delays the worker's exit by 5 s.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:  # Leave stdin, stdout and stderr alone.
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
