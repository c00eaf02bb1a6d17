"""Describes what the data checks saw.

A *reading* is a few short passes over the dataset under one setting, in which each sample is hashed. A
*reference* is a reading without workers. The checks compare the two, and neither is ever saved.
"""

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
        """Returns a typical worker to pretend to be among this many, which is the last but one.

        The very last worker is not typical, since it may be given the rows that are left over.
        """
        return cls(num_workers - 2, num_workers)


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
    # This is each worker's state after its first fetch, by the worker's id.
    states: dict[int, dict[str, str]] = field(default_factory=dict)
    # This is worker 0's state after it has made its first fetch again.
    later_state: dict[str, str] = field(default_factory=dict)
    # This is the state in the trial process, before the pass.
    main_state: dict[str, str] = field(default_factory=dict)

    def of(self, worker: int) -> list[Sample]:
        """Returns the samples that this worker gave, in their order."""
        return [sample for sample in self.samples if sample.worker == worker]

    @property
    def workers(self) -> list[int]:
        """Returns the ids of the workers that gave at least one sample."""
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
    # In a reference, this is the path of an object too large to search for generators and `set_epoch`.
    unsearched: str | None = None
    endless: bool = False  # True for a stream whose source code shows that it never ends.
    split: Split | None = None  # This is the answer to a `ReadShares` request.

    # The search learns these from a reading, since they come at no cost.
    batch: BatchShape = field(default_factory=BatchShape)
    sample_seconds: float = 0.0
    first_sample_seconds: float = 0.0  # The longest that a pass waited for its first sample.
    cache: str | None = None  # The path of a container in which the dataset keeps what it has loaded.
    threaded: bool = False  # True if the dataset kept several cores busy, though torch was held to one.
    libraries: tuple[str, ...] = ()  # The libraries that matter to a remedy and are imported by now.
    start: Start | None = None


@dataclass
class Evidence:
    """All of a tuning's readings."""

    readings: list[Reading] = field(default_factory=list)
    references: list[Reading] = field(default_factory=list)  # These readings were made without workers.
    one_of_many: Reading | None = None  # A stream, as read by a worker that is told it is one of a million.
    split: Split | None = None  # What fake workers showed about a stream that could not be counted.
    # The workers of this reading were forked after the trial process had read samples itself.
    after_a_read: Reading | None = None
    # This repeats `after_a_read` with the remedy for its problem, if it showed one.
    cured_after_a_read: Reading | None = None
    changed_by_worker_init: list[str] = field(default_factory=list)  # Fields that `worker_init_fn` changes.

    def reference_for(self, reading: Reading) -> Reading | None:
        """Returns the samples read without workers with which to compare this reading's, or None.

        A reading is a few passes of hashed samples, and a reference is one without workers. The latest
        reference that did not fail is chosen. One from the reading's own trial process is preferred, since
        two builds of a dataset may differ.
        """
        good = [reference for reference in self.references if not reference.failure]
        from_same_process = [reference for reference in good if reference.process == reading.process]
        if from_same_process:
            return from_same_process[-1]
        if good:
            return good[-1]
        return None

    def seen_as(self, view: Callable[[Reading], Reading]) -> "Evidence":
        """Returns a copy in which `view` has converted the readings (the passes of hashed samples).

        With several ranks, the checks use this to look at only one rank's samples, or at all ranks' pooled.
        """
        readings = [view(reading) for reading in self.readings]
        references = [view(reference) for reference in self.references]
        one_of_many = None
        if self.one_of_many:
            one_of_many = view(self.one_of_many)
        return replace(self, readings=readings, references=references, one_of_many=one_of_many)

    def reading_of(self, settings: Settings, workload: Workload) -> Reading | None:
        """Returns the latest reading of several epochs whose settings give the same data as these, or None.

        A reading is a few passes of hashed samples. One serves for many settings, since keywords such as
        `prefetch_factor` do not affect the data.
        """

        def what_affects_the_data(compared: Settings) -> tuple[object, ...]:
            workers = compared.num_workers
            if not workload.stream:
                workers = min(workers, 2)  # Only a stream's samples depend on the exact number of workers.
            return workers, compared.multiprocessing_context, compared.persistent_workers, compared.remedies

        wanted = what_affects_the_data(settings)
        for reading in reversed(self.readings):
            if len(reading.passes) > 1 and what_affects_the_data(reading.settings) == wanted:
                return reading
        return None


@dataclass(frozen=True)
class Hotspot:
    """A function, and the fraction of the loading time that is spent in its own code."""

    function: str
    share: float


@dataclass(frozen=True)
class TimeSpent:
    """Where the time of loading goes. This is the answer to a `Profile` request."""

    functions: tuple[Hotspot, ...] = ()
    # These are the name of each transform and its seconds for a sample, in the order in which they run.
    transforms: tuple[tuple[str, float], ...] = ()
    # These are the float fields that would fit in uint8, each with the bytes that this would save in a batch.
    widened: tuple[tuple[str, int], ...] = ()
