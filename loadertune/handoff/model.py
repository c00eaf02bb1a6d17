"""The classes of `loadertune handoff`: its options, its requests to a trial process, and its saved result."""

from dataclasses import dataclass
from typing import Literal

from loadertune.options import Options
from loadertune.protocol.messages import Request, UserError
from loadertune.results import Machine

HANDOFF_SCHEMA = 1
TENSOR_OVERHEAD = 1024  # A tensor that waits in a queue takes this many bytes besides its data.

# These are the ways to send a batch. table.py has the name that a report gives each.
Way = Literal[
    "queue", "shared-whole", "shared-slices", "bounded", "simple", "arrays", "by-value", "file-system", "ring"
]
# Producers may run on any core, on other cores than the consumer's, or on the consumer's core.
Placement = Literal["anywhere", "apart", "together"]


@dataclass(frozen=True)
class Shape:
    """Describes a made-up batch, which has this many tensors of one shape and dtype."""

    dimensions: tuple[int, ...]
    dtype: str
    tensors: int


@dataclass(frozen=True)
class HandoffOptions:
    """What the user asked `loadertune handoff` to measure."""

    batch: Shape | Options  # Options describe a TARGET, whose first batch is sent.
    producers: int = 1
    rate: float | None = None  # The batches a second from all producers together, or None for flat out.
    budget_seconds: float = 45.0
    max_memory: int | None = None


@dataclass(frozen=True)
class Contender:
    """One configuration to time: a way of sending, with the producers' threads, cores and device."""

    way: Way
    threads: int = 1
    placement: Placement = "anywhere"
    device: Literal["cpu", "cuda"] = "cpu"


@dataclass(frozen=True)
class Batch:
    """The size of the batch that is sent."""

    name: str
    sizes: tuple[int, ...]  # The bytes in each tensor's storage.
    other_bytes: int  # The pickled size of everything else in the batch.

    @property
    def bytes(self) -> int:
        return sum(self.sizes) + self.other_bytes

    @property
    def held_bytes(self) -> int:
        """The memory that one batch takes while it waits in a queue."""
        return self.bytes + len(self.sizes) * TENSOR_OVERHEAD


@dataclass(frozen=True)
class DeviceCopies:
    """The seconds to copy one batch to the device from each kind of memory, and to pin it."""

    pageable: float
    shared: float
    pinned: float
    first_pinning: float  # Later pinnings are quicker, since they reuse torch's cache of pinned blocks.
    pinning: float


@dataclass(frozen=True)
class Prepared:
    """The answer to `Prepare`, which describes the batch and what torch can do on this machine."""

    batch: Batch
    torch: str  # The version of torch.
    accelerator: str | None  # The type of a device for which memory can be pinned, if there is one.
    has_two_strategies: bool  # True if torch can share tensors by descriptor as well as by file name.


@dataclass(frozen=True)
class Prepare(Request[Prepared | UserError]):
    """Asks the trial process to build the batch and save it, unless it is larger than `most_bytes`."""

    batch: Shape | Options
    most_bytes: int


@dataclass(frozen=True)
class TimeCopy(Request[float]):
    """Asks the trial process to spend this long on timing a plain memory copy of the batch."""

    seconds: float


@dataclass(frozen=True)
class TimeDevice(Request[DeviceCopies]):
    """Asks the trial process to spend this long on timing copies of the batch to the device."""

    seconds: float


@dataclass(frozen=True)
class TimeContender(Request["Timing"]):
    """Asks the trial process to start producers, and to time one way of sending batches with them."""

    contender: Contender
    producers: int
    seconds: float  # The time to spend on each phase of the measurement.
    most_in_flight: int  # This many batches may have been made and not yet read.
    overload: bool  # If True, a last phase lets the producers run freely, to see the backlog grow.
    rate: float | None


@dataclass(frozen=True)
class Copy:
    """One copy of a batch's bytes into shared memory."""

    bytes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Backlog:
    """What happened when the producers ran at their own pace, without waiting for the consumer."""

    delivered: float  # The batches that the consumer read in a second.
    growth: float  # The batches by which the backlog grew in a second, or 0 if it stayed short.
    wait_seconds: float  # How long the last batches waited, on top of their transfer.
    capped: bool = False  # True if too few batches fit in memory to see the backlog grow.


@dataclass(frozen=True)
class Timing:
    """The measurements of one way of sending batches, from one of the rounds in which it was timed."""

    contender: Contender
    whole_seconds: float = 0.0  # The median time to make, send and read a batch, with one in flight.
    transfers: tuple[float, ...] = ()  # The time to send and read each of those batches.
    set_up_seconds: float = 0.0  # The time that the first batch took beyond `whole_seconds`.
    before_put: Copy = Copy()  # What `share_memory_()` copied before `put()`.
    in_queue: Copy = Copy()  # What the queue copied as it pickled a batch.
    sustained: float = 0.0  # The batches a second, with a few in flight.
    backlog: Backlog | None = None
    not_measured: str | None = None  # The reason that there are no measurements, if there are none.


@dataclass(frozen=True)
class Handoff:
    """The whole result of `loadertune handoff`, as it is saved to a file."""

    schema: int
    kind: Literal["handoff"]
    version: str
    machine: Machine
    batch: Batch
    producers: int
    rate: float | None
    copy_seconds: tuple[float, ...] = ()
    timings: tuple[Timing, ...] = ()
    device: DeviceCopies | None = None
    device_not_measured: str = "no accelerator here can pin"
    interrupted: bool = False
