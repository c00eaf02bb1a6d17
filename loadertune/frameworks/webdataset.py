"""A WebLoader is a pipeline whose first stage is the DataLoader."""

from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.results import FindingKind, Section

OUTER_STAGES = FindingKind(
    code="outer-stages",
    section=Section.SCRIPT,
    meaning="the stages that follow a WebLoader were not timed",
    is_urgent=False,
)


class WebLoader(Framework):
    name = "webdataset"
    kinds = (OUTER_STAGES,)

    def owns(self, thing: Any) -> bool:
        stages = getattr(thing, "__dict__", {}).get("pipeline")
        if not isinstance(stages, list) or not stages:
            return False
        return any(base.__module__ == "torch.utils.data.dataloader" for base in type(stages[0]).__mro__)

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        loader, *later_stages = thing.pipeline
        if not later_stages:
            return Unwrapped(loader)
        message = "The stages after the WebLoader's workers run in the training process, and were not timed."
        return Unwrapped(loader, (OUTER_STAGES.finding(message),))
