"""What a script's first run found: its loaders, their steps, and how long it trains."""

from dataclasses import dataclass

from loadertune.model.workload import TrainingStep
from loadertune.results import CallSite, Finding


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


@dataclass(frozen=True)
class FoundLoaders:
    tuned: tuple[FoundLoader, ...]  # the training loader first
    devices: tuple[str, ...] = ()  # that hold the model; none if no step ran
    epochs_ended: int = 0  # a later run may end as many, on its way to a loader
    by_rank: tuple["FoundLoaders", ...] = ()  # each may number its loaders differently

    @property
    def training(self) -> FoundLoader:
        return self.tuned[0]
