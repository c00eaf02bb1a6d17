import copy
from typing import Any

from torch.utils.data import Subset

from loadertune.remedies.sample_cache.printed import Cached


def split_off_transform(dataset: Any) -> tuple[Any, Any]:
    """A copy of the dataset that only reads, and its transform."""
    plain = copy.copy(dataset)
    if isinstance(dataset, Subset):
        plain.dataset, transform = split_off_transform(dataset.dataset)
    else:
        plain.transform, transform = (lambda read: read), dataset.transform
    return plain, transform


class CachedReads(Cached):
    """Caches what comes before `transform`, which runs every time."""

    def __getitem__(self, index: Any) -> Any:
        read = super().__getitem__(index)
        _, transform = split_off_transform(self.__wrapped__)
        if isinstance(read, tuple):
            return transform(read[0]), *read[1:]
        return transform(read)

    def _read(self, index: Any) -> Any:
        return split_off_transform(self.__wrapped__)[0][index]


def wrap_dataset(dataset: Any) -> Any:
    return CachedReads(dataset, megabytes=1024)
