"""All that the search knows of the world. A live host and a recorded landscape both provide it."""

from dataclasses import dataclass
from typing import Protocol

from loadertune.model.settings import Context, Settings
from loadertune.model.trial import Purpose, Trial
from loadertune.model.workload import Workload


@dataclass(frozen=True)
class Space:
    contexts: tuple[Context, ...]  # the preferred one first
    max_workers: int
    cpus: float
    platform: str = "linux"
    can_pin: bool = False
    remedies: bool = True
    out_of_order: bool = False


class Bench(Protocol):
    space: Space
    workload: Workload
    trials: list[Trial]

    def allows(self, settings: Settings) -> bool:
        """Nothing known so far rules these settings out."""

    def affords(self, settings: Settings, purpose: Purpose) -> bool:
        """There is time to measure them now."""

    def measure(
        self, settings: Settings, purpose: Purpose, hopeless_batch_seconds: float | None = None
    ) -> Trial:
        """Runs a trial and appends it to `trials`."""
