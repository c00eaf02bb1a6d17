import contextlib
import copy
import functools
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
        return plain, transform
    plain.transform = stand_in
    # The datasets of torchvision hold it a second time, in `transforms`.
    pair = getattr(dataset, "transforms", None)
    if type(pair).__name__ == "StandardTransform":
        plain.transforms, _ = replace_transform(pair, stand_in)
    return plain, dataset.transform


class CachedReads(Cached):
    """Caches what comes before `transform`, which runs every time."""

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        _, transform = replace_transform(self.__wrapped__, None)
        if not transform:
            return list(apply(self.__wrapped__.__getitem__, indices))
        reads = super()._read_all(indices, apply)
        finish = functools.partial(self._finish, transform)
        return list(apply(finish, indices, reads))

    def _finish(self, transform: Any, index: Any, read: Any) -> Any:
        if read is None:
            return self.__wrapped__[index]
        given, rest = read
        first = transform(given)
        return first if rest is None else (first, *rest)

    def _source(self) -> Any:
        return replace_transform(self.__wrapped__, None)[0]

    def _read(self, index: Any) -> Any:
        """None for a sample whose last step is not its one transform."""
        with contextlib.suppress(Exception):
            read = replace_transform(self.__wrapped__, Untransformed)[0][index]
            first, rest = read, None
            if type(read) is tuple:
                first, rest = read[0], read[1:]
            if Untransformed not in map(type, (first.given, *(rest or ()))):
                return first.given, rest
        return None


def wrap_dataset(dataset: Any) -> Any:
    return CachedReads(dataset, megabytes=1024)
