"""The run to optimise for, and what is known about its data."""

import math
from dataclasses import dataclass
from typing import Literal

from loadertune.model.settings import Context, Settings

SMALL_TENSOR_BYTES = 65536
PAGE_BYTES = 4096  # the least that a shared tensor takes
ASSUMED_BATCHES = 1000

# Ways to hold a worker to one thread. The OpenBLAS names are what NumPy's wheels have exported.
ThreadControl = Literal[
    "cv2",
    "threadpoolctl",
    "scipy_openblas_set_num_threads64_",
    "scipy_openblas_set_num_threads",
    "openblas_set_num_threads64_",
    "openblas_set_num_threads",
]
Keyword = Literal[
    "num_workers",
    "multiprocessing_context",
    "persistent_workers",
    "prefetch_factor",
    "in_order",
    "pin_memory",
]
Lightning = Literal["lightning.fabric", "lightning_fabric"]


@dataclass(frozen=True)
class Site:
    """The call in a script that the answer goes into."""

    place: str  # file:line
    call: str
    arguments: tuple[str, ...]  # those there that the answer replaces


@dataclass(frozen=True)
class BatchShape:
    """What one batch costs to hold and to hand over."""

    bytes: int = 0
    shared_bytes: int = 0  # the part that travels through shared memory
    tensors: int = 0
    small_tensors: int = 0

    def widened(self, other: "BatchShape") -> "BatchShape":
        return BatchShape(*map(max, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Residence:
    """Bytes that the training process holds before it loads anything."""

    imports: int = 0
    dataset: int = 0
    python_objects: int = 0  # the part of `dataset` that forked workers copy by reading it
    tensors: int = 0  # the part that spawn and forkserver move to shared memory
    descriptors: int = 0
    container: str = ""  # the attribute that holds the most of `python_objects`
    objects_per_item: int = 1  # in that container
    holds_text: bool = False  # and nothing else


@dataclass(frozen=True)
class Workload:
    target: str
    epochs: int
    batches: int
    batches_from: Literal["length", "counted", "given", "assumed"] = "length"
    batch_size: int | None = 32
    step_seconds: float = 0.0
    stream: bool = False
    samples: int | None = None
    shuffled: bool = False
    drop_last: bool = False
    seeded: bool = False
    collate_fn: str | None = None
    own_settings: Settings | None = None  # when the target is a DataLoader
    own_timeout: bool = False
    has_worker_init: bool = False
    worker_init: str | None = None  # module:name, when it can be imported
    checkpoints: bool = False
    cache: str | None = None  # the attribute in which the dataset keeps what it has loaded
    threaded: bool = False  # through a library other than torch
    thread_controls: tuple[ThreadControl, ...] = ()
    batch: BatchShape = BatchShape()
    residence: Residence = Residence()
    import_seconds: float = 0.0
    build_seconds: float = 0.0
    shuffle_seconds: float = 0.0  # the sampler's, before each epoch's first index; trials skip it
    step_cores: float = 0.0  # that the step keeps busy; none, and it is a sleep
    step_batches: int = 0  # that the step was measured over; none, and it was given
    step_products: int = 0  # that stand in for it on several threads
    site: Site | None = None
    trainer_keywords: tuple[Keyword, ...] = ()  # those that a Hugging Face Trainer has fields for
    default_context: Context = "spawn"  # which a script may have changed
    lightning: Lightning | None = None  # the package whose worker seeding a remedy must keep
    interactive: bool = False  # the snippet goes into a notebook, which workers cannot import
    ranks: int = 1
    sampler_added: bool = False  # a DistributedSampler, to split the dataset between them
    sampler: str = ""  # its class
    sampler_batch_seconds: float = 0.0  # that it takes for each further batch
    sampler_batch_size: int = 0  # of its first batches, where a batch sampler names none
    drifts: bool = False  # samples cost more in one part of the epoch, so measurements draw from all over it
    own_out_of_order: bool = False  # the user's loader has in_order=False
    shards: int | None = None  # of a stream
    # Set where any process reads a sample faster the second time: whether an epoch's data stays cached.
    shared_cache: Literal["fits", "too-large"] | None = None

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batches < 1:
            raise ValueError("epochs and batches must be 1 or more")
        if self.worker_init is not None:
            module, _, name = self.worker_init.partition(":")
            if not all(part.isidentifier() for part in (*module.split("."), name)):
                raise ValueError("worker_init must be module:name")

    @property
    def baseline(self) -> Settings:
        return self.own_settings or Settings()

    @property
    def batch_samples(self) -> int:
        return self.batch_size or self.sampler_batch_size or 1

    def batches_in(self, samples: int) -> int:
        return (math.floor if self.drop_last else math.ceil)(samples / (self.batch_size or 1))

    def can_express(self, settings: Settings) -> bool:
        """A Trainer takes no worker_init_fn, and only the keywords that it has fields for."""
        if not self.trainer_keywords:
            return True
        unsaid = Settings(1, self.default_context)
        changed = {name for name, value in vars(settings).items() if value != getattr(unsaid, name)}
        return not settings.num_workers or changed <= set(self.trainer_keywords)

    @property
    def sampler_seconds(self) -> float:
        """In an epoch."""
        return self.shuffle_seconds + self.batches * self.sampler_batch_seconds

    @property
    def training_seconds(self) -> float:
        """The run's length if loading were free."""
        return self.epochs * self.batches * self.step_seconds
