"""The requests that the supervisor sends to a trial process, and the pipe's framing."""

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

GREETING = b"\nloadertune trial process\n"  # whatever Python printed while starting comes before this
BUILD_SEED = 0x10AD  # Every trial process builds with this seed, so that all make the same random split.
_LENGTH = struct.Struct("!Q")
Answer = TypeVar("Answer", covariant=True)


class Request(Generic[Answer]):
    """Its parameter is the type of its answer. Any request may also end in a Failure."""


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
    message: str
    see_output: bool = False  # the user's code exited, and only what it printed says why
    is_unsupported: bool = False
    failed_loader: FailedLoader | None = None  # This is set if one of a script's loaders is to blame.
    crash: Crash | None = None  # This is set if a script failed by itself while we followed it.
    got_further: bool = False  # True if a script that was left alone got past its earlier crash.
    follows_a_cut: bool = False  # True if a script may only have needed the rest of a pass that we cut short.
    # A script was about to run itself again with these variables set.
    restarts_with: dict[str, str] | None = None


@dataclass(frozen=True)
class Built:
    workload: Workload
    torch: str
    device: str | None  # that batches are copied to
    can_pin: bool
    has_in_order: bool
    findings: tuple[Finding, ...] = ()  # known before any trial
    code_digest: str = ""  # A hash of the code that makes the samples. It is computed only for a study.
    descriptor_limit: int | None = None  # The user's code may have raised it.


@dataclass(frozen=True)
class Build(Request[Built | UserError]):
    options: Options
    device: Literal["unused", "if free", "needed"]  # needed once one trial process has had it
    seed: int = 0  # for the sampler, so that every trial process draws the same epoch
    group: str | None = None  # the store prefix under which the ranks' trial processes meet
    feeds_the_script: bool = False  # it answers Feed, and nothing else


@dataclass(frozen=True)
class FindLoaders(Request[FoundLoaders | UserError]):
    script: Script  # the trial process is of no further use afterwards
    group: str | None = None
    left_alone_past: Crash | None = None  # With this, it finds nothing, and only tries to get further.


@dataclass(frozen=True)
class Feed(Request[Trial | UserError]):
    """Feeds a script's own loop. A UserError says why it could take no more steps."""

    settings: Settings
    snippet: str
    offset: int
    settling: int  # batches before the steady ones
    batches: int
    epoch_batches: int


@dataclass(frozen=True)
class TrialLength:
    """How long to sample each epoch of a trial, in seconds from its first batch."""

    least: float
    most: float  # used where the waits vary
    epochs: int
    hopeless_batch_seconds: float | None = None  # prune once clearly slower than this
    most_batches: int | None = None  # where even one more wave of them is costly
    skipped_step_seconds: float = 0.0


@dataclass(frozen=True)
class Measure(Request[Trial]):
    settings: Settings
    snippet: str
    length: TrialLength
    limit: int | None  # batches after which the epoch counts as whole
    expected_batches: int
    offset: int  # batches of the sampler's epoch that were read already
    replay: bool  # the second epoch reads the first one's samples again
    stall_known: bool
    has_own_cache: bool = False
    scatters: bool = False  # take batches from all over the epoch
    keep_workers: bool = False
    reuse_workers: bool = False
    batch: BatchShape = BatchShape()  # the largest so far


@dataclass(frozen=True)
class Calibrate(Request[Calibration]):
    settings: Settings
    snippet: str
    offset: int
    seconds: float  # to sample for, after the first fetch
    size: int | None = None  # of each fetch; None grows them from one sample
    most_samples: int | None = None
    most_bytes: int | None = None  # in one fetch
    explores: bool = False  # also read the samples again, and count a stream's shards
    scatters: bool = False
    stall_known: bool = False


@dataclass(frozen=True)
class Read(Request[Reading]):
    settings: Settings
    snippet: str
    epochs: tuple[int, ...]  # one pass for each, after set_epoch
    seconds: float  # for a pass
    most_samples: int
    is_reference: bool = False
    whole_seconds: float = 0.0  # for a stream's first pass, to see it end
    fake_worker_count: int | None = None  # get_worker_info() tells the one worker that there are this many
    start_seconds: float = 0.0  # allowed on top for that worker to start
    end_as_one_of: int | None = None  # run a long stream's last lines, by reading an empty share of this many
    times_start: bool = False  # of its one worker, which saves starting another just for that
    probes: tuple[str, ...] = ()  # the names of the checks whose probes take part
    after_a_read: bool = False  # on purpose in a trial process that has read in-process


@dataclass(frozen=True)
class ReadShares(Request[Reading]):
    """Poses as many of a stream's workers, a few at a time."""

    settings: Settings
    context: Context
    at_once: int
    seconds: float  # after which no more are started
    first_seconds: float  # that one may take to start and to give a sample
    sample_seconds: float
    is_endless: bool


@dataclass(frozen=True)
class Profile(Request[TimeSpent]):
    seconds: float
    offset: int


@dataclass(frozen=True)
class Inspect(Request[Traits]):
    samples: int  # in each of its few passes
    is_thorough: bool  # also read on threads, and compare batched indexing on the whole dataset
    whole_seconds: float  # that the latter may take


@dataclass(frozen=True)
class Waits:
    """What the watchdog should expect of a request."""

    batch_seconds: float | None = None  # None never calls it hung
    start_seconds: float = 0.0  # on top, before an epoch's first batch


NO_LIMIT = Waits()


@dataclass(frozen=True)
class Heartbeat:
    """The trial process is making progress."""

    workers: tuple[int, ...] = ()
    starting: bool = False


@dataclass(frozen=True)
class InputWanted:
    """A script waits for its standard input. This is no answer, and may come at any time."""


SendHeartbeat = Callable[[Heartbeat], None]


def send(pipe: IO[bytes], message: object) -> None:
    payload = pickle.dumps(message)
    pipe.write(_LENGTH.pack(len(payload)) + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> object:
    """Both ends are ours, on a private pipe: this never reads a user's file."""
    header = pipe.read(_LENGTH.size)
    if len(header) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(payload := pipe.read(length)) == length:
            return pickle.loads(payload)
    raise EOFError
