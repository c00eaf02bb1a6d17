"""The interface through which the search measures. Real processes and a simulator both implement it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from loadertune.model.messages import Calibrate, Measure, Waits
from loadertune.results import Calibration, Context, Estimate, Settings, Trial

Filter = Callable[[Settings], bool]


def anything(settings: Settings) -> bool:
    return True


@dataclass(frozen=True)
class SearchSpace:
    contexts: tuple[Context, ...]  # the preferred one first
    max_workers: int
    cpus: float
    platform: str = "linux"
    can_pin: bool = False
    pins_now: bool = False  # so answers do too, unless they are faster without
    remedies: bool = True
    out_of_order: bool = False


class Bench(Protocol):
    def measure(self, request: Measure, waits: Waits) -> Trial: ...

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration: ...

    def seconds_to_ready(self, settings: Settings) -> float:
        """The time to build the dataset again, or 0 if a running process suits these settings."""

    def kept_workers(self, settings: Settings) -> Settings | None:
        """The settings of workers that an earlier trial left running, and that this one could reuse."""

    def busy_cpus(self) -> float:
        """How many cores other programs have been using."""


class Listener(Protocol):
    def doing(self, what: str, is_trial: bool = False) -> None: ...
    def budget_began(self, seconds: float) -> None: ...
    def budget_extended(self, seconds: float, why: str) -> None: ...
    def measured(self, trial: Trial, estimate: Estimate | None) -> None: ...
