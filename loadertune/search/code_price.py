"""Decides whether remedies gain enough to be worth the extra code that the user would have to keep.

Code is harder to review than a keyword. So settings with remedies must make the whole run 1.1 times as fast,
and the seconds that this takes are the *price* of the code. They must do so against every *rival* that has
only some of those remedies, or none. This one rule prefers plain keywords, and also keeps a useless remedy
from being printed beside a useful one.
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
    """The length of the whole run with some settings. For a script, it includes all work besides loading."""

    seconds: float
    error_seconds: float  # This is a standard error.


def run_of(estimates: Iterable[Estimate], other_seconds: float) -> Run:
    """Returns the whole run: the loaders' estimates added up, plus the unchangeable `other_seconds`."""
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
    """Returns True if the rival's remedies are a proper subset of those in `settings`."""
    return set(rival.remedies) < set(settings.remedies)


def earns_its_code(settings: Settings, run: Run, rivals: Mapping[Settings, Run]) -> bool:
    """Returns True if the remedies in `settings` save enough time over every rival that has less code.

    The saving must exceed the price of the code by a standard error, so that noise alone prints no code.
    """
    for rival, rival_run in rivals.items():
        if not has_less_code(rival, settings):
            continue
        if _surplus(run, rival_run) < _error(run, rival_run):
            return False
    return True


def is_a_close_call(run: Run, rival_run: Run) -> bool:
    """Returns True if the code's saving is so near its price that more timings could decide it."""
    return abs(_surplus(run, rival_run)) < _CLOSE_CALL * _error(run, rival_run)


def closest_rival(settings: Settings, rivals: Mapping[Settings, Run]) -> Settings | None:
    """Returns the fastest of the rivals that have less code than these settings."""
    simpler = [rival for rival in rivals if has_less_code(rival, settings)]
    return min(simpler, key=lambda rival: rivals[rival].seconds, default=None)


def _surplus(run: Run, rival_run: Run) -> float:
    """Returns the seconds that `run` saves over `rival_run`, beyond the price of the extra code."""
    price = max(tolerance.LEAST_CODE_SHARE * run.seconds, tolerance.LEAST_SECONDS)
    return rival_run.seconds - run.seconds - price


def _error(run: Run, rival_run: Run) -> float:
    """Returns the standard error of the difference between the two runs, in seconds."""
    return math.hypot(run.error_seconds, rival_run.error_seconds)
