import inspect
import threading
from typing import Any

import torch


def building_with(function: Any, adjust: Any) -> Any:
    """Wraps a function that does not pass keywords on to its DataLoader.

    `adjust` may change the arguments of each loader that the function builds.
    Loaders that other threads build meanwhile are left alone.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        loaders: Any = torch.utils.data.DataLoader
        original = loaders.__init__
        signature = inspect.signature(original)
        our_thread = threading.current_thread()

        def build(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs)
            if threading.current_thread() is our_thread:
                adjust(given.arguments)
            original(*given.args, **given.kwargs)

        vars(build)["__signature__"] = signature
        loaders.__init__ = build
        try:
            return function(*args, **kwargs)
        finally:
            loaders.__init__ = original

    return call
