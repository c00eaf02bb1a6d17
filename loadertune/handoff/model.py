"""What is asked, what a trial process measures, and what the saved file holds."""

from dataclasses import dataclass
from typing import Literal

from loadertune.options import Options
from loadertune.protocol.messages import Request, UserError
from loadertune.results import Machine

HANDOFF_SCHEMA = 1
TENSOR_OVERHEAD = 1024  # bytes that a waiting tensor takes beside its data

Way = Literal[
    "queue", "shared-whole", "shared-slices", "bounded", "simple", "arrays", "by-value", "file-system", "ring"
]
Placement = Literal["anywhere", "apart", "together"]


@dataclass(frozen=True)
class Shape:
    dimensions: tuple[int, ...]
    dtype: str
    tensors: int


@dataclass(frozen=True)
class HandoffOptions:
    batch: Shape | Options  # the options build a TARGET's loader
    producers: int = 1
    rate: float | None = None  # batches a second, from all producers together
    budget_seconds: float = 45.0
    max_memory: int | None = None


@dataclass(frozen=True)
class Contender:
    way: Way
    threads: int = 1
    placement: Placement = "anywhere"
    device: Literal["cpu", "cuda"] = "cpu"


@dataclass(frozen=True)
class Batch:
    name: str
    sizes: tuple[int, ...]  # of each tensor's storage
    other_bytes: int  # all else in it, pickled

    @property
    def bytes(self) -> int:
        return sum(self.sizes) + self.other_bytes

    @property
    def held_bytes(self) -> int:
        return self.bytes + len(self.sizes) * TENSOR_OVERHEAD


@dataclass(frozen=True)
class DeviceCopies:
    """Seconds for one batch."""

    pageable: float
    shared: float
    pinned: float
    first_pinning: float  # later ones reuse torch's cache of pinned blocks
    pinning: float


@dataclass(frozen=True)
class Prepared:
    batch: Batch
    torch: str
    accelerator: str | None
    has_two_strategies: bool


@dataclass(frozen=True)
class Prepare(Request[Prepared | UserError]):
    batch: Shape | Options
    most_bytes: int


@dataclass(frozen=True)
class TimeCopy(Request[float]):
    seconds: float  # to spend on timing a plain memory copy


@dataclass(frozen=True)
class TimeDevice(Request[DeviceCopies]):
    seconds: float


@dataclass(frozen=True)
class TimeContender(Request["Timing"]):
    contender: Contender
    producers: int
    seconds: float  # for each phase
    most_in_flight: int
    overload: bool  # also let the backlog grow
    rate: float | None


@dataclass(frozen=True)
class Copy:
    """Into shared memory."""

    bytes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Backlog:
    delivered: float  # batches a second
    growth: float  # batches a second; 0 where it stayed short
    wait_seconds: float  # of the last batches, on top of their transfer
    capped: bool = False  # too few batches fit to see it grow


@dataclass(frozen=True)
class Timing:
    """One round of one contender."""

    contender: Contender
    whole_seconds: float = 0.0  # made, sent and read, with one in flight
    transfers: tuple[float, ...] = ()  # sent and read
    set_up_seconds: float = 0.0  # what the first message took on top
    before_put: Copy = Copy()
    in_queue: Copy = Copy()
    sustained: float = 0.0  # batches a second
    backlog: Backlog | None = None
    not_measured: str | None = None


@dataclass(frozen=True)
class Handoff:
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
