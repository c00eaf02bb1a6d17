import contextlib
import io
import multiprocessing
import numbers
import pickle
from typing import Any

import torch

from loadertune.remedies.printed_wrapper import Wrapper


class SamplePickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """As arrays, tensors load faster and a view takes no more room."""
        if type(thing) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                return torch.from_numpy, (thing.numpy(),)
        return NotImplemented


class Cached(Wrapper):
    """Keeps as many samples as fit in memory that all workers share.
    Samples must never change: no randomness, and no use of the epoch.
    """

    def __init__(self, dataset: Any, megabytes: int) -> None:
        storage = torch.UntypedStorage._new_shared(megabytes << 20)
        super().__init__(
            dataset,
            _memory=torch.empty(0, dtype=torch.uint8).set_(storage),
            _starts=torch.full((len(dataset),), -1).share_memory_(),
            _used=multiprocessing.get_context("spawn").Value("q"),
        )

    def __getitem__(self, index: Any) -> Any:
        starts, memory = self._starts.numpy(), self._memory.numpy().data
        is_number = isinstance(index, numbers.Integral)
        if not (is_number and 0 <= index < len(starts)):
            return self._read(index)
        if starts[index] >= 0:
            return pickle.loads(memory[starts[index] :])
        sample, used = self._read(index), self._used.get_obj()
        if used.value < len(memory):
            SamplePickler(file := io.BytesIO(), 5).dump(sample)
            size = file.tell()
            # With a timeout, since a worker may have died holding it.
            if self._used.acquire(timeout=0.005):
                start, used.value = used.value, used.value + size
                self._used.release()
                if start + size <= len(memory):
                    memory[start : start + size] = file.getbuffer()
                    starts[index] = start  # last, so none is half there
        return sample

    def _read(self, index: Any) -> Any:
        return self.__wrapped__[index]


def wrap_dataset(dataset: Any) -> Any:
    return Cached(dataset, megabytes=1024)
