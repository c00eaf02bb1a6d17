"""What the data checks saw. A reading is a few hashed epochs under one setting, and is never saved."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from loadertune.protocol.split import Split
from loadertune.results import BatchShape, Failure, Finding, Settings, Start, Workload

COLLATED = -1  # The place in a group that stands for the whole collated batch.
MANY_WORKERS = 1_000_000


@dataclass(frozen=True)
class FakeWorker:
    """A worker that one of our processes pretends to be, to see which samples the dataset would give it."""

    id: int
    num_workers: int
    epoch: int = 0  # Each epoch has other seeds.
    other_seed: int = 0  # Unless this is 0, the global generators get another seed than the worker's own.

    @classmethod
    def one_of(cls, num_workers: int) -> "FakeWorker":
        """Returns the last worker but one, since the very last may be given the rows that are left over."""
        return cls(num_workers - 2, num_workers)


ALONE = FakeWorker(0, 1)
SECOND_OF_TWO = FakeWorker(1, 2)


@dataclass(frozen=True)
class Sample:
    """One sample, hashed field by field."""

    worker: int
    values: dict[str, int]

    # These three are for map-style datasets only.
    key: tuple[int, int] = (0, 0)  # Which of the fixed groups of indices it is from, and its place there.
    reseeded: bool = False  # True if it was read with the global generators reset.
    # A few sums of each float field, by which a difference in rounding is told from a real one.
    sketches: dict[str, tuple[float, ...]] = field(default_factory=dict)

    # The hash of each row of each field, for a stream whose samples may really be batches.
    rows: dict[str, list[int]] = field(default_factory=dict)
    # For each field of a stream's sample that is a row of numbers, how many fall into each of a few bins.
    tallies: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class EpochRead:
    """One pass of a reading. A *state* maps the path of each of the dataset's attributes to its value."""

    epoch: int  # The number that was given to `set_epoch`.
    samples: list[Sample]
    complete: bool  # False if the pass was cut short.
    seconds: float
    states: dict[int, dict[str, str]] = field(default_factory=dict)  # Each worker's, after its first fetch.
    later_state: dict[str, str] = field(default_factory=dict)  # Worker 0's, after making that fetch again.
    main_state: dict[str, str] = field(default_factory=dict)  # The trial process's, before the pass.

    def of(self, worker: int) -> list[Sample]:
        return [sample for sample in self.samples if sample.worker == worker]

    @property
    def workers(self) -> list[int]:
        return sorted({sample.worker for sample in self.samples})


@dataclass(frozen=True)
class Reading:
    """The answer to a `Read` request. What only one check needs belongs in `measurements`, not in a field."""

    settings: Settings
    passes: list[EpochRead] = field(default_factory=list)
    failure: Failure | None = None
    # The number of the trial process. Two builds of a dataset may differ, so only its readings must agree.
    process: int = 0
    peers: list["Reading"] = field(default_factory=list)  # The other ranks' readings. This one is rank 0's.

    # What each check's probe measured, by the check's name.
    measurements: dict[str, Any] = field(default_factory=dict)
    # What made it unsafe to start the workers at all, if the reading was called off.
    hazards: list[Finding] = field(default_factory=list)

    # Several checks need these to make sense of the samples.
    opaque: list[str] = field(default_factory=list)  # The fields that could not be hashed.
    generators: dict[str, str] = field(default_factory=dict)  # The library of each generator, by its path.
    sets_epoch: list[str] = field(default_factory=list)  # The paths of the objects that have `set_epoch`.
    # With persistent workers, these are the paths of what `set_epoch` changes and the sample code reads.
    set_by_set_epoch: list[str] = field(default_factory=list)
    collate_generators: list[str] = field(default_factory=list)  # The collate function draws from these.
    unsearched: str | None = None  # In a reference, a path that holds too much to search for those two.
    endless: bool = False  # True for a stream whose source code shows that it never ends.
    split: Split | None = None  # This is the answer to a `ReadShares` request.

    # The search learns these from a reading, since they come at no cost.
    batch: BatchShape = field(default_factory=BatchShape)
    sample_seconds: float = 0.0
    first_sample_seconds: float = 0.0  # The longest that a pass waited for its first sample.
    cache: str | None = None  # The path of a container in which the dataset keeps what it has loaded.
    threaded: bool = False  # True if it kept several cores busy, though torch was held to one.
    libraries: tuple[str, ...] = ()  # Those that a remedy asks about, and that have been imported by now.
    start: Start | None = None


@dataclass
class Evidence:
    """All of a tuning's readings."""

    readings: list[Reading] = field(default_factory=list)
    references: list[Reading] = field(
        default_factory=list
    )  # In-process readings, to compare the others with.
    one_of_many: Reading | None = None  # A stream, as read by a worker that is told it is one of a million.
    split: Split | None = None  # What fake workers showed about a stream that could not be counted.
    after_a_read: Reading | None = None  # By workers that were forked after the trial process had read.
    cured_after_a_read: Reading | None = None  # The same with the remedy for that, if it was needed.
    changed_by_worker_init: list[str] = field(default_factory=list)  # Fields that `worker_init_fn` changes.

    def reference_for(self, reading: Reading) -> Reading | None:
        """Returns the latest good reference, from the same process if possible, since builds may differ."""
        good = [reference for reference in self.references if not reference.failure]
        from_same_process = [reference for reference in good if reference.process == reading.process]
        candidates = from_same_process or good
        return candidates[-1] if candidates else None

    def seen_as(self, view: Callable[[Reading], Reading]) -> "Evidence":
        """Applies a view, such as one rank's part or all ranks together, to the readings."""
        return replace(
            self,
            readings=[view(reading) for reading in self.readings],
            references=[view(reference) for reference in self.references],
            one_of_many=view(self.one_of_many) if self.one_of_many else None,
        )

    def reading_of(self, settings: Settings, workload: Workload) -> Reading | None:
        """Returns the latest reading of several epochs that holds for these settings too."""

        def what_matters(some: Settings) -> tuple[object, ...]:
            # Only a stream's samples depend on the exact number of workers.
            workers = some.num_workers if workload.stream else min(some.num_workers, 2)
            return workers, some.multiprocessing_context, some.persistent_workers, some.remedies

        for reading in reversed(self.readings):
            if len(reading.passes) > 1 and what_matters(reading.settings) == what_matters(settings):
                return reading
        return None


@dataclass(frozen=True)
class Hotspot:
    function: str
    share: float


@dataclass(frozen=True)
class TimeSpent:
    functions: tuple[Hotspot, ...] = ()
    transforms: tuple[tuple[str, float], ...] = ()  # each one's seconds for a sample, in their order
    widened: tuple[tuple[str, int], ...] = ()  # fields that would fit in uint8, and the bytes that it saves
