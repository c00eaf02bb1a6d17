"""What `exec` tells the training processes. It travels in the environment, which all of them inherit."""

from dataclasses import dataclass, field

from loadertune.answer.keywords import Value
from loadertune.results import CallSite


@dataclass(frozen=True)
class TunedLoader:
    """One loader of a result: the facts by which it is recognised, and the answer that it gets."""

    site: CallSite
    framework: str | None
    samples: int | None
    batch_size: int | None
    shuffled: bool
    ranks: int
    # Loading is projected to add this long to each step, by waiting or by taking cores from the step.
    wait_seconds: float | None
    # It would add this long with the script's own settings. This is None if those settings stay.
    old_wait_seconds: float | None = None
    # A device is still busy with the last step for this long in each fetch.
    overlap_seconds: float = 0.0
    # These DataLoader keywords are set. There are none if the loader stays as it is.
    keywords: dict[str, Value] = field(default_factory=dict)
    # These two are the names of functions in the plan's module.
    init_worker: str | None = None
    wrap_dataset: str | None = None
    # True if the data checks allow the answer only with workers that persist.
    must_not_restart: bool = False
    # True if the answer forks workers, and the checks found that unsafe once the script has read a sample.
    is_unsafe_after_a_read: bool = False


@dataclass(frozen=True)
class Plan:
    """The tuned loaders, and the code that their answers need."""

    module: str  # This is the source of the answers' code.
    loaders: tuple[TunedLoader, ...]  # The training loader comes first.
    debug: bool
