import inspect
from typing import Any

import torch

from loadertune.answer.printed_chain import chained


def building_with(
    function: Any,
    datasets: list[str],
    keywords: dict[str, Any],
    init: Any = None,
    wrap: Any = None,
) -> Any:
    """For a function that does not pass these keywords on to its DataLoader.
    While it runs, loaders of datasets of the named classes get them anyway.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        loaders: Any = torch.utils.data.DataLoader
        original = loaders.__init__

        def build(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            if type(given["dataset"]).__name__ in datasets:
                given.update(keywords)
                if init:
                    own = given.get("worker_init_fn")
                    given["worker_init_fn"] = chained(init, own)
                if wrap:
                    given["dataset"] = wrap(given["dataset"])
            original(given.pop("self"), **given)

        vars(build)["__signature__"] = inspect.signature(original)
        loaders.__init__ = build
        try:
            return function(*args, **kwargs)
        finally:
            loaders.__init__ = original

    return call
