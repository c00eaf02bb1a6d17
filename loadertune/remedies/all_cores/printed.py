import contextlib
import ctypes
import json
import os
import sys


def cpus_of_the_job() -> list[int]:
    """Returns the CPUs that this process had before OpenMP bound it."""
    if sys.platform != "linux":
        return []
    cpus = os.sched_getaffinity(0)
    openmp = ctypes.CDLL(None)
    has_one_core = len(cpus) <= 2  # A core may have two hardware threads.
    if has_one_core and hasattr(openmp, "omp_get_num_places"):
        # OpenMP's "places" list the CPUs that the process began with.
        for place in range(openmp.omp_get_num_places()):
            count = openmp.omp_get_place_num_procs(place)
            numbers = (ctypes.c_int * count)()
            openmp.omp_get_place_proc_ids(place, numbers)
            cpus.update(numbers)
    return sorted(cpus)


# A spawned worker starts out bound, so it gets the list from its parent.
os.environ.setdefault("CPUS_OF_THE_JOB", json.dumps(cpus_of_the_job()))


def init_worker(worker_id: int) -> None:
    # A library bound this worker to one core. Give it all the cores back.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, json.loads(os.environ["CPUS_OF_THE_JOB"]))
