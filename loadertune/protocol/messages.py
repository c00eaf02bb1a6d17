"""Defines the requests that the supervisor sends to a trial process, and how they travel through a pipe.

Each message is a pickle with its length in front. The supervisor sends one request, and the trial process
sends heartbeats until it has the answer. A request's `snippet` is the code that would be printed for its
settings, and its `offset` is the number of batches to skip, because earlier requests have read them.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Generic, Literal, TypeVar

from loadertune.options import Options
from loadertune.protocol.found import FailedLoader, FoundLoaders
from loadertune.protocol.reading import Reading, TimeSpent
from loadertune.results import BatchShape, Calibration, Context, Finding, Settings, Traits, Trial, Workload
from loadertune.target import Script

# A trial process writes this first. The supervisor skips whatever Python printed before it while starting.
GREETING = b"\nloadertune trial process\n"
BUILD_SEED = 0x10AD  # Every trial process builds with this seed, so that all make the same random split.
_LENGTH = struct.Struct("!Q")
Answer = TypeVar("Answer", covariant=True)


class Request(Generic[Answer]):
    """The base of all requests. Its type parameter is the answer's type, but a `Failure` may come instead."""


@dataclass(frozen=True)
class Crash:
    """Where a script raised an error or exited with one, and how far it had got."""

    place: str  # This is equal for two failures of one kind at the same lines.
    seconds: float
    steps: int
    batches: int
    read_several_loaders: bool


@dataclass(frozen=True)
class UserError:
    """The answer when the user's code or input is at fault, with the message to show."""

    message: str
    see_output: bool = False  # True if the user's code exited, so that only its output says why.
    is_unsupported: bool = False
    failed_loader: FailedLoader | None = None  # This is set if one of a script's loaders is to blame.
    crash: Crash | None = None  # This is set if a script failed by itself while we followed it.
    got_further: bool = False  # True if a script that was left alone got past its earlier crash.
    follows_a_cut: bool = False  # True if a script may only have needed the rest of a pass that we cut short.
    # A script was about to run itself again with these variables set.
    restarts_with: dict[str, str] | None = None


@dataclass(frozen=True)
class Built:
    """The answer to `Build`. It describes the loader that the trial process now holds."""

    workload: Workload
    torch: str  # This is torch's version.
    device: str | None  # Trials copy each batch to this device.
    can_pin: bool
    has_in_order: bool  # True if this version of DataLoader has the keyword `in_order`.
    findings: tuple[Finding, ...] = ()  # These are known before any trial.
    code_digest: str = ""  # A hash of the code that makes the samples. It is computed only for a study.
    descriptor_limit: int | None = None  # This is the limit on open files, which the user's code may raise.


@dataclass(frozen=True)
class Build(Request[Built | UserError]):
    """Asks a new trial process to build the user's dataset and loader."""

    options: Options
    # Once one trial process has used the accelerator, the later ones need it too, so that trials compare.
    device: Literal["unused", "if free", "needed"]
    seed: int = 0  # This seeds the sampler, so that every trial process draws the same epoch.
    # The ranks' trial processes meet under this prefix in torch's distributed store.
    group: str | None = None
    feeds_the_script: bool = False  # True if the process will answer `Feed` requests, and no others.


@dataclass(frozen=True)
class FindLoaders(Request[FoundLoaders | UserError]):
    """Asks for a first run of a script, which finds its loaders. The process cannot be used afterwards."""

    script: Script
    group: str | None = None
    # With this, the script runs unobserved, only to show whether it gets past this earlier crash.
    left_alone_past: Crash | None = None


@dataclass(frozen=True)
class Feed(Request[Trial | UserError]):
    """Asks to time a script's own training loop on batches from a loader with these settings.

    A `UserError` in answer says why the script could take no more steps.
    """

    settings: Settings
    snippet: str
    offset: int
    settling: int  # This many warm-up batches come before the ones that show the steady speed.
    batches: int
    epoch_batches: int


@dataclass(frozen=True)
class TrialLength:
    """How long to time each epoch of a trial. The times are in seconds from the epoch's first batch."""

    least: float
    most: float  # A trial goes on for up to this long if the waits for its batches vary.
    epochs: int
    # The trial stops once a batch clearly takes longer than this.
    hopeless_batch_seconds: float | None = None
    most_batches: int | None = None  # This is set if even one more batch from each worker would be costly.
    skipped_step_seconds: float = 0.0  # This much of each step is left out, since workers would only idle.


