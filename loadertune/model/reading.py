"""What a data check saw. Readings are judged and dropped, never saved."""

from dataclasses import dataclass, field

from loadertune.model.calibration import Start
from loadertune.model.settings import Settings
from loadertune.model.trial import Failure
from loadertune.model.workload import BatchShape, ThreadControl

COLLATED = -1  # the place in a group that stands for the whole collated batch


@dataclass(frozen=True)
class Sample:
    """One sample, hashed field by field."""

    worker: int
    values: dict[str, int]
    # Map-style only:
    key: tuple[int, int] = (0, 0)  # which of the fixed groups of indices, and where in it
    pinned: bool = False  # read with the global generators reset
    sketches: dict[str, tuple[float, ...]] = field(default_factory=dict)  # to forgive rounding
    # Streams that batch for themselves: the rows in each field, and a sum of their hashes.
    rows: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    epoch: int  # as given to set_epoch
    samples: list[Sample]
    complete: bool
    seconds: float
    states: dict[int, dict[str, str]] = field(default_factory=dict)  # each worker's, after its first samples
    host_state: dict[str, str] = field(default_factory=dict)  # before the pass

    def of(self, worker: int) -> list[Sample]:
        return [sample for sample in self.samples if sample.worker == worker]

    @property
    def workers(self) -> list[int]:
        return sorted({sample.worker for sample in self.samples})


@dataclass(frozen=True)
class Reading:
    settings: Settings
    passes: list[Pass] = field(default_factory=list)
    failure: Failure | None = None
    host: int = 0  # two builds of a dataset may differ, so only one host's readings must agree
    moved_handles: list[str] = field(default_factory=list)
    garbled: list[str] = field(default_factory=list)  # fields that changed on their way from the worker
    opaque: list[str] = field(default_factory=list)  # fields that could not be hashed
    generators: dict[str, str] = field(default_factory=dict)  # attribute: its kind
    sets_epoch: list[str] = field(default_factory=list)  # the objects that have set_epoch
    batch: BatchShape = field(default_factory=BatchShape)
    sample_seconds: float = 0.0
    cache: str | None = None
    threaded: bool = False  # kept several cores busy, though torch was held to one
    thread_controls: tuple[ThreadControl, ...] = ()
    start: Start | None = None
    peers: list["Reading"] = field(default_factory=list)  # from rank 1 on; this one is rank 0's


@dataclass(frozen=True)
class Hotspot:
    function: str
    share: float
