from typing import Any

import torch


def init_worker(worker_id: int) -> None:
    # Read one sample, so that the dataset builds the generators to reseed.
    info: Any = torch.utils.data.get_worker_info()
    info.dataset[worker_id % len(info.dataset)]
