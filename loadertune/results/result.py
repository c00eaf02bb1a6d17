"""The classes that a tuning returns, and that its result file holds."""

from dataclasses import dataclass
from typing import Literal

from loadertune.results.calibration import Calibration
from loadertune.results.finding import Finding
from loadertune.results.machine import Machine, Node
from loadertune.results.settings import Settings
from loadertune.results.trial import Trial
from loadertune.results.workload import Workload

SCHEMA = 1


@dataclass(frozen=True)
class Estimate:
    """The time and memory of the whole run with one set of settings, from trials or predicted."""

    settings: Settings
    projected_seconds: float
    error: float  # The relative standard error of `projected_seconds`.
    start_seconds: float  # The time until the first batch.
    epoch_seconds: float  # The time of an epoch after the first, without its shutdown.
    shutdown_seconds: float  # The time to shut the workers down once.
    run_start_seconds: float  # The time of all the starts in the run.
    run_shutdown_seconds: float  # The time of all the shutdowns in the run.
    batch_seconds: float  # The time from one batch to the next, once loading is steady.
    memory_bytes: int | None
    timed_whole: bool  # True if the run was timed whole, and not projected from a part.
    trials: int
    stalls: bool = False  # True if torch's wait for a worker to exit times out.
    eligible: bool = True  # False if the settings are ruled out.
    predicted: bool = False  # True if all or most of the time comes from the cost model, and not from trials.
    real_steps: bool = False  # True if it was timed in a script's own training loop.


@dataclass(frozen=True)
class Gain:
    """How many times faster the recommendation is than the baseline, with a 90% interval."""

    ratio: float
    low: float
    high: float
    rounds: int  # The rounds in which the two were timed again, or 0 if the figure comes from the search.
    interleaved: bool  # True if the two were timed in turns.
    real_steps: bool = False  # True if it was timed on a script's own steps, and not on a simulated step.


@dataclass(frozen=True)
class Choice:
    """A set of settings in the forms that a user needs, with its projected run time.

    `kwargs` holds only the plain DataLoader keywords. Remedies are set-up code, so only `snippet` has them.
    """

    settings: Settings
    kwargs: dict[str, int | bool | str]
    snippet: str
    projected_seconds: float | None  # This is None if the run was neither timed nor predicted.


@dataclass(frozen=True)
class Shortcut:
    """Flags that the user's script already has, such as `-j 4`, and the settings that they give a loader."""

    arguments: tuple[str, ...]
    settings: Settings
    projected_seconds: float


@dataclass(frozen=True)
class WholeRun:
    """A script's run from its first batch to its last, with all of its loaders. The verdict gives this."""

    baseline_seconds: float
    projected_seconds: float  # This is the run with the recommended settings.
    outside_seconds: float  # The part of both that is spent between epochs, or in untuned loaders.
    gain: Gain | None = None
    # If any loader's answer has remedies, this is the run with each loader's best keywords alone.
    keywords_only_seconds: float | None = None


@dataclass(frozen=True)
class Result:
    """Everything that a tuning found for one loader: its answer, its findings and its measurements.

    For a script, this is the training loader's result, and `other_loaders` holds those of the rest.
    """

    schema: int
    version: str
    machine: Machine
    workload: Workload
    baseline: Choice  # The settings that the user has now, or PyTorch's defaults.
    recommendation: Choice
    gain: Gain | None
    findings: tuple[Finding, ...]
    estimates: tuple[Estimate, ...]
    trials: tuple[Trial, ...]
    # Pairs of a training step's seconds and the worker count that is enough for it.
    sizing: tuple[tuple[float, int], ...] = ()
    data_check: Literal["passed", "unverified"] = "unverified"  # This is about the recommendation.
    tuning_seconds: float = 0.0
    check_seconds: float = 0.0
    interrupted: bool = False
    nodes: tuple[Node, ...] = ()  # This is filled in if there are several ranks. `machine` is then rank 0's.
    calibrations: tuple[Calibration, ...] = ()
    other_loaders: "tuple[Result, ...]" = ()  # A script may have others, as for validation.
    shortcut: Shortcut | None = None
    # Only a script has this. The other figures are for one loader and its steps.
    whole_run: WholeRun | None = None
    # If the answer has remedies, these are the best safe settings without any, with a comparable time.
    keywords_only: Choice | None = None
    # The loadertune options that the user gave, as words of a command line, without any private text.
    options: tuple[str, ...] = ()

    @property
    def loaders(self) -> "tuple[Result, ...]":
        """This result, and those of a script's other loaders."""
        return (self, *self.other_loaders)

    def estimate_of(self, settings: Settings) -> Estimate | None:
        """Return the estimate for exactly these settings, or None if the result has none."""
        for estimate in self.estimates:
            if estimate.settings == settings:
                return estimate
        return None


def is_safe_as_it_is(result: Result) -> bool:
    """Return True if no finding rules out the settings that the user has now, in any of the loaders."""
    for loader in result.loaders:
        if any(finding.rules_out(loader.baseline.settings) for finding in loader.findings):
            return False
    return True
