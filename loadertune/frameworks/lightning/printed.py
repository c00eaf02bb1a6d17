import os


def init_worker(worker_id: int) -> None:
    # Lightning seeds only workers that have no worker_init_fn.
    if int(os.environ.get("PL_SEED_WORKERS", 0)):
        from lightning.fabric.utilities.seed import pl_worker_init_function

        pl_worker_init_function(worker_id)
