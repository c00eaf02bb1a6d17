"""The workload as files and `Result.workload` have it. `model.workload` holds the same facts in parts."""

import math
from dataclasses import dataclass, field
from typing import Literal

from loadertune.results.settings import Context, Settings

BatchesFrom = Literal["length", "counted", "given", "assumed"]
CacheFit = Literal["fits", "too-large"]
LightningPackage = Literal["lightning.fabric", "lightning_fabric"]


@dataclass(frozen=True)
class CallSite:
    """The call in a script that the answer goes into."""

    place: str  # file:line
    call: str
    arguments: tuple[str, ...]  # those there that the answer replaces
    nth: int = 0  # among its file's calls of that name
    fingerprint: str = ""  # of the call's text; empty if no call could be told
    in_package: bool = False
    prefix: str = ""  # of its keywords, if it builds a framework's arguments and not the loader
    # These may differ between the loaders of one call:
    dataset: str = field(default="", compare=False)  # its class, and those inside it
    takes: tuple[str, ...] = field(default=(), compare=False)  # keywords that get through to the loader
    positional: tuple[str, ...] = field(default=(), compare=False)  # the names of its parameters
    sources: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # files, with their digests

    @property
    def file(self) -> str:
        return self.place.rpartition(":")[0]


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
class MemoryInUse:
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
class Traits:
    """Which wrappers a map-style dataset would bear."""

    against_threads: str = ""  # why not, if so
    thread_gain: float = 1.0  # how much faster a few threads read, if that was timed
    draws: bool = False  # random numbers
    batch_seconds: float = 0.0  # if indexing it with a list gives the same batch
    against_cache: str = ""
    caches_reads: bool = False  # and not whole samples, since its `transform` is random
    cached_bytes: int = 0  # for a sample
    hit_seconds: float = 0.0
    parts: tuple[str, ...] = ()  # names of the datasets and transforms that all this is true of


@dataclass(frozen=True)
class SavedWorkload:
    target: str
    epochs: int
    batches: int
    batches_from: BatchesFrom = "length"
    batch_size: int | None = 32
    step_seconds: float = 0.0
    stream: bool = False
    samples: int | None = None
    shuffled: bool = False
    drop_last: bool = False
    seeded: bool = False
    collate_fn: str | None = None
    own_settings: Settings | None = None
    own_timeout: bool = False
    has_worker_init: bool = False
    worker_init: str | None = None
    checkpoints: bool = False
    cache: str | None = None
    threaded: bool = False
    thread_controls: tuple[str, ...] = ()
    batch: BatchShape = BatchShape()
    residence: MemoryInUse = MemoryInUse()
    import_seconds: float = 0.0
    build_seconds: float = 0.0
    shuffle_seconds: float = 0.0
    step_cores: float = 0.0
    step_batches: int = 0
    step_products: int = 0
    site: CallSite | None = None
    trainer_keywords: tuple[str, ...] = ()
    default_context: Context = "spawn"
    lightning: LightningPackage | None = None
    interactive: bool = False
    ranks: int = 1
    sampler_added: bool = False
    sampler: str = ""
    sampler_batch_seconds: float = 0.0
    sampler_batch_size: int = 0
    drifts: bool = False
    own_out_of_order: bool = False
    shards: int | None = None
    shared_cache: CacheFit | None = None
    framework: str | None = None
    arguments_hash: str = ""
    epochs_from: str = ""
    also_trains: bool = False
    pins_untimed: bool = False
    workers_persist: bool = False
    curable: tuple[str, ...] = ()
    torch_generators: bool = False
    traits: Traits | None = None
    wraps: bool = False
    cache_bytes: int = 0
    forks_several: bool = False

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batches < 1:
            raise ValueError("epochs and batches must be 1 or more")

    @property
    def baseline(self) -> Settings:
        return self.own_settings or Settings()

    @property
    def training_seconds(self) -> float:
        return self.epochs * self.batches * self.step_seconds

    def batches_in(self, samples: int) -> int:
        return (math.floor if self.drop_last else math.ceil)(samples / (self.batch_size or 1))

    def can_express(self, settings: Settings) -> bool:
        return not self.trainer_keywords or settings.needs_only(self.trainer_keywords, self.default_context)


ARGUMENTS = "the target's arguments (hashed)"


def identity_of(workload: SavedWorkload) -> dict[str, object]:
    """What must be equal for two runs' times to compare. Studies save these names."""
    return {
        "target": workload.target,
        **({ARGUMENTS: workload.arguments_hash} if workload.arguments_hash else {}),
        "samples": workload.samples,
        "batches": workload.batches if workload.batches_from in ("length", "given") else None,
        "--batch-size": workload.batch_size,
        "--collate-fn": workload.collate_fn,
        "shuffling": workload.shuffled,
        "--epochs": workload.epochs,
        "--step-time": "as measured" if workload.step_batches else workload.step_seconds,
        "--ranks": workload.ranks,
    }
