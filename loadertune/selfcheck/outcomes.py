"""Defines a check of the self-check and its outcome. All the text of an outcome must be safe to publish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

# A remedy that is turned off on this platform is only "noted", whatever it does when it is forced on.
Status = Literal["passed", "FAILED", "skipped", "noted"]


@dataclass(frozen=True)
class Outcome:
    """The result of one check: whether it passed, and a few words on what was seen."""

    status: Status
    seen: str


@dataclass(frozen=True)
class Check:
    """One row of the self-check's report, with the function that produces its outcome."""

    name: str
    run: Callable[[], Outcome]


class Failed(Exception):
    """Raised when a check cannot go on. The message must hold none of the user's paths or names."""


def passed_if(is_right: bool, seen: str) -> Outcome:
    """Returns an outcome that has passed if `is_right` is True, and has failed otherwise."""
    if is_right:
        return Outcome("passed", seen)
    return Outcome("FAILED", seen)


def skipped(reason: str) -> Outcome:
    return Outcome("skipped", reason)
