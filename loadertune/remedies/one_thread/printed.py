import threadpoolctl


def init_worker(worker_id: int) -> None:
    threadpoolctl.threadpool_limits(1)  # Each worker keeps to one core.
