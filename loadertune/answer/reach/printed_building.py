import inspect
import threading
from typing import Any

import torch


def building_with(function: Any, adjust: Any) -> Any:
    """Wraps a function that does not pass keywords on to its DataLoader.

    While the function runs, `adjust` may change the arguments of each
    DataLoader that it builds. Those of other threads are left alone.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        loader_class: Any = torch.utils.data.DataLoader
        original_init = loader_class.__init__
        signature = inspect.signature(original_init)
        our_thread = threading.current_thread()

        def adjusted_init(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs)
            if threading.current_thread() is our_thread:
                adjust(given.arguments)
            original_init(*given.args, **given.kwargs)

        vars(adjusted_init)["__signature__"] = signature
        loader_class.__init__ = adjusted_init
        try:
            return function(*args, **kwargs)
        finally:
            loader_class.__init__ = original_init

    return call
