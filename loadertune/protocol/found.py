"""What a script's first run found: its loaders, their steps, and how long it trains."""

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
    """As far as the script shows it."""

    epochs: int | None = None
    batches: int | None = None  # in an epoch, if it may be fewer than the loader has
    steps: int | None = None  # batches in the whole run
    counts_updates: bool = False  # `steps` may count the optimizer's instead
    validations: int | None = None
    source: str = ""


@dataclass(frozen=True)
class FoundLoader:
    number: int  # among the loaders, in the order in which they were built
    site: CallSite
    stop_at: tuple[int, int]  # later runs stop as this loader begins this pass
    step: TrainingStep
    passes: int | None = None  # over the run
    passes_from: str = ""
    batches: int | None = None  # in a pass, if it may be fewer than the loader has
    most_real_steps: int = 0  # that a later run may take with it
    cycle: int = 1  # batches for one step of the optimizer
    findings: tuple[Finding, ...] = ()
    fed_from: int = 1  # the pass in which a validation loader's real steps can be had
    also_trains: bool = False  # it is read beside the training loader, in the same steps
    own_reads: OwnReads = OwnReads()
    learns: bool = True  # False if the script only runs a model, or has none.
    after_batches: int = (
        0  # It is read in the middle of an epoch, and the first needs this many to get there.
    )


@dataclass(frozen=True)
class Flag:
    """An argument of the script's that seems to set a DataLoader keyword."""

    keyword: str
    name: str  # an option, or a key that is given as key=value
    switches: bool | None = None  # to this, if it takes no value
    is_a_guess: bool = False  # its name could mean something else

    def words_for(self, value: int | bool | str) -> tuple[str, ...]:
        if self.switches is not None:
            return (self.name,) if value is self.switches else ()
        return (self.name, str(value)) if self.name.startswith("-") else (f"{self.name}={value}",)


@dataclass(frozen=True)
class BuiltAs:
    place: str
    settings: Settings | None  # None if it was dropped unread


@dataclass(frozen=True)
class FailedLoader:
    """A loader that raised in the script's own loop, or that gave it no batch in time."""

    number: int
    place: str
    settings: Settings
    failure: Failure


@dataclass(frozen=True)
class FoundLoaders:
    tuned: tuple[FoundLoader, ...]  # the training loader first
    devices: tuple[str, ...] = ()  # that hold the model; none if no step ran
    epochs_ended: int = 0  # a later run may end as many, on its way to a loader
    by_rank: tuple["FoundLoaders", ...] = ()  # each may number its loaders differently
    flags: tuple[Flag, ...] = ()
    built: tuple[BuiltAs, ...] = ()  # every loader, by its number
    epoch_ends: tuple[float, ...] = ()  # The script's own work took this long after each epoch that was seen.
    untuned_seconds: float = 0.0  # The passes over loaders that are not tuned add this much to each epoch.
    # For each pass that the first run cut short before any training, by its loader's number and its own,
    # this says after how many batches.
    cuts: tuple[tuple[tuple[int, int], int], ...] = ()
    needs_whole_passes: bool = False  # True if no pass before training may be cut short.

    @property
    def training(self) -> FoundLoader:
        return self.tuned[0]
