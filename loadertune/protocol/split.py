"""Describes how an iterable dataset divides its rows among workers. A worker's rows are its *share*.

checks/stream_split/ finds this out with processes that pose as workers, and judges it.
"""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    """A limit on the length of a pass, which is the same for each worker however many there are."""

    items: int
    place: str  # This is a file and a line, or is empty if there is no source.
    is_reached: bool  # False if it is unknown whether the stream has more than that.


class Habit(enum.Enum):
    """What a stream uses its count, or its set, of the rows so far for."""

    SKIPS = enum.auto()  # It leaves out its first rows.
    DROPS_REPEATS = enum.auto()  # It leaves out a row that it has seen before.
    SCHEDULES = enum.auto()  # Its samples change as the count of rows grows.


@dataclass(frozen=True)
class OwnTally:
    """A count or a set of the rows so far, which covers only the worker's own share."""

    habit: Habit
    name: str
    place: str


@dataclass(frozen=True)
class Split:
    """What is wrong or uncertain about a stream's division among workers. The defaults mean nothing is."""

    # This says why the split could not be shown, as part of a sentence. It is empty if there is no doubt.
    doubt: str = ""
    has_own_orders: bool = False  # True if workers take their shares from different orders.
    overlaps: bool = False  # True if shares overlap, although nothing is shuffled.
    split_twice_at: tuple[str, ...] = ()  # These places each take a share, so that rows are lost.
    limit: Limit | None = None
    own_tally: OwnTally | None = None
    # If shares are rounded down, this many files or rows are dealt out, and any remainder is lost.
    rounded_units: int | None = None
