import inspect
from typing import Any

import torch


def building_with(function: Any, adjust: Any) -> Any:
    """For a function that does not pass keywords on to its DataLoader.
    While it runs, `adjust` may change the arguments of each new loader.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        loaders: Any = torch.utils.data.DataLoader
        original = loaders.__init__

        def build(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            adjust(given)
            original(given.pop("self"), **given)

        vars(build)["__signature__"] = inspect.signature(original)
        loaders.__init__ = build
        try:
            return function(*args, **kwargs)
        finally:
            loaders.__init__ = original

    return call
