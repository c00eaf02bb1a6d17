"""Runs in a fake worker, and reads the beginning of its share of the stream.

Augmentation would make one row look different in every read. So after the first sample, every generator is
given the same seed before each sample. The order, which is drawn before that, keeps the worker's own seeds.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import get_worker_info

from loadertune.analysis.source import is_library, place_of
from loadertune.checks.stream_split.probe.limits import Bound, bounds_of
from loadertune.checks.stream_split.probe.tallies import Tally, tallies_of
from loadertune.protocol.reading import FakeWorker
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.reading import fields
from loadertune.trial.reading.fake_workers import in_the_background

# Code that uses one of these names makes or seeds a random generator.
_SEEDING_NAMES = {
    *("seed", "manual_seed", "Random", "SystemRandom", "Generator"),
    *("default_rng", "RandomState", "SeedSequence"),
}
# Code that uses one of these names may change the order of the rows.
_REORDERING_NAMES = {
    "shuffle",
    "permutation",
    "permuted",
    "randperm",
    "sample",
    "choice",
    "multinomial",
    "argsort",
}
# The code of these modules is never part of the stream's own logic.
_NO_USERS_CODE = ("loadertune", "importlib", "multiprocessing", "threading", "random", "numpy", "torch._")
_SAMPLES_FOR_BOUNDS = 6  # The bounds are looked at again after each of the first few samples.
_END = object()


@dataclass(frozen=True)
class Extent:
    """How much of a worker's share to read: at most this many samples, for at most this many seconds."""

    samples: int
    seconds: float  # This counts from the first sample.
    watches_calls: bool = False


@dataclass
class Share:
    """The first samples that a stream gave one simulated worker, and what was observed as they were read."""

    worker: FakeWorker
    # These are the hashes of each sample's fields. The first sample is left out, since it is read before the
    # generators are reseeded.
    samples: list[dict[str, int]] = field(default_factory=list)
    runs: dict[str, set[int]] = field(default_factory=dict)  # The short runs of tokens in each field.
    size: int = 0  # The number of samples that were read, the first included.
    has_ended: bool = False
    # These are the loops' counters and limits, at the first sample and again a few samples later.
    first_bounds: dict[str, Bound] = field(default_factory=dict)
    last_bounds: dict[str, Bound] = field(default_factory=dict)
    size_at_last_bounds: int = 0
    # These are the stream's own counts of its rows, at the same two moments.
    first_tallies: dict[str, Tally] = field(default_factory=dict)
    last_tallies: dict[str, Tally] = field(default_factory=dict)

    # These are known only if calls were watched, and cover the code that ran up to the first sample.
    asking_places: set[str] = field(default_factory=set)  # These called `get_worker_info()`.
    seeds_its_own: bool = False  # True if the stream makes, seeds or holds a generator.
    reorders: bool = False  # True if the stream's code names a function such as `shuffle`.

    @property
    def is_empty(self) -> bool:
        """True if the stream ended without giving this worker any sample. A slow share is not empty."""
        return self.has_ended and self.size == 0


def read_share(extent: Extent, worker: FakeWorker, start_worker: Callable[[], Any]) -> Share:
    """Returns the first samples that the stream gives one worker, as far as `extent` allows.

    This runs in a process that pretends to be `worker`. The stream is read in a thread, so that the samples
    so far can be returned even if the next one is slow.
    """
    share = Share(worker)
    has_begun = threading.Event()
    taking_a_sample = threading.Lock()

    def read() -> None:
        """Reads samples into `share`. An error before the first one counts as a worker with no rows."""
        try:
            _read_into(share, extent, start_worker, has_begun, taking_a_sample)
        except Exception:
            # A stream may complain that there are more workers than files.
            share.has_ended = share.size == 0
        finally:
            has_begun.set()

    thread = in_the_background(read)
    has_begun.wait()
    thread.join(extent.seconds)
    taking_a_sample.acquire()  # The share must not change while it is sent.
    return share


