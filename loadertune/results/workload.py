"""Defines the workload: the run to optimise for, and everything that is known about its data.

The trial process fills one `Workload` in, the search reads it, and result files save it.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loadertune.results.settings import Context, Settings

SMALL_TENSOR_BYTES = 65536
PAGE_BYTES = 4096  # A shared tensor takes at least this much.
ASSUMED_BATCHES = 1000  # An epoch of unknown length is taken to have this many.
_REIMPORT_SHARE = 0.7  # A second import of torch takes about this share of the time of the first.

BatchesFrom = Literal["length", "counted", "given", "assumed"]
Traits = dict[str, Any]
CacheFit = Literal["fits", "too-large"]
LightningPackage = Literal["lightning.fabric", "lightning_fabric"]


@dataclass(frozen=True)
class Definition:
    """A class, a function or a global variable of the user's that samples depend on.

    This is a diagnostic, whose fields are not promised to programs.
    """

    file: str
    name: str
    digest: str


@dataclass(frozen=True)
class SampleCode:
    """A record of the user's code that made a loader's samples when they were checked.

    The answer is applied only to a loader with this same code, since no other was shown to be safe with it.
    This is a diagnostic, whose fields are not promised to programs.
    """

    # The snippet recognises the checked loader by one of these lists of names. Ranks may have different ones.
    makeups: tuple[tuple[str, ...], ...] = ()
    parts: tuple[str, ...] = ()  # The names of its transforms, generators, files and the like.
    lazy_parts: tuple[str, ...] = ()  # The attributes that reading a sample sets, if they were set already.
    definitions: tuple[Definition, ...] = ()

    def joined(self, other: "SampleCode") -> "SampleCode":
        """Return a record that has everything in this one and in `other`, without repeats."""
        return SampleCode(
            tuple(dict.fromkeys(self.makeups + other.makeups)),
            tuple(dict.fromkeys(self.parts + other.parts)),
            tuple(dict.fromkeys(self.lazy_parts + other.lazy_parts)),
            tuple(dict.fromkeys(self.definitions + other.definitions)),
        )


@dataclass(frozen=True)
class CallSite:
    """The call in a script that builds a loader, and into which the answer's keywords go.

    This is a diagnostic, whose fields are not promised to programs.
    """

    place: str  # This has the form file:line.
    call: str  # The name that is called, such as DataLoader.
    arguments: tuple[str, ...]  # The call's arguments that the answer replaces.
    nth: int = 0  # Its position among the file's calls of that name.
    namesakes: int = 0  # The number of the file's calls of that name, or 0 if an earlier release saved this.
    fingerprint: str = ""  # A hash of the call's text. It is empty if the call could not be identified.
    outline: str = ""  # The same hash, but without the numbers and strings inside the arguments.
    in_package: bool = False
    prefix: str = ""  # The prefix of its keywords, if it builds a framework's arguments and not the loader.
    # These may differ between the loaders of one call:
    # The names of the dataset's class, and of the classes inside it.
    dataset: str = field(default="", compare=False)
    # The keywords that the call passes on to the loader.
    takes: tuple[str, ...] = field(default=(), compare=False)
    # The names of the call's positional parameters.
    positional: tuple[str, ...] = field(default=(), compare=False)
    # Pairs of a source file and its hash.
    sources: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    callers: tuple[str, ...] = field(default=(), compare=False)  # The user's lines that led to the call.
    checked: SampleCode | None = field(default=None, compare=False)  # Earlier releases did not save this.
    # These come from a search of the program's source:
    set_up: str = field(default="", compare=False)  # A hash of the code that builds or changes the dataset.
    # True if the call may also build loaders that were not checked.
    builds_others: bool = field(default=False, compare=False)
    # True if the call may be given another worker_init_fn.
    init_varies: bool = field(default=False, compare=False)
    # True if the call takes its dataset first, and the rest by name.
    takes_keywords: bool = field(default=False, compare=False)
    # If the call may build other loaders, this is the name of a variable that decides which, or "".
    depends_on: str = field(default="", compare=False)
    # If the call may build other loaders, these are all the classes that its dataset may have. It is empty
    # unless the source shows them all, and builds the checked class in only one way.
    possible_classes: tuple[str, ...] = field(default=(), compare=False)
    # True if the call is of torch's own DataLoader, so a keyword that it lacks has torch's default.
    has_torchs_defaults: bool = field(default=False, compare=False)
    # True if `apply` had put an earlier answer's `tuned(...)` around the call.
    was_wrapped: bool = field(default=False, compare=False)

    @property
    def subsets(self) -> int:
        """The number of Subsets around the dataset."""
        layers = self.dataset.split("/")
        return len(list(itertools.takewhile(lambda name: name == "Subset", layers)))

    @property
    def dataset_class(self) -> str:
        """The name of the dataset's class inside any Subsets, or "" if that was not recorded."""
        inner_layers = self.dataset.split("/")[self.subsets :]
        return inner_layers[0] if inner_layers else ""

    @property
    def file(self) -> str:
        """The path of the file that has the call."""
        path, _, _line = self.place.rpartition(":")
        return path

    @property
    def definitions(self) -> tuple[Definition, ...]:
        """The user's code that made the checked samples, as far as it was recorded."""
        if self.checked is None:
            return ()
        return self.checked.definitions

    def has_dataset(self, class_names: str, samples: int | None) -> bool:
        """Return True if this call's saved dataset has these class names.

        The first release saved only the dataset's length, so a file of that release is matched by `samples`.
        """
        return self.dataset in (class_names, described_by_length(samples))


