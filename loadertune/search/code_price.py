"""Says whether the code of a setting's remedies gains enough to be printed.

Code costs its reader more than a keyword does. So settings with remedies must shorten the whole run by a
tenth, against every *rival* that has only some of those remedies or none. The same rule therefore puts
keywords first, and keeps one remedy from riding along with another.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from loadertune.results import Estimate, Settings
from loadertune.search import tolerance

# A saving that is within this many standard errors of the price is worth timing again.
_CLOSE_CALL = 2.0


@dataclass(frozen=True)
class Run:
    """The whole run with some settings. For a script, that includes all that it does besides this loader."""

    seconds: float
    error_seconds: float  # This is a standard error.


def run_of(estimates: Iterable[Estimate], other_seconds: float) -> Run:
    """Adds up the estimates of one line's loaders, and the part of the run that they do not change."""
    seconds = other_seconds
    errors = []
    for estimate in estimates:
        seconds += estimate.projected_seconds
        errors.append(estimate.error * estimate.projected_seconds)
    return Run(seconds, math.hypot(*errors))


def is_plain(settings: Settings) -> bool:
    """Returns True if keywords alone can ask for these settings."""
    return not settings.remedies


def has_less_code(rival: Settings, settings: Settings) -> bool:
    return set(rival.remedies) < set(settings.remedies)


def earns_its_code(settings: Settings, run: Run, rivals: Mapping[Settings, Run]) -> bool:
    """A saving counts only as far as it exceeds its standard error, so that noise prints no code."""
    for rival, rival_run in rivals.items():
        if has_less_code(rival, settings) and _surplus(run, rival_run) < _error(run, rival_run):
            return False
    return True


def is_a_close_call(run: Run, rival_run: Run) -> bool:
    """Returns True if more timings could put the code on the other side of its price."""
    return abs(_surplus(run, rival_run)) < _CLOSE_CALL * _error(run, rival_run)


def closest_rival(settings: Settings, rivals: Mapping[Settings, Run]) -> Settings | None:
    """Returns the fastest of the rivals that have less code than these settings."""
    simpler = [rival for rival in rivals if has_less_code(rival, settings)]
    return min(simpler, key=lambda rival: rivals[rival].seconds, default=None)


def _surplus(run: Run, rival_run: Run) -> float:
    """Returns the seconds that the code saves beyond its price."""
    price = max(tolerance.LEAST_CODE_SHARE * run.seconds, tolerance.LEAST_SECONDS)
    return rival_run.seconds - run.seconds - price


def _error(run: Run, rival_run: Run) -> float:
    return math.hypot(run.error_seconds, rival_run.error_seconds)
