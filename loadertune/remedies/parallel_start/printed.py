import multiprocessing
import operator
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from loadertune.remedies.printed_wrapper import Wrapper


def unpickled(shared: torch.Tensor) -> Any:
    return pickle.loads(shared.numpy().data)


class SentAtOnce(Wrapper):
    """Sends the dataset to a new worker through shared memory. A pipe would
    hold up the next worker until this one has done its imports.
    """

    def __init__(self, dataset: Any) -> None:
        batched = getattr(dataset, "__getitems__", None)
        super().__init__(dataset, __getitems__=batched)

    def __reduce__(self) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            # Any other copy is plain, and shares no tensor with this one.
            return operator.getitem, ([self.__wrapped__], 0)
        pickled = bytearray(ForkingPickler.dumps(self.__wrapped__))
        shared = torch.frombuffer(pickled, dtype=torch.uint8).clone()
        vars(self)["_shared"] = shared  # alive until the worker has it
        return unpickled, (shared,)


def wrap_dataset(dataset: Any) -> Any:
    return SentAtOnce(dataset)
