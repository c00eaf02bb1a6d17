import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loadertune.remedies.printed_wrapper import Wrapper


@functools.cache
def thread_pool(threads: int, pid: int) -> ThreadPoolExecutor:
    """Returns one pool for each `pid`, since a fork copies no threads."""
    return ThreadPoolExecutor(threads)


class Threaded(Wrapper):
    """Reads the samples of a batch on several threads at once.

    This is safe only as long as reading a sample changes no shared state.
    """

    def __init__(self, dataset: Any, threads: int) -> None:
        super().__init__(dataset, _threads=threads)

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        pool = thread_pool(self._threads, os.getpid())
        if isinstance(self.__wrapped__, Wrapper):
            return self.__wrapped__._read_all(indices, pool.map)
        return list(pool.map(self.__wrapped__.__getitem__, indices))


def wrap_dataset(dataset: Any) -> Any:
    return Threaded(dataset, threads=8)
