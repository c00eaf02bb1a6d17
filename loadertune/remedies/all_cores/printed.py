import os

import psutil


def init_worker(worker_id: int) -> None:
    # A library held this worker to one core. If it holds the parent too,
    # the empty list asks for every core that the job may use.
    cores = os.sched_getaffinity(os.getppid())
    psutil.Process().cpu_affinity(list(cores) if len(cores) > 1 else [])
