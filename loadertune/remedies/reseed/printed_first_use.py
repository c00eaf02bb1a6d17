from typing import Any

import torch


def init_worker(worker_id: int) -> None:
    # The dataset builds a generator on first use, so read one sample first.
    info: Any = torch.utils.data.get_worker_info()
    info.dataset[worker_id % len(info.dataset)]
