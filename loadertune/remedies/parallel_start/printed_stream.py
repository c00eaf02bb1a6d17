from typing import Any

import torch

from loadertune.remedies.parallel_start.printed import SentAtOnce


class StreamSentAtOnce(SentAtOnce, torch.utils.data.IterableDataset[Any]):
    """Sends an IterableDataset to a new worker through shared memory."""

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)


def wrap_dataset(dataset: Any) -> Any:
    return StreamSentAtOnce(dataset)