def described_by_length(samples: object) -> str:
    """Return the `CallSite.dataset` of a dataset whose class is not known."""
    return f"{samples} samples"


@dataclass(frozen=True)
class OwnReads:
    """When a script may read a sample in the training process, as with `dataset[0]`, going by its source.

    This is a diagnostic, whose fields are not promised to programs.
    """

    # With "after-start" it reads only once the loader, which it builds once, has first started its workers.
    when: Literal["unknown", "never", "after-start", "any-time"] = "unknown"
    place: str = ""  # This is the file and the line of the read.
    is_sure: bool = False  # True if training will come to that read, whatever its flags.


@dataclass(frozen=True)
class BatchShape:
    """The size of one batch and its number of tensors, which set its memory and transfer costs.

    This is a diagnostic, whose fields are not promised to programs.
    """

    bytes: int = 0
    shared_bytes: int = 0  # The part of `bytes` that travels through shared memory.
    tensors: int = 0
    small_tensors: int = 0

    def widened(self, other: "BatchShape") -> "BatchShape":
        """Return a shape that has, in each field, the larger of this shape's value and the other's."""
        return BatchShape(
            bytes=max(self.bytes, other.bytes),
            shared_bytes=max(self.shared_bytes, other.shared_bytes),
            tensors=max(self.tensors, other.tensors),
            small_tensors=max(self.small_tensors, other.small_tensors),
        )


@dataclass(frozen=True)
class MemoryInUse:
    """The memory, in bytes, and the open files that the training process holds before it loads.

    This is a diagnostic, whose fields are not promised to programs.
    """

    imports: int = 0
    dataset: int = 0  # All that the user's code added. In a script, that includes the model.
    python_objects: int = 0  # The part of `dataset` that forked workers copy just by reading it.
    tensors: int = 0  # The part of `dataset` that spawn and forkserver move to shared memory.
    descriptors: int = 0
    container: str = ""  # The attribute that holds the most of `python_objects`.
    objects_per_item: int = 1  # The number of Python objects in each item of `container`.
    holds_text: bool = False  # True if `container` holds only strings.
    arrays: int = 0  # The part of `dataset` that its own NumPy arrays take.
    unpickled: int = 0  # What a spawned worker held besides its imports, once one has been measured.


