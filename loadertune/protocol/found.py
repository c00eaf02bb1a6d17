"""Describes what a script's first run found: its loaders, their training steps, and how long it trains."""

from dataclasses import dataclass

from loadertune.results import CallSite, Failure, Finding, Settings
from loadertune.results.workload import OwnReads


@dataclass(frozen=True)
class TrainingStep:
    """One measurement of a script's step. `Workload` describes these fields, with `step_` before them."""

    seconds: float = 0.0
    cores: float = 0.0
    batches: int = 0
    products: int = 0
    overlap_seconds: float = 0.0
    warm_up_seconds: float = 0.0  # The first steps took this much longer in all, as they compiled or tuned.
    copy_seconds: float = 0.0  # This was taken off `seconds`, since trials copy each batch to the device.


@dataclass(frozen=True)
class RunLength:
    """How long a script trains, as far as its loops and variables show. None means unknown."""

    epochs: int | None = None
    batches: int | None = None  # This limits an epoch, which may then have fewer batches than the loader.
    steps: int | None = None  # This is the number of batches in the whole run.
    counts_updates: bool = False  # True if `steps` may count the optimizer's steps, and not batches.
    validations: int | None = None  # This is the number of validation passes in the whole run.
    source: str = ""  # This tells the user where in the script the numbers were found.


@dataclass(frozen=True)
class FoundLoader:
    """One of a script's loaders that is worth tuning, and how the script reads it."""

    number: int  # A script's loaders are numbered in the order in which it builds them.
    site: CallSite
    stop_at: tuple[int, int]  # Later runs stop as the loader with the first number begins this pass.
    step: TrainingStep
    passes: int | None = None  # This is how often the whole run goes over the loader.
    passes_from: str = ""  # This tells the user where the number of passes was found.
    batches: int | None = None  # This limits a pass, which may then have fewer batches than the loader.
    most_real_steps: int = 0  # A later run may take this many of the script's own steps with the loader.
    cycle: int = 1  # The optimizer takes one step for this many batches.
    findings: tuple[Finding, ...] = ()
    fed_from: int = 1  # In this pass over a validation loader, the script's own steps can be timed.
    also_trains: bool = False  # True if it is read beside the training loader, in the same steps.
    own_reads: OwnReads = OwnReads()
    learns: bool = True  # False if the script only runs a model, or has none.
    # If this loader is read in the middle of an epoch, the script gets there after this many batches.
    after_batches: int = 0


@dataclass(frozen=True)
class Flag:
    """A command-line argument of a script that seems to set a DataLoader keyword."""

    keyword: str
    name: str  # This is an option such as `--workers`, or a key that is given as `key=value`.
    switches: bool | None = None  # An option that takes no value sets the keyword to this.
    is_a_guess: bool = False  # True if the name could mean something else.

    def words_for(self, value: int | bool | str) -> tuple[str, ...]:
        """Returns the script's arguments that set its DataLoader keyword to this value, as in `--workers 4`.

        It returns no words if the flag is a switch that can only set another value.
        """
        if self.switches is not None:
            if value is self.switches:
                return (self.name,)
            return ()
        if self.name.startswith("-"):
            return (self.name, str(value))
        return (f"{self.name}={value}",)


@dataclass(frozen=True)
class BuiltAs:
    """Where a script built one of its loaders, and with which settings."""

    place: str
    settings: Settings | None  # This is None if the script dropped the loader without reading it.


@dataclass(frozen=True)
class FailedLoader:
    """A loader that raised in the script's own loop, or that gave it no batch in time."""

    number: int
    place: str
    settings: Settings
    failure: Failure


@dataclass(frozen=True)
class FoundLoaders:
    """All that a script's first run found. This is the answer to a `FindLoaders` request."""

    tuned: tuple[FoundLoader, ...]  # The training loader comes first.
    devices: tuple[str, ...] = ()  # These devices hold the model. There are none if no step ran.
    epochs_ended: int = 0  # The first run ended this many epochs. A later run may do so to reach a loader.
    by_rank: tuple["FoundLoaders", ...] = ()  # Each rank has its own, as it may number loaders differently.
    flags: tuple[Flag, ...] = ()
    built: tuple[BuiltAs, ...] = ()  # This has every loader of the script, by its number.
    epoch_ends: tuple[float, ...] = ()  # The script's own work took this long after each epoch that was seen.
    untuned_seconds: float = 0.0  # The passes over loaders that are not tuned add this much to each epoch.
    # The first run cut these passes short, before any training. Each entry has the form
    # ((loader number, pass number), batches read before the cut).
    cuts: tuple[tuple[tuple[int, int], int], ...] = ()
    needs_whole_passes: bool = False  # True if no pass before training may be cut short.

    @property
    def training(self) -> FoundLoader:
        """Returns the loader that the script trains on."""
        return self.tuned[0]
