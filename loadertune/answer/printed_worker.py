import torch


def in_a_worker_process() -> bool:
    """Returns False in the training process, even on a worker thread."""
    worker = torch.utils.data.get_worker_info()
    if worker is None:
        return False
    return getattr(worker, "worker_method", None) != "thread"
