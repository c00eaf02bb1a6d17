"""What the probe tells the judge about the state that reading changes."""

import enum
from dataclasses import dataclass

from loadertune.protocol.reading import Evidence


class Effect(enum.Enum):
    """The effect on samples of a value that reading changes. In the comments, "it" is that value."""

    REPLACES_THE_INDEX = enum.auto()  # Samples come from it, and `__getitem__` ignores its index.
    FEEDS_SAMPLES = enum.auto()  # Samples were seen to depend on what had been read before them.
    MAY_FEED_SAMPLES = enum.auto()  # It keeps changing, and the source lets samples depend on it.
    CHANGES_A_SECOND_READ = enum.auto()  # A sample depends only on whether it has been read before.
    COUNTS_EPOCHS = enum.auto()  # A stream advances it once in each pass, and samples can depend on it.
    STORES_A_SHARE = enum.auto()  # A stream cuts it down to the worker's share again in every pass.
    NONE_ON_SAMPLES = enum.auto()  # It matters only because other code reads it.


SEEN_IN_SAMPLES = (Effect.REPLACES_THE_INDEX, Effect.FEEDS_SAMPLES, Effect.CHANGES_A_SECOND_READ)


@dataclass(frozen=True)
class Change:
    """One attribute or variable that reading changes, in a way that matters with workers."""

    path: str  # This is empty if samples show a change that could not be found.
    effect: Effect
    # Each of the next three is a file and a line, or is empty if there is none.
    written_at: str = ""  # Here the sample code writes the value.
    read_back_at: str = ""  # Here the user's other code reads the value.
    # Here the training process reads a sample itself, and so advances its own copy of the value.
    sample_read_at: str = ""
    was_seen: bool = True  # False if only the source shows the change.


@dataclass(frozen=True)
class Scratch:
    """A file or a buffer that every read overwrites, and that all workers would have in common."""

    name: str
    written_at: str = ""
    # This is True for a tensor, which pickling moves to shared memory.
    is_shared_only_by_pickling: bool = False


@dataclass(frozen=True)
class StateReport:
    """All that the probe found out about the state that reading changes."""

    changes: tuple[Change, ...] = ()
    scratch: tuple[Scratch, ...] = ()
    counts_passes: bool = False  # True if a stream may keep a count of its passes.
    is_complete: bool = True  # False if a copy of the dataset failed, or gave no answer in time.

    @property
    def samples_have_a_history(self) -> bool:
        """True if samples were seen to depend on earlier reads."""
        return any(change.effect in SEEN_IN_SAMPLES for change in self.changes)


def report_in(evidence: Evidence) -> StateReport | None:
    """Returns the report on what state loading a sample changes, or None if that was not measured.

    The first report is taken, since one holds for all settings.
    """
    for reading in evidence.readings:
        for measurement in reading.measurements.values():
            if isinstance(measurement, StateReport):
                return measurement
    return None
