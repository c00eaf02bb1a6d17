import contextlib
import copy
from typing import Any

from torch.utils.data import Subset

from loadertune.remedies.sample_cache.printed import Cached


class Untransformed:
    """Stands in for the transform's result. Any use of it fails."""

    def __init__(self, given: Any) -> None:
        self.given = given


def replace_transform(dataset: Any, stand_in: Any) -> tuple[Any, Any]:
    """A copy of the dataset with `stand_in`, and its own transform."""
    plain = copy.copy(dataset)
    if isinstance(dataset, Subset):
        plain.dataset, transform = replace_transform(dataset.dataset, stand_in)
    else:
        plain.transform, transform = stand_in, dataset.transform
    return plain, transform


class CachedReads(Cached):
    """Caches what comes before `transform`, which runs every time."""

    def __getitem__(self, index: Any) -> Any:
        if (read := super().__getitem__(index)) is None:
            return self.__wrapped__[index]
        given, rest = read
        first = replace_transform(self.__wrapped__, None)[1](given)
        return first if rest is None else (first, *rest)

    def _read(self, index: Any) -> Any:
        """None for a sample whose last step is not its one transform."""
        with contextlib.suppress(Exception):
            read = replace_transform(self.__wrapped__, Untransformed)[0][index]
            first, rest = (read[0], read[1:]) if type(read) is tuple else (read, None)
            if Untransformed not in map(type, (first.given, *(rest or ()))):
                return first.given, rest
        return None


def wrap_dataset(dataset: Any) -> Any:
    return CachedReads(dataset, megabytes=1024)
