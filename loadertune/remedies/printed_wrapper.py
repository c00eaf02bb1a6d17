import copy
from typing import Any

import torch


class Wrapper(torch.utils.data.Dataset[Any]):
    """Wraps a dataset, and forwards indexing and attributes to it."""

    def __init__(self, dataset: Any, **own: Any) -> None:
        """Keeps `own` on the wrapper, as assignments go to the dataset."""
        # MONAI's loader looks for generators to seed, but not in dunder names.
        vars(self).update(own, __wrapped__=dataset, _wrapped=dataset)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        """Reads a batch with `apply`, which is `map` or a thread pool's."""
        return list(apply(self.__getitem__, indices))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __copy__(self) -> Any:
        """Copies the bare dataset, so that editing the copy is harmless."""
        return copy.copy(self.__wrapped__)