@dataclass(frozen=True)
class Workload:
    """The training run that is tuned for, and all that is known about its data, its step and its loader.

    Result files hold these fields under these names, so a new field needs a default.
    Programs may rely on the fields that restate the options: `target`, `epochs`, `batches`, `batch_size`,
    `step_seconds` and `ranks`. The others are diagnostics, and are not promised to them.
    """

    # The run.
    target: str
    epochs: int
    batches: int  # The number of batches in one epoch.
    batches_from: BatchesFrom = "length"
    epochs_from: str = ""  # The place in a script that shows the number of epochs.
    ranks: int = 1
    arguments_hash: str = ""  # This tells apart the target's arguments, which are not saved.
    also_trains: bool = False  # True for a script's further loader that is not for validation.
    learns: bool = True  # False for a script that only runs a model, or has none.

    # The training step.
    step_seconds: float = 0.0
    step_cores: float = 0.0  # The cores that it keeps busy. If there are none, a sleep imitates it.
    step_batches: int = 0  # The batches that it was measured over, or 0 if --step-time gave it.
    step_products: int = 0  # The matrix products that take as long, if it runs on several threads.
    step_overlap_seconds: float = 0.0  # Its last part, which a device runs while the next batch is fetched.

    # The batches.
    batch_size: int | None = 32
    sampler_batch_size: int = 0  # The size of the first batches, if a batch sampler states none.
    drop_last: bool = False
    collate_fn: str | None = None
    batch: BatchShape = BatchShape()  # The largest batch that has been seen.

    # The sampler.
    sampler: str = ""  # The name of its class.
    shuffled: bool = False
    seeded: bool = False
    sampler_added: bool = False  # True if we added a DistributedSampler to split the data between ranks.
    shuffle_seconds: float = 0.0  # The time before each epoch's first index, which trials skip.
    sampler_batch_seconds: float = 0.0  # The time to draw each further batch.

    # The dataset.
    stream: bool = False  # True for an IterableDataset.
    samples: int | None = None
    shards: int | None = None  # A stream has work for no more workers than this.
    cache: str | None = None  # The attribute in which the dataset keeps what it has loaded.
    shared_cache: CacheFit | None = None  # This is set if any process reads a sample faster the second time.
    drifts: bool = False  # True if samples cost more in one part of the epoch than in another.
    threaded: bool = False  # True if a library other than torch runs threads while it loads.
    thread_controls: tuple[str, ...] = ()  # The imported libraries that some remedy asks about.
    one_openmp_thread: bool = False  # True if the tuning ran with OMP_NUM_THREADS=1.
    curable: tuple[str, ...] = ()  # The codes of the findings that a remedy may cure.
    torch_generators: bool = False  # True if the dataset holds a torch.Generator.
    lazy_generators: bool = False  # True if it builds a random generator on first use.
    # This is what the wrappers' probes found, or None if they have not run. Each wrapper knows its own keys.
    traits: Traits | None = field(default=None, hash=False)

    # The start of the training process.
    import_seconds: float = 0.0  # The time to import torch.
    build_seconds: float = 0.0  # The time for the user's imports and for building the dataset.
    residence: MemoryInUse = MemoryInUse()  # What the process holds before it loads anything.
    shares_by_file_system: bool = False  # True if that is torch's sharing strategy once the dataset is built.

    # The loader that the user has now.
    own_settings: Settings | None = None  # This is None if the target is a bare dataset.
    # `check --workers` puts its count into `own_settings`. This is then the count that the user really has.
    real_workers: int | None = None
    own_timeout: bool = False
    own_out_of_order: bool = False
    pins_untimed: bool = False  # True if it has pin_memory, which could not be timed on this machine.
    checkpoints: bool = False  # True if it has a state_dict.
    has_worker_init: bool = False
    worker_init: str | None = None  # Its worker_init_fn as module:name, if that can be imported.
    own_reads: OwnReads = OwnReads()
    default_context: Context = "spawn"  # A script may have changed this from the platform's default.

    # The place where the answer will be pasted.
    site: CallSite | None = None
    framework: str | None = None  # The name of the framework that makes the loader.
    trainer_keywords: tuple[str, ...] = ()  # This is the saved name of `accepted_keywords`.
    workers_persist: bool = False  # True if the loader's class keeps its workers without being asked to.
    forks_several: bool = False  # This is the saved name of `context_depends_on_count`.
    lightning: LightningPackage | None = None  # A remedy must keep this package's seeding of workers.
    interactive: bool = False  # True in a notebook, which workers cannot import.
    wraps: bool = False  # True if the user is willing to wrap the dataset.
    cache_bytes: int = 0  # The room that the user allows a remedy to fill.
    cache_dir: str | None = None  # The folder that has that room, if it is not in memory.
    machines: int = 1  # The ranks are spread over this many machines, each with a cache of its own.

    def __post_init__(self) -> None:
        """Reject a run without any batch, and a `worker_init` that is not a plain module:name."""
        if self.epochs < 1 or self.batches < 1:
            raise ValueError("epochs and batches must be 1 or more")
        if self.worker_init is not None:
            # The name goes into the snippet, and it may come from a stranger's result file.
            module, _, name = self.worker_init.partition(":")
            parts = [*module.split("."), name]
            if not all(part.isidentifier() for part in parts):
                raise ValueError("worker_init must be module:name")

    def but(self, **changes: Any) -> "Workload":
        """Return a copy in which these fields have other values."""
        return replace(self, **changes)

    def with_batch_of(self, shape: BatchShape) -> "Workload":
        """Return a copy whose `batch` is at least as large as this one."""
        return self.but(batch=self.batch.widened(shape))

    @property
    def baseline(self) -> Settings:
        """The settings that the user has now. For a bare dataset, they are torch's defaults."""
        return self.own_settings or Settings()

    @property
    def workers_in_training(self) -> int:
        """The worker count that the user trains with today, whichever count is being checked."""
        if self.real_workers is not None:
            return self.real_workers
        return self.baseline.num_workers

    @property
    def batch_samples(self) -> int:
        """The number of samples in a full batch."""
        return self.batch_size or self.sampler_batch_size or 1

    @property
    def has_random_sampler(self) -> bool:
        """True if the loader shuffles, or if its sampler's class name suggests that it does."""
        return self.shuffled or "Random" in self.sampler

    @property
    def sampler_seconds(self) -> float:
        """The time that the sampler takes in one epoch."""
        return self.shuffle_seconds + self.batches * self.sampler_batch_seconds

    @property
    def startup_seconds(self) -> float:
        """The time from the start of Python until the dataset is built."""
        return self.import_seconds + self.build_seconds

    @property
    def reimport_seconds(self) -> float:
        """An optimistic guess at a spawned worker's time to import torch, whose files are cached by then."""
        return _REIMPORT_SHARE * self.import_seconds

    @property
    def training_seconds(self) -> float:
        """The length that the run would have if loading took no time."""
        return self.epochs * self.batches * self.step_seconds

    def exposed_seconds(self, fetch_seconds: float) -> float:
        """Return the part of the training process's time to fetch a batch that lengthens the run.

        The rest is hidden, because a GPU is still running the end of the previous step meanwhile.
        """
        return max(0.0, fetch_seconds - self.step_overlap_seconds)

    def batches_in(self, samples: int) -> int:
        """Return the number of batches that this many samples make."""
        batches = samples / (self.batch_size or 1)
        if self.drop_last:
            return math.floor(batches)
        return math.ceil(batches)

    @property
    def accepted_keywords(self) -> tuple[str, ...]:
        """The only DataLoader keywords that the call takes. This is empty if it takes them all."""
        return self.trainer_keywords

    def accepting_only(self, keywords: tuple[str, ...]) -> "Workload":
        """Return a copy whose call, such as a trainer's arguments, takes only these DataLoader keywords."""
        return self.but(trainer_keywords=keywords)

    def accepts(self, keyword: str) -> bool:
        """Return True if the call that takes the answer has this DataLoader keyword."""
        return not self.accepted_keywords or keyword in self.accepted_keywords

    @property
    def accepts_code(self) -> bool:
        """True if the call can be given a remedy's worker_init_fn, or a wrapped dataset."""
        return not self.accepted_keywords

    @property
    def context_depends_on_count(self) -> bool:
        """True if two or more workers are forked when the call names no start method, on any platform."""
        return self.forks_several

    def can_express(self, settings: Settings) -> bool:
        """Return True if the call that takes the answer has a way to ask for these settings."""
        if not self.accepted_keywords:
            return True
        available = list(self.accepted_keywords)
        if self.workers_persist:
            available.append("persistent_workers")
        return settings.needs_only(available, self.default_context_of(settings))

    def default_context_of(self, settings: Settings) -> Context:
        """Return the start method that these settings' workers get if the call names none."""
        if self.context_depends_on_count and settings.num_workers > 1:
            return "fork"
        return self.default_context

    def contexts_to_search(self, usual: tuple[Context, ...]) -> tuple[Context, ...]:
        """Return the start methods to try: the `usual` ones, and fork if the call leaves no choice.

        Some trainers always fork two or more workers, and have no keyword with which to ask for another
        method.
        """
        if not self.context_depends_on_count:
            return usual
        if any(self.can_express(Settings(2, context)) for context in usual):
            return usual
        return (*usual, "fork")


ARGUMENTS = "the target's arguments (hashed)"


def identity_of(workload: Workload) -> dict[str, object]:
    """Return the facts that must be equal for the times of two tunings to be comparable.

    Saved studies hold the keys, so they must not change.
    """
    identity: dict[str, object] = {"target": workload.target}
    if workload.arguments_hash:
        identity[ARGUMENTS] = workload.arguments_hash

    # A counted or assumed length, or a measured step, may differ between two tunings of one workload.
    batches = None
    if workload.batches_from in ("length", "given"):
        batches = workload.batches
    step: float | str = workload.step_seconds
    if workload.step_batches:
        step = "as measured"

    return identity | {
        "samples": workload.samples,
        "batches": batches,
        "--batch-size": workload.batch_size,
        "--collate-fn": workload.collate_fn,
        "shuffling": workload.shuffled,
        "--epochs": workload.epochs,
        "--step-time": step,
        "--ranks": workload.ranks,
    }
