"""The two interfaces through which the search reaches the outside: it measures, and it tells the user."""

from typing import Protocol

from loadertune.protocol.messages import Calibrate, Measure, Waits
from loadertune.results import Calibration, Estimate, Settings, Trial


class TrialBackend(Protocol):
    """Takes the measurements that the search asks for."""

    def measure(self, request: Measure, waits: Waits) -> Trial: ...

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration: ...

    def seconds_to_ready(self, settings: Settings) -> float:
        """Returns the time to build the dataset again, or 0 if a running process suits these settings."""

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Returns the settings of workers that an earlier trial left running, where this one would run."""

    def busy_cpus(self) -> float:
        """Returns how many cores other programs have been using."""


class Listener(Protocol):
    """Shows the progress of a tuning."""

    def doing(self, what: str, is_trial: bool = False) -> None: ...
    def warn(self, text: str) -> None: ...
    def budget_began(self, seconds: float) -> None: ...
    def budget_extended(self, seconds: float, why: str) -> None: ...
    def measured(self, trial: Trial, estimate: Estimate | None) -> None: ...
