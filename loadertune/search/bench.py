"""All that the search knows of the world. Real hosts, a simulator and a recording each provide it."""

from dataclasses import dataclass
from typing import Protocol

from loadertune.model.calibration import Calibration
from loadertune.model.messages import Calibrate, Measure, Waits
from loadertune.model.result import Estimate
from loadertune.model.settings import Context, Settings
from loadertune.model.trial import Trial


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
    def measure(self, request: Measure, waits: Waits) -> Trial: ...

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration: ...

    def seconds_to_ready(self, settings: Settings) -> float:
        """To build the dataset again, if no process that has it is fit for these settings."""

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Those still running where these settings would be timed."""

    def busy_cpus(self) -> float:
        """That other programs have been using."""


class Listener(Protocol):
    def doing(self, what: str) -> None: ...
    def budget_began(self, seconds: float) -> None: ...
    def budget_extended(self, seconds: float, why: str) -> None: ...
    def measured(self, trial: Trial, estimate: Estimate | None) -> None: ...
