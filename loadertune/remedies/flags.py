"""The options with which a user lets remedies wrap the dataset.

A wrapper needs a change to the user's own code, so it is tried only on request. To tell the user what an
option that they did not give would gain, we predict the run as if they had given it. A `Flag` therefore
says how its option shows in the `Workload`.
"""

from typing import Any, NamedTuple, Protocol

from loadertune.results import Workload


class Room(NamedTuple):
    """The bytes of memory and of disk that are available for a cache."""

    memory: int
    disk: int | None = None  # This is known only if the user named a folder for a cache.


class Flag(Protocol):
    """A command-line option, such as `--wrap` or `--cache`, without which some remedies are not tried."""

    def is_given(self, workload: Workload) -> bool:
        """Returns True if the user gave the option."""

    def objection(self, platform: str) -> str | None:
        """Returns a sentence on why its remedies are not offered on this `sys.platform`, if they are not."""
        return None

    def facts_if_given(self, room: Room) -> dict[str, Any]:
        """Returns the workload's fields as they would be if the user gave the option a generous value.

        They let us predict what an option that the user did not give would gain. `room` has the memory and
        the disk space that a cache could take.
        """

    def facts_within(self, workload: Workload, room: Room) -> dict[str, Any]:
        """Returns the fields of the workload that must change for the option's value to fit this machine."""
        return {}

    def as_typed(self, workload: Workload, wanted_bytes: int) -> str:
        """Returns the option as the user should type it for this workload, with its value if it takes one.

        `wanted_bytes` is the size that a cache would need to hold the whole dataset.
        """


class _WrapFlag(Flag):
    """`--wrap` allows the remedies that wrap the dataset and keep no data."""

    def is_given(self, workload: Workload) -> bool:
        return workload.wraps

    def facts_if_given(self, room: Room) -> dict[str, Any]:
        return {"wraps": True}

    def as_typed(self, workload: Workload, wanted_bytes: int) -> str:
        return "--wrap"


WRAP: Flag = _WrapFlag()
