"""What a tuning returns and what its file holds."""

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
    """One setting's whole run, pooled over its trials or predicted."""

    settings: Settings
    projected_seconds: float
    error: float  # relative standard error
    start_seconds: float  # until the first batch
    epoch_seconds: float  # a later epoch, without its shutdown
    shutdown_seconds: float  # once
    run_start_seconds: float  # these two are summed over the run
    run_shutdown_seconds: float
    batch_seconds: float  # the steady rate
    memory_bytes: int | None
    timed_whole: bool
    trials: int
    stalls: bool = False
    eligible: bool = True
    predicted: bool = False  # by the cost model, wholly or for the most part
    real_steps: bool = False  # timed in a script's own loop


@dataclass(frozen=True)
class Gain:
    """The baseline's run time over the recommendation's, with a 90% interval."""

    ratio: float
    low: float
    high: float
    rounds: int  # of the race; 0 when the figure comes from the search
    interleaved: bool
    real_steps: bool = False  # a script's own, and not a stand-in's


@dataclass(frozen=True)
class Choice:
    """`kwargs` holds the plain keywords. Remedies are code, so only `snippet` has them."""

    settings: Settings
    kwargs: dict[str, int | bool | str]
    snippet: str
    projected_seconds: float | None  # None if it was neither timed nor predicted


@dataclass(frozen=True)
class Shortcut:
    """Arguments of the script's own, and the settings that a loader was seen to get from them."""

    arguments: tuple[str, ...]
    settings: Settings
    projected_seconds: float


@dataclass(frozen=True)
class WholeRun:
    """A script's run from its first batch to its last, with all of its loaders. The verdict gives this."""

    baseline_seconds: float
    projected_seconds: float  # with the answer
    outside_seconds: float  # of both, spent between epochs and with loaders that were not tuned
    gain: Gain | None = None
    # If any loader's answer has remedies, this is the run with each loader's best keywords alone.
    keywords_only_seconds: float | None = None


@dataclass(frozen=True)
class Result:
    schema: int
    version: str
    machine: Machine
    workload: Workload
    baseline: Choice
    recommendation: Choice
    gain: Gain | None
    findings: tuple[Finding, ...]
    estimates: tuple[Estimate, ...]
    trials: tuple[Trial, ...]
    sizing: tuple[tuple[float, int], ...] = ()  # (step seconds, workers that are enough)
    data_check: Literal["passed", "unverified"] = "unverified"  # of the recommendation
    tuning_seconds: float = 0.0
    check_seconds: float = 0.0
    interrupted: bool = False
    nodes: tuple[Node, ...] = ()  # with several ranks; `machine` is rank 0's
    calibrations: tuple[Calibration, ...] = ()
    other_loaders: "tuple[Result, ...]" = ()  # of a script, such as its validation loader
    shortcut: Shortcut | None = None
    whole_run: WholeRun | None = None  # of a script; the other figures are for one loader and its steps
    # If the answer has remedies, these are the best safe settings without any. Their time compares with its.
    keywords_only: Choice | None = None
    # These are the options of ours that the user gave, as a command line has them, less any private text.
    options: tuple[str, ...] = ()

    @property
    def loaders(self) -> "tuple[Result, ...]":
        """This result, and those of a script's other loaders."""
        return (self, *self.other_loaders)

    def estimate_of(self, settings: Settings) -> Estimate | None:
        return next((estimate for estimate in self.estimates if estimate.settings == settings), None)


def is_safe_as_it_is(result: Result) -> bool:
    """Whether no finding rules out the settings that the user has now."""
    loaders = result, *result.other_loaders
    return not any(finding.rules_out(own.baseline.settings) for own in loaders for finding in own.findings)
