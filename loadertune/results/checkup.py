"""The classes that `loadertune check` returns, and that its result file holds."""

from dataclasses import dataclass
from typing import Literal

from loadertune.results.finding import Finding
from loadertune.results.machine import Like
from loadertune.results.settings import Settings

CHECK_SCHEMA = 1

Outcome = Literal["passed", "problem", "unverified"]
# The settings are the loader's own, have the count of --workers, or are an example for a bare dataset.
SettingsFrom = Literal["own", "asked", "example"]


@dataclass(frozen=True)
class CheckedLoader:
    """The outcome of the data checks for one loader, with the settings that it was checked with."""

    name: str  # This is the TARGET, or the line of the script that builds the loader.
    outcome: Outcome
    settings: Settings | None  # This is None if the loader could not be reached.
    settings_from: SettingsFrom = "own"
    # These are the problems, or else what could not be decided. A loader that passed has none.
    findings: tuple[Finding, ...] = ()
    # These did not count against the loader: what was allowed, and what holds only for other settings.
    notes: tuple[Finding, ...] = ()
    samples_read: int = 0  # The number of different samples that were read in one epoch.
    was_read_whole: bool = False  # True if those were all of a stream's samples.
    samples_in_all: int | None = None  # The number of samples in the dataset, if that is known.


@dataclass(frozen=True)
class CheckResult:
    """The outcome of `loadertune check`, for one loader or for all of a script's loaders."""

    schema: int
    kind: Literal["check"]
    version: str
    target: str
    outcome: Outcome  # This is the worst of the loaders' outcomes.
    loaders: tuple[CheckedLoader, ...]
    is_a_script: bool = False
    like: Like | None = None
    ranks: int = 1
    allowed: tuple[str, ...] = ()  # These codes were found, and --allow accepted them.
    notes: tuple[Finding, ...] = ()  # These say what became of the files that a script wrote.

    def __post_init__(self) -> None:
        if not self.loaders:
            raise ValueError("it has no loaders")

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Every finding that kept one of the loaders from passing."""
        findings: list[Finding] = []
        for loader in self.loaders:
            findings += loader.findings
        return tuple(findings)
