"""The run to optimise for, and what is known about its data."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from loadertune.results import BatchShape, CallSite, Context, MemoryInUse, SavedWorkload, Settings, Traits
from loadertune.results.workload import BatchesFrom, CacheFit, LightningPackage

SMALL_TENSOR_BYTES = 65536
PAGE_BYTES = 4096  # the least that a shared tensor takes
ASSUMED_BATCHES = 1000


@dataclass(frozen=True)
class TrainingStep:
    seconds: float = 0.0
    cores: float = 0.0  # that it keeps busy; with none, a sleep imitates it
    batches: int = 0  # that it was measured over; 0 if --step-time gave it
    products: int = 0  # matrix products that take as long, if it runs on several threads


@dataclass(frozen=True)
class Batching:
    size: int | None = 32
    drop_last: bool = False
    collate_fn: str | None = None
    shape: BatchShape = BatchShape()
    observed_size: int = 0  # of the first batches, where a batch sampler names none


@dataclass(frozen=True)
class SamplerFacts:
    name: str = ""  # of its class
    shuffled: bool = False
    seeded: bool = False
    added: bool = False  # a DistributedSampler of ours, to split the dataset between ranks
    start_seconds: float = 0.0  # before each epoch's first index; trials skip it
    batch_seconds: float = 0.0  # for each further batch

    @property
    def is_random(self) -> bool:
        return self.shuffled or "Random" in self.name


@dataclass(frozen=True)
class DatasetFacts:
    stream: bool = False
    samples: int | None = None
    shards: int | None = None  # of a stream
    cache: str | None = None  # the attribute in which it keeps what it has loaded
    shared_cache: CacheFit | None = None  # set if any process reads a sample faster the second time
    drifts: bool = False  # samples cost more in one part of the epoch
    threaded: bool = False  # through a library other than torch
    libraries: tuple[str, ...] = ()  # that it has imported, of those that a remedy asks about
    curable: tuple[str, ...] = ()  # the codes of its findings that a remedy may cure
    torch_generators: bool = False
    traits: Traits | None = None  # once it has been inspected


@dataclass(frozen=True)
class Startup:
    import_seconds: float = 0.0  # torch's
    build_seconds: float = 0.0  # the user's imports and the dataset
    memory: MemoryInUse = MemoryInUse()

    @property
    def seconds(self) -> float:
        return self.import_seconds + self.build_seconds

    @property
    def reimport_seconds(self) -> float:
        return 0.7 * self.import_seconds  # a hopeful guess: the files are cached by then


@dataclass(frozen=True)
class OwnLoader:
    """How the user loads now."""

    settings: Settings | None = None  # None if the target is a bare dataset
    pins_untimed: bool = False  # it has pin_memory, which could not be timed here
    has_timeout: bool = False
    out_of_order: bool = False
    checkpoints: bool = False  # it has a state_dict
    has_worker_init: bool = False
    worker_init: str | None = None  # module:name, when it can be imported
    default_context: Context = "spawn"  # which a script may have changed

    def __post_init__(self) -> None:
        if self.worker_init is not None:  # it goes into the snippet, and may come from someone's file
            module, _, name = self.worker_init.partition(":")
            if not all(part.isidentifier() for part in (*module.split("."), name)):
                raise ValueError("worker_init must be module:name")


@dataclass(frozen=True)
class Destination:
    """Where the answer will be pasted."""

    site: CallSite | None = None
    framework: str | None = None  # that makes the loader
    keywords: tuple[str, ...] = ()  # set if it takes only these, and no code
    workers_persist: bool = False  # without being asked to
    forks_several: bool = False  # two or more workers, whatever the platform's default
    lightning: LightningPackage | None = None  # whose worker seeding a remedy must keep
    interactive: bool = False  # a notebook, which workers cannot import
    wraps: bool = False  # the user is willing to wrap the dataset
    cache_bytes: int = 0  # and to give a cache this much


@dataclass(frozen=True)
class Workload:
    target: str
    epochs: int
    batches: int
    batches_from: BatchesFrom = "length"
    ranks: int = 1
    arguments_hash: str = ""  # of the target's hidden arguments
    epochs_from: str = ""  # where a script shows them
    also_trains: bool = False  # a script's further loader that does not validate
    step: TrainingStep = TrainingStep()
    batch: Batching = Batching()
    sampler: SamplerFacts = SamplerFacts()
    dataset: DatasetFacts = DatasetFacts()
    startup: Startup = Startup()
    own: OwnLoader = OwnLoader()
    destination: Destination = Destination()

    @property
    def baseline(self) -> Settings:
        return self.own.settings or Settings()

    @property
    def batch_samples(self) -> int:
        return self.batch.size or self.batch.observed_size or 1

    @property
    def sampler_seconds(self) -> float:
        """In an epoch."""
        return self.sampler.start_seconds + self.batches * self.sampler.batch_seconds

    @property
    def training_seconds(self) -> float:
        """The run's length if loading were free."""
        return self.epochs * self.batches * self.step.seconds

    def batches_in(self, samples: int) -> int:
        return (math.floor if self.batch.drop_last else math.ceil)(samples / (self.batch.size or 1))

    def can_express(self, settings: Settings) -> bool:
        keywords, unasked = (
            self.destination.keywords,
            ["persistent_workers"] * self.destination.workers_persist,
        )
        return not keywords or settings.needs_only([*keywords, *unasked], self.default_context_of(settings))

    def default_context_of(self, settings: Settings) -> Context:
        return (
            "fork"
            if self.destination.forks_several and settings.num_workers > 1
            else self.own.default_context
        )

    def with_dataset(self, **changes: Any) -> "Workload":
        return replace(self, dataset=replace(self.dataset, **changes))

    def with_batch_of(self, shape: BatchShape) -> "Workload":
        """Keeps the largest seen."""
        return replace(self, batch=replace(self.batch, shape=self.batch.shape.widened(shape)))

    def saved(self) -> SavedWorkload:
        flat = {name: value for name, value in vars(self).items() if name not in _SAVED_AS}
        for part, names in _SAVED_AS.items():
            flat |= {names.get(name, name): value for name, value in vars(getattr(self, part)).items()}
        return SavedWorkload(**flat)

    @classmethod
    def from_saved(cls, saved: SavedWorkload) -> "Workload":
        values = {f.name: getattr(saved, f.name) for f in fields(cls) if f.name not in _SAVED_AS}
        for part, names in _SAVED_AS.items():
            empty = getattr(cls, part)
            values[part] = replace(empty, **{n: getattr(saved, names.get(n, n)) for n in vars(empty)})
        return cls(**values)


# For each part, the fields that SavedWorkload has under another name.
_SAVED_AS: dict[str, dict[str, str]] = {
    "step": {name: f"step_{name}" for name in vars(TrainingStep())},
    "batch": {"size": "batch_size", "shape": "batch", "observed_size": "sampler_batch_size"},
    "sampler": {
        "name": "sampler",
        "added": "sampler_added",
        "start_seconds": "shuffle_seconds",
        "batch_seconds": "sampler_batch_seconds",
    },
    "dataset": {"libraries": "thread_controls"},
    "startup": {"memory": "residence"},
    "own": {"settings": "own_settings", "has_timeout": "own_timeout", "out_of_order": "own_out_of_order"},
    "destination": {"keywords": "trainer_keywords"},
}
