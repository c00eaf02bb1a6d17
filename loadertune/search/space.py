"""The region of settings that the options and the machine leave open to the search."""

from collections.abc import Callable
from dataclasses import dataclass

from loadertune.results import Context, Settings

DEEPEST_QUEUE = 8  # This is the highest prefetch_factor that the search tries.
DEEPEST_QUEUE_OF_A_STREAM = 64

Filter = Callable[[Settings], bool]


def anything(settings: Settings) -> bool:
    """The filter that accepts all settings."""
    return True


@dataclass(frozen=True)
class SearchSpace:
    """The start methods, worker counts and features that the search may use on this machine."""

    contexts: tuple[Context, ...]  # The preferred start method comes first.
    max_workers: int
    cpus: float  # These are the cores of one rank.
    platform: str = "linux"
    can_pin: bool = False
    pins_now: bool = False  # If the user pins memory, answers do too, unless they are faster without.
    remedies: bool = True
    out_of_order: bool = False