@dataclass(frozen=True)
class Measure(Request[Trial]):
    """Asks for a trial, which times a real DataLoader with these settings."""

    settings: Settings
    snippet: str
    length: TrialLength
    limit: int | None  # After this many batches, the epoch ends and counts as whole.
    expected_batches: int  # A whole epoch should have this many batches.
    offset: int  # This many batches of the sampler's epoch have been read already.
    replay: bool  # True if the second epoch reads the first one's samples again.
    stall_known: bool  # True if such workers are known to hang as they exit.
    has_own_cache: bool = False  # True if the dataset keeps what it has loaded.
    scatters: bool = False  # True if the batches are taken from all over the epoch, and not in order.
    keep_workers: bool = False  # True if the workers should stay alive for later trials.
    reuse_workers: bool = False  # True if the trial should run on the workers that an earlier one kept.
    batch: BatchShape = BatchShape()  # This describes the largest batch so far.


@dataclass(frozen=True)
class Calibrate(Request[Calibration]):
    """Asks for a calibration, which times a few small fetches for the cost model."""

    settings: Settings
    snippet: str
    offset: int
    seconds: float  # It goes on for this long after the first fetch.
    size: int | None = None  # Each fetch has this many samples. With None, the fetches grow from one sample.
    most_samples: int | None = None
    most_bytes: int | None = None  # This limits the size of one fetch.
    explores: bool = False  # True if it also reads the samples again, and counts a stream's shards.
    scatters: bool = False  # True if the batches are taken from all over the epoch, and not in order.
    stall_known: bool = False  # True if such workers are known to hang as they exit.


@dataclass(frozen=True)
class Read(Request[Reading]):
    """Asks for a reading, which is a few short passes in which every sample is hashed."""

    settings: Settings
    snippet: str
    epochs: tuple[int, ...]  # It makes one pass for each of these numbers, after giving it to `set_epoch`.
    seconds: float  # A pass gets this long.
    most_samples: int
    is_reference: bool = False  # True for the reading without workers, with which the others are compared.
    whole_seconds: float = 0.0  # A stream's first pass may take this long, so that its end can be seen.
    fake_worker_count: int | None = None  # `get_worker_info()` tells the one worker that there are this many.
    start_seconds: float = 0.0  # That one worker gets this much extra time to start.
    # With this, a long stream's last lines are run, by reading an empty share as one of this many workers.
    end_as_one_of: int | None = None
    times_start: bool = False  # True if it times its one worker's start, which saves starting another.
    probes: tuple[str, ...] = ()  # These are the names of the checks whose probes take part.
    after_a_read: bool = False  # True if the trial process has read samples itself, and is chosen for that.


@dataclass(frozen=True)
class ReadShares(Request[Reading]):
    """Asks how a stream is split. Short-lived processes each pose as a worker, and read its share."""

    settings: Settings
    context: Context
    at_once: int  # This many of the processes run at a time.
    seconds: float  # No more processes are started after this long.
    first_seconds: float  # A process may take this long to start and to give its first sample.
    sample_seconds: float
    is_endless: bool


@dataclass(frozen=True)
class Profile(Request[TimeSpent]):
    """Asks which functions and transforms the time of loading goes to."""

    seconds: float
    offset: int


@dataclass(frozen=True)
class Inspect(Request[Traits]):
    """Asks which wrappers, such as threads or a cache, would keep a map-style dataset's samples the same."""

    samples: int  # Each of its few passes reads this many samples.
    is_thorough: bool  # True if it also reads on threads, and compares batched indexing on the whole dataset.
    whole_seconds: float  # The comparison on the whole dataset may take this long.


@dataclass(frozen=True)
class Waits:
    """How long a request's batches should take. The watchdog uses this to tell a hang from slow work."""

    batch_seconds: float | None = None  # With None, the request is never taken to hang.
    start_seconds: float = 0.0  # An epoch's first batch may take this much longer.


NO_LIMIT = Waits()


@dataclass(frozen=True)
class Heartbeat:
    """Tells the supervisor that the trial process is making progress."""

    workers: tuple[int, ...] = ()  # These are the process ids of its workers.
    starting: bool = False  # True while it waits for the first batch of a pass.


@dataclass(frozen=True)
class InputWanted:
    """A script waits for its standard input. This is no answer, and may come at any time."""


SendHeartbeat = Callable[[Heartbeat], None]


def send(pipe: IO[bytes], message: object) -> None:
    """Writes one message to the pipe, as its length and then its pickle."""
    payload = pickle.dumps(message)
    pipe.write(_LENGTH.pack(len(payload)) + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> object:
    """Returns the next message from the pipe. Raises `EOFError` if the other process has closed it.

    Unpickling is safe here, since both ends of this private pipe are ours. It never reads a user's file.
    """
    header = pipe.read(_LENGTH.size)
    if len(header) != _LENGTH.size:
        raise EOFError
    (length,) = _LENGTH.unpack(header)
    payload = pipe.read(length)
    if len(payload) != length:
        raise EOFError
    return pickle.loads(payload)