def _read_into(
    share: Share,
    extent: Extent,
    start_worker: Callable[[], Any],
    has_begun: threading.Event,
    taking_a_sample: threading.Lock,
) -> None:
    """Reads samples from the stream into `share`, which another thread may return at any moment.

    `has_begun` is set after the first sample. `taking_a_sample` is held while each later sample is added.
    """
    calls = _Calls()
    if extent.watches_calls:
        sys.setprofile(calls.note)
    dataset = start_worker()
    stream = iter(dataset)
    is_empty = next(stream, _END) is _END
    sys.setprofile(None)
    share.asking_places = calls.asking_places
    if is_empty:
        share.has_ended = True
        return

    contents = SampleState(dataset).walk()
    generators = list(attributes.generators_in(contents).values())
    names = calls.names()
    share.seeds_its_own = bool(generators or names & _SEEDING_NAMES)
    share.reorders = bool(names & _REORDERING_NAMES)
    share.size = 1
    share.first_bounds = bounds_of(stream)
    share.first_tallies = tallies_of(stream)
    has_begun.set()

    while share.size < extent.samples:
        seeds.seed_everything(0)
        for generator in generators:
            seeds.seed_generator(generator, 0)
        sample = next(stream, _END)
        with taking_a_sample:
            if sample is _END:
                share.has_ended = True
                return
            _add(sample, share)
            if share.size <= _SAMPLES_FOR_BOUNDS:
                share.last_bounds = bounds_of(stream)
                share.last_tallies = tallies_of(stream)
                share.size_at_last_bounds = share.size


def _add(sample: Any, share: Share) -> None:
    """Adds to a worker's record the hashes of one sample's fields, and of short token sequences in them."""
    share.size += 1
    share.samples.append(fields.hashes_of(sample))
    for path, value in fields.fields_of(sample, longest=fields.RUN_LENGTH):
        runs = fields.runs_in(value)
        if runs:
            share.runs.setdefault(path, set()).update(runs)


class _Calls:
    """A profiler that notes which functions run, and which places call `get_worker_info()`."""

    def __init__(self) -> None:
        self.asking_places: set[str] = set()
        self._ran: dict[CodeType, str] = {}  # This maps each function that ran to the name of its module.

    def note(self, frame: FrameType, event: str, _: Any) -> None:
        """Records one function call. This is the callback for `sys.setprofile`."""
        if event != "call":
            return
        code = frame.f_code
        if code is get_worker_info.__code__:
            place = _caller_of(frame)
            if place:
                self.asking_places.add(place)
        elif code not in self._ran:
            self._ran[code] = str(frame.f_globals.get("__name__"))

    def names(self) -> set[str]:
        """Returns the global and attribute names, such as `shuffle`, in the stream's functions that ran.

        They show whether the stream shuffles or seeds a generator. Modules' top-level code is left out.
        """
        names: set[str] = set()
        for code, module in self._ran.items():
            is_ours = is_library(code.co_filename) and module.startswith(_NO_USERS_CODE)
            if not is_ours and code.co_name != "<module>":
                names.update(code.co_names)
        return names


def _caller_of(frame: FrameType) -> str:
    """Returns who made the call of `get_worker_info()` that runs in `frame`: a library, or the user's line.

    If the user's helper function made the call, this is the line that called the helper. It is "" for
    loadertune's own calls.
    """
    caller = frame.f_back
    if caller is None:
        return ""
    if is_library(caller.f_code.co_filename):
        module = str(caller.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == "loadertune":
            return ""
        return f"the library `{package}`"
    is_a_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
    is_a_helper = not is_a_generator and caller.f_code.co_name != "__iter__"
    outer = caller.f_back
    if is_a_helper and outer is not None and not is_library(outer.f_code.co_filename):
        caller = outer
    return place_of(caller.f_code.co_filename, caller.f_lineno)
