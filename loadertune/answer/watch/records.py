"""The files in which training processes keep their figures, one for each loader in each process.

A process may be ended by a signal at any moment, and `watch` must still report. So the figures live in a
memory-mapped file, which is always up to date without any call to write it. A file begins with `Counters`,
whose size is the same however long the run is, and ends with a `Description` in JSON.
"""

import ctypes
import json
import mmap
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

MOST_READINGS = 128


@dataclass(frozen=True)
class WatchPlan:
    """What `watch` tells the training processes."""

    folder: str  # They put their files here.
    project: str  # Call sites are named relative to this folder, from which the command was run.
    debug: bool


@dataclass(frozen=True)
class Identity:
    """What tells one loader from another. Loaders that are equal in this are reported as one."""

    place: str  # The file and line of the user's call that builds it.
    dataset: str  # The name of its dataset's class.
    is_shuffled: bool


@dataclass(frozen=True)
class Description:
    """The facts about a loader and its process, as of the loader's first epoch."""

    identity: Identity
    is_built_directly: bool  # True if the user's own line calls the constructor, and no library does.
    workers: int
    pid: int
    rank: int
    world_size: int
    is_multiprocessing_child: bool
    python_arguments: list[str]  # The words after `python` in the command that started the process.


class Counters(ctypes.Structure):
    """The running totals of one loader. Moments are values of `time.perf_counter`."""

    _fields_ = (
        ("first_used_at", ctypes.c_double),
        ("last_used_at", ctypes.c_double),
        ("waiting_since", ctypes.c_double),  # This is 0 unless training is waiting now.
        ("seconds", ctypes.c_double),  # All the waiting so far.
        ("boundary_seconds", ctypes.c_double),  # The part of it at the starts and ends of epochs.
        ("batches", ctypes.c_int64),
        ("epochs", ctypes.c_int64),
        ("first_epoch_seconds", ctypes.c_double),  # These two are 0 until the second epoch begins.
        ("first_epoch_batches", ctypes.c_int64),
        ("background_seconds", ctypes.c_double),  # The time that other threads spent fetching.
        ("background_batches", ctypes.c_int64),  # The batches that they fetched, which `batches` leaves out.
        ("may_use_a_gpu", ctypes.c_bool),
        # A reading is a moment, and the value that `seconds` had then. They give the trend.
        ("readings", ctypes.c_int64),
        ("reading_moments", ctypes.c_double * MOST_READINGS),
        ("reading_seconds", ctypes.c_double * MOST_READINGS),
    )


@dataclass
class Record:
    """The totals of one loader in one process over all its epochs, as read from its file after the run.

    Loaders that have the same source line, dataset class and shuffling count as one. The fields are those of
    `Counters`.
    """

    description: Description
    first_used_at: float = 0.0
    last_used_at: float = 0.0
    seconds: float = 0.0
    boundary_seconds: float = 0.0
    batches: int = 0
    epochs: int = 0
    first_epoch_seconds: float = 0.0
    first_epoch_batches: int = 0
    background_seconds: float = 0.0
    background_batches: int = 0
    may_use_a_gpu: bool = False
    readings: tuple[tuple[float, float], ...] = ()


def create(folder: str, description: Description) -> Counters:
    """Makes the file for one loader's waiting times in this process, and returns counters mapped onto it.

    Every change to them goes to the file, so the figures survive even if the process is killed.
    """
    size = ctypes.sizeof(Counters)
    text = json.dumps(asdict(description))
    descriptor, _ = tempfile.mkstemp(dir=folder)
    with os.fdopen(descriptor, "r+b") as file:
        file.write(bytes(size) + text.encode())
        file.flush()
        mapping = mmap.mmap(file.fileno(), size)
    return Counters.from_buffer(mapping)


def read_all(folder: Path, stopped_at: float | None) -> list[Record]:
    """Returns the waiting totals of each loader in each training process, in the order of first use.

    `stopped_at` is when the script failed or was killed, if it was. A wait that was still going on is then
    counted up to that moment.
    """
    records = []
    for path in folder.glob("*"):
        try:
            record = _parse(path.read_bytes(), stopped_at)
        except ValueError:
            continue  # The process was killed, or the disk was full, before the file was complete.
        if record.seconds or record.background_seconds:
            records.append(record)
    return sorted(records, key=lambda record: record.first_used_at)


def _parse(content: bytes, stopped_at: float | None) -> Record:
    """Decodes the file in which one process kept one loader's totals. Raises ValueError if it is incomplete.

    `stopped_at` is when the script failed or was killed, if it was. A wait that was still going on is counted
    up to then.
    """
    counters = Counters.from_buffer_copy(content)
    fields = json.loads(content[ctypes.sizeof(Counters) :])
    fields["identity"] = Identity(**fields["identity"])

    if counters.waiting_since and stopped_at is not None:
        counters.seconds += stopped_at - counters.waiting_since
        counters.last_used_at = stopped_at
    moments = counters.reading_moments[: counters.readings]
    totals = counters.reading_seconds[: counters.readings]
    return Record(
        Description(**fields),
        first_used_at=counters.first_used_at,
        last_used_at=counters.last_used_at,
        seconds=counters.seconds,
        boundary_seconds=counters.boundary_seconds,
        batches=counters.batches,
        epochs=counters.epochs,
        first_epoch_seconds=counters.first_epoch_seconds,
        first_epoch_batches=counters.first_epoch_batches,
        background_seconds=counters.background_seconds,
        background_batches=counters.background_batches,
        may_use_a_gpu=counters.may_use_a_gpu,
        readings=tuple(zip(moments, totals, strict=True)),
    )
