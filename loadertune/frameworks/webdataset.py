"""A WebLoader is a pipeline whose first stage is the DataLoader."""

from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.results import Finding


class WebLoader(Framework):
    name = "webdataset"

    def owns(self, thing: Any) -> bool:
        stages = getattr(thing, "__dict__", {}).get("pipeline")
        kinds = type(stages[0]).__mro__ if isinstance(stages, list) and stages else ()
        return any(kind.__module__ == "torch.utils.data.dataloader" for kind in kinds)

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        loader, *later_stages = thing.pipeline
        message = "The stages after the WebLoader's workers run in the training process, and were not timed."
        return Unwrapped(loader, (Finding("outer-stages", message),) if later_stages else ())
