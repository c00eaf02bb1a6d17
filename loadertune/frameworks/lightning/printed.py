import os


def seed_as_lightning_does(worker_id: int) -> None:
    """Seeds this worker, which Lightning skips if it has a worker_init_fn."""
    if not int(os.environ.get("PL_SEED_WORKERS", 0)):
        return
    from lightning.fabric.utilities.seed import pl_worker_init_function

    pl_worker_init_function(worker_id)


def init_worker(worker_id: int) -> None:
    seed_as_lightning_does(worker_id)
