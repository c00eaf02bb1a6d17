import threadpoolctl


def init_worker(worker_id: int) -> None:
    threadpoolctl.threadpool_limits(1)  # BLAS threads would fight for cores.
