"""The two interfaces that the search uses: one takes measurements, and the other shows progress."""

from typing import Protocol

from loadertune.protocol.messages import Calibrate, Measure, Waits
from loadertune.results import Calibration, Estimate, Settings, Trial


class TrialBackend(Protocol):
    """Takes the measurements that the search asks for."""

    def measure(self, request: Measure, waits: Waits) -> Trial:
        """Times a DataLoader. `waits` says how long things should take, so that a hang can be detected."""

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        """Times a few small batches, from which the time of a run with any settings can be predicted."""

    def seconds_to_ready(self, settings: Settings) -> float:
        """Returns the time to build the dataset again for these settings, or 0 if there is no need.

        There is a need if each running process has changed its dataset in a way that would skew them.
        """

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Returns the settings of any workers left running in the process that would run this trial.

        Workers that are slow to start are kept, so that a later trial can use them again.
        """

    def busy_cpus(self) -> float:
        """Returns how many cores other programs have been using."""


class Listener(Protocol):
    """Shows the progress of a tuning."""

    def doing(self, what: str, is_trial: bool = False) -> None:
        """Shows the activity that starts now."""

    def warn(self, text: str) -> None:
        """Shows a warning at once."""

    def budget_began(self, seconds: float) -> None:
        """Reports that the time budget has started to run, and how long it is."""

    def budget_extended(self, seconds: float, why: str) -> None:
        """Reports the new length of the time budget, and the work that needed the extra time."""

    def measured(self, trial: Trial, estimate: Estimate | None) -> None:
        """Shows a finished trial, with the time of the whole training run as extrapolated from it."""
