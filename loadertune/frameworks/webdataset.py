"""A WebLoader is a pipeline whose first stage is the DataLoader."""

from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.results import FindingKind, Section

OUTER_STAGES = FindingKind(
    code="outer-stages",
    section=Section.SCRIPT,
    meaning="The pipeline stages that follow a WebLoader were not timed.",
    is_urgent=False,
)


class WebLoader(Framework):
    """Supports webdataset's WebLoader, by tuning the DataLoader at the start of its pipeline."""

    name = "webdataset"
    kinds = (OUTER_STAGES,)

    def owns(self, thing: Any) -> bool:
        """Returns True for an object whose `pipeline` is a list that begins with a DataLoader."""
        stages = getattr(thing, "__dict__", {}).get("pipeline")
        if not isinstance(stages, list) or not stages:
            return False
        first_stage_classes = type(stages[0]).__mro__
        return any(base.__module__ == "torch.utils.data.dataloader" for base in first_stage_classes)

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        """Returns the pipeline's DataLoader, with a note if later stages exist, since they are not timed."""
        loader, *later_stages = thing.pipeline
        if not later_stages:
            return Unwrapped(loader)
        message = "The stages after the WebLoader's workers run in the training process, and were not timed."
        return Unwrapped(loader, (OUTER_STAGES.finding(message),))
