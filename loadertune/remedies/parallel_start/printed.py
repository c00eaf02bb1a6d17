import multiprocessing.reduction
import operator
import pickle
from typing import Any

import torch

from loadertune.remedies.printed_fallback import warn_of_fallback
from loadertune.remedies.printed_wrapper import Wrapper


def pickler_for_a_new_process() -> Any:
    """Returns multiprocessing's `dumps` if a process is starting, or None."""
    try:
        if multiprocessing.context.get_spawning_popen() is not None:
            return multiprocessing.reduction.ForkingPickler.dumps
    except (AttributeError, TypeError):
        warn_of_fallback("This Python starts processes in a new way")
    return None


def unpickle_dataset(shared: torch.Tensor) -> Any:
    """Rebuilds the dataset in a new worker, from bytes in shared memory."""
    return pickle.loads(shared.numpy().data)


class SentAtOnce(Wrapper):
    """Sends the dataset to a new worker through shared memory.

    A large dataset would fill the usual pipe. The next worker could then not
    start until this one had finished its imports and read the pipe.
    """

    def __init__(self, dataset: Any) -> None:
        read_batch = getattr(dataset, "__getitems__", None)
        super().__init__(dataset, __getitems__=read_batch)

    def __reduce__(self) -> Any:
        """Pickles the dataset into shared memory if a worker is starting."""
        dumps = pickler_for_a_new_process()
        if dumps is None:
            # This unpickles as the bare dataset.
            return operator.getitem, ([self.__wrapped__], 0)
        pickled = bytearray(dumps(self.__wrapped__))
        shared = torch.frombuffer(pickled, dtype=torch.uint8).clone()
        # The tensor must stay alive until the worker has read it.
        vars(self).update(_shared=shared)
        return unpickle_dataset, (shared,)


def wrap_dataset(dataset: Any) -> Any:
    return SentAtOnce(dataset)
