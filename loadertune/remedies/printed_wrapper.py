import copy
from typing import Any

import torch


class Wrapper(torch.utils.data.Dataset[Any]):
    """Stands in for a dataset, whose attributes it gets and sets."""

    def __init__(self, dataset: Any, **own: Any) -> None:
        # MONAI's loader looks for generators to seed, but not in dunder names.
        vars(self).update(own, __wrapped__=dataset, _wrapped=dataset)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        """Reads a batch with `apply`, which works like `map`."""
        return list(apply(self.__getitem__, indices))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)
