"""What one check of the self-check ends in. All of its text is fit to publish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

# A remedy that is turned off on this platform is only "noted", whatever it does when it is forced on.
Status = Literal["passed", "FAILED", "skipped", "noted"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    seen: str


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Outcome]


class Failed(Exception):
    """A check could not go on. The message holds no path and no name of the user's."""


def passed_if(is_right: bool, seen: str) -> Outcome:
    if is_right:
        return Outcome("passed", seen)
    return Outcome("FAILED", seen)


def skipped(reason: str) -> Outcome:
    return Outcome("skipped", reason)
