import contextlib
import os
import sys


def make_descriptors_private() -> None:
    """Keeps torch_shm_manager from inheriting this worker's pipes.

    It would keep them open, which delays the worker's exit by 5 s.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:  # Leave stdin, stdout and stderr alone.
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)


def init_worker(worker_id: int) -> None:
    if sys.platform != "win32":  # Windows has no torch_shm_manager.
        make_descriptors_private()
