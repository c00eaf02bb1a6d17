"""What the data checks saw. A reading is a few hashed epochs under one setting, and is never saved."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from loadertune.results import BatchShape, Failure, Settings, Start, Workload

COLLATED = -1  # the place in a group that stands for the whole collated batch
MANY_WORKERS = 1_000_000


@dataclass(frozen=True)
class Pose:
    """The worker that a process of ours pretends to be."""

    id: int
    workers: int
    epoch: int = 0  # each has other seeds
    has_first_seed: bool = False  # worker 0's, in place of its own

    def on_first_seed(self) -> "Pose":
        return replace(self, has_first_seed=True)

    def on_own_seed(self) -> "Pose":
        return replace(self, has_first_seed=False)


ALONE, SECOND_OF_TWO = Pose(0, 1), Pose(1, 2)


@dataclass(frozen=True)
class Sample:
    """One sample, hashed field by field."""

    worker: int
    values: dict[str, int]
    # Map-style only:
    key: tuple[int, int] = (0, 0)  # which of the fixed groups of indices, and where in it
    reseeded: bool = False  # read with the global generators reset
    sketches: dict[str, tuple[float, ...]] = field(default_factory=dict)  # to forgive rounding
    rows: dict[str, list[int]] = field(default_factory=dict)  # of a stream that may batch for itself


@dataclass(frozen=True)
class EpochRead:
    epoch: int  # as given to set_epoch
    samples: list[Sample]
    complete: bool
    seconds: float
    states: dict[int, dict[str, str]] = field(default_factory=dict)  # each worker's, after its first samples
    later_state: dict[str, str] = field(default_factory=dict)  # worker 0's, after reading those again
    main_state: dict[str, str] = field(default_factory=dict)  # before the pass

    def of(self, worker: int) -> list[Sample]:
        return [sample for sample in self.samples if sample.worker == worker]

    @property
    def workers(self) -> list[int]:
        return sorted({sample.worker for sample in self.samples})


@dataclass(frozen=True)
class Reading:
    settings: Settings
    passes: list[EpochRead] = field(default_factory=list)
    failure: Failure | None = None
    process: int = 0  # two builds of a dataset may differ, so only one trial process's readings must agree
    records: dict[str, list[str]] = field(default_factory=dict)  # what each check recorded, by its name
    overwritten: list[str] = field(default_factory=list)  # fields that changed on their way from the worker
    opaque: list[str] = field(default_factory=list)  # fields that could not be hashed
    generators: dict[str, str] = field(default_factory=dict)  # attribute: its kind
    sets_epoch: list[str] = field(default_factory=list)  # the objects that have set_epoch
    batch: BatchShape = field(default_factory=BatchShape)
    sample_seconds: float = 0.0
    cache: str | None = None
    threaded: bool = False  # kept several cores busy, though torch was held to one
    libraries: tuple[str, ...] = ()  # imported by now, of those that a remedy asks about
    start: Start | None = None
    endless: bool = False  # a stream whose source never ends
    leak: float | None = None  # bytes that a worker keeps for each sample, if that was measured
    worker_cores: list[tuple[int, ...]] = field(default_factory=list)  # that each may run on
    allowed_cores: int = 0  # before any library could change that
    posed: dict[Pose, list[Sample]] = field(default_factory=dict)  # the beginnings of a stream's shares
    peers: list["Reading"] = field(default_factory=list)  # from rank 1 on; this one is rank 0's


@dataclass
class Evidence:
    """All of a tuning's readings."""

    readings: list[Reading] = field(default_factory=list)
    references: list[Reading] = field(default_factory=list)  # in-process, to compare the others with
    one_of_many: Reading | None = None  # of a stream, by a worker told that it is one of a million
    posed: dict[Pose, list[Sample]] | None = None
    after_a_read: Reading | None = None  # by workers forked from a process that has read in-process
    changed_by_worker_init: list[str] = field(default_factory=list)

    def reference_for(self, reading: Reading) -> Reading | None:
        """Preferably from the same process, since two builds of a dataset may differ by themselves."""
        good = [reference for reference in self.references if not reference.failure]
        return max(reversed(good), key=lambda reference: reference.process == reading.process, default=None)

    def seen_as(self, view: Callable[[Reading], Reading]) -> "Evidence":
        readings, references = list(map(view, self.readings)), list(map(view, self.references))
        one_of_many = self.one_of_many and view(self.one_of_many)
        return replace(self, readings=readings, references=references, one_of_many=one_of_many)

    def reading_of(self, settings: Settings, workload: Workload) -> Reading | None:
        """One whose workers saw the data as these settings' would."""

        def traits(some: Settings) -> tuple[object, ...]:
            workers = some.num_workers if workload.stream else min(some.num_workers, 2)
            return workers, some.multiprocessing_context, some.persistent_workers, some.remedies

        matches = (r for r in reversed(self.readings) if traits(r.settings) == traits(settings))
        return next((reading for reading in matches if len(reading.passes) > 1), None)


@dataclass(frozen=True)
class Hotspot:
    function: str
    share: float


@dataclass(frozen=True)
class TimeSpent:
    functions: tuple[Hotspot, ...] = ()
    transforms: tuple[tuple[str, float], ...] = ()  # each one's seconds for a sample, in their order
    widened: tuple[tuple[str, int], ...] = ()  # fields that would fit in uint8, and the bytes that it saves
